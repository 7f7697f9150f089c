"""Which memory a failure is laid to, in the words of each backend's source."""

import io
import signal

import pytest

from stagemesh import NoMemoryError
from stagemesh_llama import crashes
from stagemesh_llama.crashes import Witness, is_for_memory, stage_error

GPUS = ["CUDA1", "CUDA11"]


@pytest.mark.parametrize(
    ("cause", "gpus"),
    [
        ("CUDA error: out of memory, current device: 1, in function alloc", ["CUDA1"]),
        ("CUDA error: the resource allocation failed, current device: 11", ["CUDA11"]),
        ("failed to allocate CUDA11 buffer of size 9; failed to allocate graph", ["CUDA11"]),
        ("vk::Device::allocateMemory: ErrorOutOfDeviceMemory", GPUS),
        ("Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", GPUS),
        ("failed to allocate CUDA_Host buffer of size 9", []),
        ("Aborted: what():  std::bad_alloc", []),
        ("exit status 1: libgomp: Thread creation failed: Resource temporarily unavailable", []),
        ("llama.cpp crashed (Segmentation fault). `ulimit -v` holds each process to 900 MiB", []),
        ("llama.cpp crashed (Segmentation fault)", None),
        ("llama.cpp crashed (Killed)", None),
        ("CUDA error: an illegal memory access was encountered, current device: 1", None),
    ],
)
def test_a_failure_is_laid_to_the_memory_that_ran_out(cause, gpus):
    error = stage_error(cause, GPUS)
    assert (list(error.gpus) if isinstance(error, NoMemoryError) else None) == gpus


@pytest.mark.parametrize("kills", [0, 1])
def test_a_kill_is_for_memory_only_if_the_kernel_has_counted_one(monkeypatch, kills):
    witness, before = Witness(io.BytesIO(b"out of memory\n")), crashes._kills_for_memory()
    monkeypatch.setattr(crashes, "_kills_for_memory", lambda: before + kills)
    assert is_for_memory(witness.cause(-signal.SIGKILL)) == bool(kills)
