"""Weights are what their hash says, are hashed only when needed, and may take long to read."""

import errno
import os
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from structlog.testing import capture_logs

from core.mesh.cluster import HALF, locked, model, until
from stagemesh.runtime import writing
from stagemesh.runtime.weights import hashing
from stagemesh.runtime.weights.stamps import Seal, stamp
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.testing import FakeBackend


def last_layer(member):
    return member.settings.cache_dir / "peers" / member.backend.model().manifest.blobs[-1].sha256


def zero(path, offset=-16):
    """In place, and with the time of writing set back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(bytes(16))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


async def rot(member):
    """Damage that no stamp shows, in a stage that has loaded it."""
    await member.kill()
    zero(path := last_layer(member))
    ModelStore(member.settings.cache_dir).seals.put(path, Seal(path.name, stamp(path)))
    await member.start()


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the stored blobs that have been hashed."""
    sizes, digest = [], hashing.digest
    monkeypatch.setattr(hashing, "digest", lambda *a: sizes.append(a[1]) or digest(*a))
    return sizes


async def test_zeros_in_a_stored_blob_have_it_fetched_again(cluster, hashed):
    head = await cluster.serve("b", max_memory=HALF)
    await cluster["b"].kill()
    zero(last_layer(cluster["b"]))
    with capture_logs() as logs:
        await cluster["b"].start()
        assert await head.ask().is_right()
    assert [line["blob"] for line in logs if "fetched again" in line["event"]] == ["layer.7"]
    assert len(hashed) == 1


async def test_a_warm_start_hashes_nothing_even_on_a_full_disk(
    cluster, stand_ins, hashed, monkeypatch
):
    await cluster.serve("b", max_memory=HALF)
    for member in cluster.members.values():
        await member.kill()
    hashed.clear()

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writing, "locked", full)
    monkeypatch.setattr(Path, "write_bytes", full)
    for member in cluster.members.values():
        await member.start()
    assert await cluster["a"].ask().is_right()
    assert not hashed


async def test_a_blob_that_is_written_to_while_in_use_is_fetched_again(cluster):
    head = await cluster.serve("b", max_memory=HALF)
    intact = (path := last_layer(cluster["b"])).read_bytes()
    zero(path)
    await anyio.sleep(30)
    assert path.read_bytes() == intact
    assert await head.ask().is_right()


@pytest.mark.parametrize("symptom", ["error_token", "crash_token"])
async def test_logits_that_are_not_finite_or_two_crashes_have_every_stage_checked(cluster, symptom):
    head = await cluster.serve("bc", max_memory=4200)
    await rot(last := cluster[head.layout()[-1]])
    await until(lambda: head.layout()[2:] == [last.name])
    assert not await _right(head)
    setattr(last.backend, symptom, ord("!"))
    assert (await head.ask("oh!").end()).error.status == 500
    await anyio.sleep(10)
    assert await head.ask().is_right()


async def _right(head):
    reply = head.ask()
    await reply.ended.wait()
    return reply.text == reply.right


async def test_a_check_that_finds_nothing_disturbs_nobody_and_is_not_soon_repeated(cluster, hashed):
    head = await cluster.serve("b", max_memory=HALF)
    cluster["b"].backend.error_token, counts = ord("!"), []
    for _ in range(2):
        assert (await head.ask("oh!").end()).error
        assert await head.ask().is_right()
        counts.append(len(hashed))
    assert counts[0] == counts[1] > 0
    assert head.model().counters.failovers == 0


@pytest.mark.parametrize("unhashed", [False, True])
async def test_an_answer_goes_on_with_the_weights_that_were_loaded(cluster, request, unhashed):
    if unhashed:
        request.getfixturevalue("stand_ins")
    head = await cluster.serve("b", model(split=True) if not unhashed else model())
    (source,) = head.backend.folder.iterdir()
    source.with_name("new").write_bytes(bytes(source.stat().st_size))
    source.with_name("new").replace(source)
    head.backend.frame_seconds = 0.2
    reply = head.ask()
    await until(lambda: reply.text)
    if unhashed:
        await cluster.add("c", model())
        await anyio.sleep(10)
        await head.kill()
        assert await cluster["c"].ask().is_right()
        assert cluster["c"].backend.resolves == 0
    else:
        await cluster["b"].kill()
        assert await reply.is_right()
        assert head.backend.resolves == 1


