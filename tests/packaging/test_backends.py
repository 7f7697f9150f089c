"""STAGEMESH_BACKEND, from the setting to the compile line, on a fake CUDA toolkit."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from harness.programs import require

ROOT = Path(__file__).parents[2]
BACKENDS = json.loads((ROOT / "pins.json").read_text())["backends"]
PTX = "compute90"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One build folder for every case, so that llama.cpp is unpacked once."""
    require("cmake", "make")
    folder = tmp_path_factory.mktemp("toolkit")
    for name, script in {
        "ccache": 'echo "through ccache"; exec "$@"',
        "nvcc": 'echo "nvcc ran: $*"',
        "nvidia-smi": 'test -n "$CARDS" && printf "%s\\n" $CARDS',
    }.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return folder


def configure(folder, backend, portable=False, cards="", toolkit="12.9"):
    return subprocess.run(
        [
            *("cmake", "-S", ROOT, "-B", folder / "build", "-G", "Unix Makefiles"),
            f"-DCMAKE_MODULE_PATH={Path(__file__).parent / 'toolkit'}",
            f"-DCMAKE_CUDA_COMPILER={folder / 'nvcc'}",
            f"-DSTAGEMESH_BACKEND={backend}",
            f"-DSTAGEMESH_PORTABLE={portable}",
        ],
        env=os.environ
        | {"PATH": f"{folder}:{os.environ['PATH']}", "CARDS": cards, "TOOLKIT": toolkit},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("backend", "portable", "cards", "toolkit", "expected"),
    [
        ("CUDA-sm60-sm100", False, "8.6", "12.9", ["sm60", "sm100"]),
        ("cuda", False, "8.6 9.0 8.6", "13.0", ["sm86", "sm90"]),
        ("cuda", False, "", "13.0", [*BACKENDS["cuda13"]["architectures"], PTX]),
        ("cuda", True, "8.6", "12.9", [*BACKENDS["cuda"]["architectures"], PTX]),
    ],
)
def test_nvcc_runs_behind_ccache_for_those_architectures_alone(
    folder, backend, portable, cards, toolkit, expected
):
    configured = configure(folder, backend, portable, cards, toolkit)
    assert configured.returncode == 0, configured.stderr
    make = ["make", "--silent", "-C", folder / "build/ggml/src/ggml-cuda", "acc.cu.o"]
    output = subprocess.check_output(make, text=True)
    (line,) = re.findall("through ccache\nnvcc ran: (.*)", output)
    assert [code.replace("_", "") for code in re.findall(r"code=\[(.*?)a?]", line)] == expected
    assert re.findall("compress-mode=(\\w+)", line) == ["default"]  # or driver 525 cannot read it


def test_a_card_that_the_toolkit_has_dropped_is_named(folder):
    refused = configure(folder, "cuda", cards="6.1", toolkit="13.0")
    assert refused.returncode != 0
    assert "CUDA 13.0 cannot build for 61" in refused.stderr


def test_an_unknown_backend_is_refused_with_the_known_ones(folder):
    refused = configure(folder, "cuda-sm35")
    assert refused.returncode != 0
    assert "'cuda-sm35'" in refused.stderr
    assert "cuda-sm89" in refused.stderr
