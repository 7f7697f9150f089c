"""What a stage reserves counts against `ulimit -v`, whether or not it is ever touched."""

import resource

import psutil
import pytest

from harness import tiny_models
from plugins.llama.chains import ONE_THREAD, Chain, resolve, window
from stagemesh import StageError, StageOptions
from stagemesh_llama import process
from stagemesh_llama.backend import LlamaBackend


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return resolve(tiny_models.dense(folder / "model.gguf"), folder)


def test_kept_graphs_reserve_little(model):
    chain = Chain(model)
    chain.run(window(0, 64))
    before = psutil.Process().memory_info().vms
    for width in range(1, 12):
        chain.run(window(0, width))
    assert psutil.Process().memory_info().vms - before < 64 << 20


@pytest.mark.anyio
async def test_a_stage_that_runs_out_of_memory_says_what_it_was_for(model, monkeypatch):
    backend, options = LlamaBackend(), StageOptions(context=1 << 20, slots=4, width=16)
    monkeypatch.setattr(process, "_idle", process._Idle())
    monkeypatch.setattr(process, "IDLE_SECONDS", 600)
    await backend.probe(ONE_THREAD)
    async with process.open_child() as child:
        assert max(resource.prlimit(child.process.pid, resource.RLIMIT_CORE)) in (0, 1)
        resource.prlimit(child.process.pid, resource.RLIMIT_AS, (1 << 30, 1 << 30))
    with pytest.raises(StageError, match=r"ran out of memory while loading the stage: .*kv cache"):
        async with backend.stage(model, range(model.manifest.layers), options, ONE_THREAD):
            pass