async def test_a_file_that_is_overwritten_in_place_is_noticed_by_the_next_frame(cluster):
    head = await cluster.serve("", model())
    (source,) = head.backend.folder.iterdir()
    intact = source.read_bytes()
    source.write_bytes(intact[::-1])
    await anyio.sleep(0.02)
    reply = head.ask()
    await until(lambda: "is damaged" in head.model().reason, seconds=5)
    assert not reply.text
    source.write_bytes(intact)
    assert await reply.is_right()


async def test_a_file_that_is_only_touched_keeps_its_requests(cluster):
    head = await cluster.serve("", model())
    reply = head.ask()
    await until(lambda: reply.text)
    next(head.backend.folder.iterdir()).touch()
    assert await reply.is_right()


async def test_a_model_is_served_unhashed_until_a_peer_needs_it(cluster, stand_ins, hashed):
    head = await cluster.serve("b", model())
    assert await head.ask().is_right()
    assert (hashed, head.model().manifest_sha256) == ([], "")
    await cluster.add("c", model())
    assert await until(lambda: head.model().manifest_sha256) == head.backend.model().manifest.sha256
    assert head.model().counters.failovers == 0


@pytest.mark.parametrize("need", ["memory", "lock"])
async def test_a_split_has_the_model_hashed(cluster, stand_ins, tmp_path, need):
    if need == "memory":
        head = await cluster.serve("b", model(), max_memory=HALF)
    else:
        head = await cluster.serve("b", **locked(tmp_path, "a", "b"))
    assert await head.ask().is_right()
    assert head.model().manifest_sha256 == head.backend.model().manifest.sha256


async def test_an_unloaded_models_files_are_let_go(cluster):
    head = await cluster.serve("", model())
    (source,) = head.backend.folder.iterdir()

    def is_open():
        return any(fd.resolve() == source for fd in Path("/proc/self/fd").iterdir())

    assert is_open()
    await head.node.unload("fake")
    assert not is_open()


async def test_a_restarted_worker_still_offers_its_blobs(cluster):
    head = await cluster.serve("b", max_memory=HALF)
    sha256 = head.model().manifest_sha256
    for member in cluster.members.values():
        await member.kill()
    await cluster["b"].start()
    assert cluster["b"].node.advert().holds == (sha256,)


@pytest.fixture
def reading(monkeypatch):
    """Loading takes 50 s for each of these steps, which are the bytes read by then."""
    steps, stage = [], FakeBackend.stage

    @asynccontextmanager
    async def slowly(self, model, layers, options, hardware, progress):
        for done in steps:
            await anyio.sleep(50)
            if done:
                progress("Reading the weights", done, 100)
        async with stage(self, model, layers, options, hardware) as opened:
            yield opened

    monkeypatch.setattr(FakeBackend, "stage", slowly)
    return steps


async def test_a_request_waits_for_a_failover_as_long_as_that_makes_progress(cluster, reading):
    head = await cluster.serve("bc", max_memory=HALF)
    reply = head.ask()
    await until(lambda: reply.text)
    reading += range(1, 10)
    await cluster[head.layout()[1]].kill()
    await anyio.sleep(300)
    assert head.model().stages[1].progress.done > 3
    assert await reply.is_right()
    assert head.model().counters.failovers == 1


async def test_a_load_that_stops_making_progress_is_judged_stuck(cluster, reading):
    reading += [1, 2, 3, 0, 0, 0]
    head = await cluster.add("a", model())
    await anyio.sleep(260)
    assert not head.model().reason
    await until(lambda: "no progress" in head.model().reason, seconds=30)


async def test_a_node_that_has_learnt_a_model_restarts_without_its_source(cluster):
    head = await cluster.serve("", model())
    standby = await cluster.add("b", model())
    await anyio.sleep(30)
    await standby.kill()
    await head.kill()
    await standby.start()
    assert await standby.ask().is_right()
    assert standby.backend.resolves == 0


async def test_no_answer_is_finished_by_weights_whose_time_of_writing_was_set_back(
    cluster, stand_ins
):
    head = await cluster.serve("", model())
    reply = head.ask()
    await until(lambda: reply.text)
    zero(next(head.backend.folder.iterdir()))
    head.backend.stages[0]._crashed = True  # as a stage does that has seen the write
    await reply.ended.wait()
    assert "have changed" in str(reply.error)


async def test_an_answer_is_not_finished_by_weights_that_overwrote_its_own(cluster, stand_ins):
    head = await cluster.serve("", model())
    reply = head.ask()
    await until(lambda: reply.text)
    (source,) = head.backend.folder.iterdir()
    source.write_bytes(source.read_bytes()[::-1])
    await reply.ended.wait()
    assert "have changed" in str(reply.error)
    assert await head.ready()
