"""A GPU build on a machine where its GPU backend does not load."""

import subprocess

import pytest
from structlog.testing import capture_logs

from harness.programs import require
from stagemesh import Hardware
from stagemesh_llama import binding
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.stage.driver import why_no_gpu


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
int cudaDriverGetVersion(int *version) { *version = DRIVER; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaGetDeviceCount(int *count) { return 100; }
const char *cudaGetErrorString(int code) { return code == 100 ? "no device is detected" : ""; }
"""


@pytest.mark.parametrize(
    ("driver", "said"),
    [(12040, "too old: it runs CUDA 12, and this build needs CUDA 13"), (13010, "no device is")],
)
def test_it_says_what_keeps_cuda_from_starting(tmp_path, driver, said):
    require("cc")
    compiler = ["cc", "-shared", f"-DDRIVER={driver}", "-x", "c", "-", "-o", tmp_path / "cuda.so"]
    subprocess.run(compiler, input=RUNTIME, text=True, check=True)
    assert said in why_no_gpu(tmp_path / "cuda.so")
