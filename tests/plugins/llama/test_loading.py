"""Resolving a model and loading its stages, in real child processes."""

import subprocess
import sys

import anyio
import msgspec
import psutil
import pytest
from msgspec.structs import replace

from harness.architectures import HEADERS, write_model
from stagemesh import Hardware, Share, StageError, StageOptions
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama import process
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.binding import NativeError, checked, library
from stagemesh_llama.stage import native as stage
from stagemesh_llama.stage import survey

pytestmark = pytest.mark.anyio

OPTIONS = StageOptions(context=256, slots=1, width=16)
HARDWARE = Hardware(threads=1)


@pytest.fixture
def resolve(tmp_path):
    path = write_model(HEADERS["gpt-oss"], tmp_path / "experts.gguf")
    return lambda: LlamaBackend().resolve(str(path), ModelStore(tmp_path), lambda *_: None)


def test_threads_may_load_the_library_at_once():
    script = (
        "import sys; from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "from stagemesh_llama.binding import library\n"
        "sys.setswitchinterval(1e-5)\n"
        "assert len(set(Pool(8).map(lambda _: id(library()), range(8)))) == 1"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_two_tasks_may_resolve_a_new_model_at_once(resolve):
    models = []

    async def add():
        models.append(await resolve())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(add)
        tasks.start_soon(add)
    assert models[0] == models[1] == await resolve()


async def test_a_stage_has_read_its_experts_before_its_first_frame(resolve):
    model, told = await resolve(), []
    layers = range(2, model.manifest.layers)
    tensors = sum(b.size for b in model.manifest.needed(layers) if b.name != survey.HEADER)
    async with LlamaBackend().stage(model, layers, OPTIONS, HARDWARE, lambda *a: told.append(a)):
        assert told[-2][1] >= tensors
    assert told[-1][1] == told[-1][2]


async def test_experts_are_the_first_to_be_left_unread_when_memory_is_short(resolve, monkeypatch):
    model = await resolve()
    room = sum(blob.size for blob in model.manifest.blobs if "_exps." not in blob.name)
    short = psutil.virtual_memory()._replace(available=room)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: short)
    with survey.header_file(model) as header:
        found = survey.survey(header, OPTIONS)
    extents, _ = stage._sources(model, range(model.manifest.layers), found, OPTIONS, Share())
    assert {("_exps." in name, read) for name, (*_, read) in extents.items()} == {
        (True, False),
        (False, True),
    }


async def test_a_stage_takes_the_heads_survey_unless_its_processor_differs(resolve):
    model, backend = await resolve(), LlamaBackend()
    await backend.probe(HARDWARE)
    processor, end, notes = (await backend.assess(model, OPTIONS)).notes.partition(b"]]")
    found = msgspec.msgpack.decode(notes, type=survey.Survey)
    marked = msgspec.msgpack.encode(replace(found, cuts={2: [survey.Crossing(7, 1)]}))

    async def row_bytes(sender):
        options = replace(OPTIONS, notes=sender + end + marked)
        async with backend.stage(model, range(2, found.layers), options, HARDWARE) as opened:
            return opened.row_bytes

    assert await row_bytes(b'["other",[') == found.row_bytes(2, "f32")
    with pytest.raises(StageError, match="not those that the survey found"):
        await row_bytes(processor)


async def test_one_process_serves_a_whole_load_and_an_idle_one_ends(resolve, monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(process, "_idle", process._Idle())
    monkeypatch.setattr(process, "IDLE_SECONDS", 600)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    model, backend = await resolve(), LlamaBackend()
    await backend.assess(model, OPTIONS)
    async with backend.stage(model, range(model.manifest.layers), OPTIONS, HARDWARE):
        assert len(started) == 1
    monkeypatch.setattr(process, "IDLE_SECONDS", 0)
    await backend.assess(model, OPTIONS)
    assert [each.wait() for each in started] == [-9, -9]


def test_an_exception_that_is_not_ours_says_what_was_being_done():
    with pytest.raises(NativeError, match=r"while loading the stage \(.*out_of_range\).*options"):
        checked(library().sm_stage_open(b"{}"))
