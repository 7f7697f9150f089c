"""A GPU build on a machine where its GPU backend does not load."""

import pytest
from structlog.testing import capture_logs

from stagemesh import Hardware
from stagemesh_llama import binding
from stagemesh_llama.backend import LlamaBackend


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
