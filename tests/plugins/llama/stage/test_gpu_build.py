"""A GPU build on a machine where its GPU backend does not load."""

import ctypes
import re
import subprocess

import pytest
from structlog.testing import capture_logs

from harness.programs import require
from stagemesh import Device, Hardware
from stagemesh_llama import binding
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.stage.devices import Found
from stagemesh_llama.stage.driver import examine_card, why_no_gpu


@pytest.mark.anyio
async def test_it_says_that_it_found_no_gpu_unless_none_was_wanted(monkeypatch, tmp_path):
    binding.library()
    (tmp_path / "libggml-cuda.so").touch()
    monkeypatch.setattr(binding, "FOLDER", tmp_path)
    backend = LlamaBackend()
    assert backend.version.endswith(" with CUDA")

    with capture_logs() as logs:
        await backend.probe(Hardware(threads=1, gpu_layers=0))
        assert logs == []
        machine = await backend.probe(Hardware(threads=1))
    said = any("for CUDA, but found no GPU" in entry["event"] for entry in logs)
    assert said != any(device.gpu for device in machine.devices)


RUNTIME = """
int driver, card;
int cudaDriverGetVersion(int *version) { *version = driver; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13010; return 0; }
int cudaDeviceGetAttribute(int *value, int key) { *value = key == 75 ? card / 10 : card % 10; }
int cudaGetDeviceCount(int *count) { return 100; }
const char *cudaGetErrorString(int code) { return code == 100 ? "no device is detected" : ""; }
"""


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    require("cc")
    path = tmp_path_factory.mktemp("runtime") / "cuda.so"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(compiler, input=RUNTIME, text=True, check=True)

    def set_to(**values):
        for name, value in values.items():
            ctypes.c_int.in_dll(ctypes.CDLL(path), name).value = value
        return path

    return set_to


@pytest.mark.parametrize(
    ("driver", "said"),
    [(12040, "too old: it runs CUDA 12, and this build needs CUDA 13"), (13010, "no device is")],
)
def test_it_says_what_keeps_cuda_from_starting(runtime, driver, said):
    assert said in why_no_gpu(runtime(driver=driver))


@pytest.mark.parametrize(
    ("card", "driver", "obstacle", "advice"),
    [
        (60, 13010, "has code for sm80, sm90, and the card is sm60", "Build on this machine"),
        (
            120,
            13000,
            "too old .* runs CUDA 13.0, and this build is of CUDA 13.1",
            "Build",
        ),
        (120, 13010, "^$", "the card is sm120. Build"),
        (86, 13000, "^$", "Update NVIDIA's driver: it runs CUDA 13.0"),
        (90, 13020, "^$", "Update its driver"),
    ],
)
def test_a_card_with_no_code_is_named_before_any_kernel(runtime, card, driver, obstacle, advice):
    listed = Found(Device("CUDA1", "", True, 0, 0), features={"ARCHS": "800,900"})
    found = examine_card(listed, runtime(card=card, driver=driver))
    assert re.search(obstacle, found.obstacle)
    assert advice in found.advice
