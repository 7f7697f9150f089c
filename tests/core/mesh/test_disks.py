"""A model that is larger than the mesh's memory leaves experts on its disks."""

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import HALF, model, until
from stagemesh import DiskNeeds
from stagemesh.testing import FakeBackend
from stagemesh.testing.stage import FakeStage


class Disks:
    speed = 1e5
    slow_seconds, tells = 0, True
    """For how long the next frame of the last stage waits for its disk, and whether bytes come."""

    def __init__(self):
        self.probed, self.on_disk = [], {}


@pytest.fixture(autouse=True)
def disks(monkeypatch):
    """Each layer of the fake model is all experts."""
    disks, assess, stage, run = Disks(), FakeBackend.assess, FakeBackend.stage, FakeStage.run
    progresses = {}

    async def assess_sparse(self, model, options):
        names = tuple(blob.name for blob in model.manifest.blobs if "layer" in blob.name)
        return replace(await assess(self, model, options), disk=DiskNeeds(names, self.layer_bytes))

    async def probe_disk(self, store, model):
        disks.probed.append(self.folder.parent.name)
        return disks.speed

    def open_stage(self, model, layers, options, hardware, progress):
        disks.on_disk[self.folder.parent.name], progresses[self] = hardware.on_disk, progress
        return stage(self, model, layers, options, hardware, progress)

    async def run_slowly(self, *frame):
        while self._last and disks.slow_seconds:
            disks.slow_seconds -= 1
            await anyio.sleep(1)
            if disks.tells:
                progresses[self._backend]("Reading experts", 0, 0)
        return await run(self, *frame)

    monkeypatch.setattr(FakeBackend, "assess", assess_sparse)
    monkeypatch.setattr(FakeBackend, "probe_disk", probe_disk)
    monkeypatch.setattr(FakeBackend, "stage", open_stage)
    monkeypatch.setattr(FakeStage, "run", run_slowly)
    return disks


def on_disk(head):
    if (status := head.model()) and status.state == "ready":
        return [bool(share.on_disk) for stage in status.stages for share in stage.shares]
    return None


def test_no_disk_is_used_or_measured_while_the_nodes_have_memory(cluster, disks):
    async def scenario():
        await cluster.add("b", max_memory=HALF)
        head = await cluster.add("a", model(), max_memory=HALF)
        await until(lambda: on_disk(head) == [False, False])
        disks.probed.clear()
        await anyio.sleep(100)

    cluster.run(scenario)
    assert not disks.probed


def test_it_runs_from_disk_moves_to_a_newcomers_memory_and_outlives_that_node(cluster, disks):
    async def scenario():
        head = await cluster.add("a", model(), max_memory=HALF)
        await until(lambda: on_disk(head) == [True])
        assert head.model().stages[0].memory <= HALF
        assert disks.on_disk["a"] == head.model().stages[0].shares[0].on_disk
        assert await head.ask().is_right()

        worker = await cluster.add("b", max_memory=HALF)
        await until(lambda: on_disk(head) == [False, False])
        reply = head.ask(tokens=300)
        await until(lambda: reply.text)
        await worker.kill()
        assert await reply.is_right()
        assert on_disk(head) == [True]

    cluster.run(scenario)


def test_a_head_that_starts_before_its_worker_does_not_keep_the_disks_sizes(cluster):
    async def scenario():
        head = await cluster.add("a", model(parallel=None), max_memory=HALF)
        await until(lambda: on_disk(head) == [True])
        assert head.model().parallel == 1
        await cluster.add("b")
        await until(lambda: on_disk(head) == [False, False])
        assert head.model().parallel == 4

    cluster.run(scenario)


@pytest.mark.parametrize(
    ("setting", "speed", "told"),
    [(None, 100, "tokens a second. --experts-on-disk"), (False, 1e5, "more memory")],
)
def test_it_waits_for_memory_if_the_disk_is_too_slow_or_forbidden(
    cluster, disks, setting, speed, told
):
    async def scenario():
        head = await cluster.add("a", model(experts_on_disk=setting), max_memory=HALF)
        await anyio.sleep(30)
        assert head.model().state == "waiting"
        assert told in head.model().reason

    disks.speed = speed
    cluster.run(scenario)


def test_the_flag_takes_a_disk_however_slow(cluster, disks):
    async def scenario():
        head = await cluster.add("a", model(experts_on_disk=True), max_memory=HALF)
        await until(lambda: on_disk(head) == [True])

    disks.speed = 100
    cluster.run(scenario)


@pytest.mark.parametrize("tells", [True, False])
def test_a_workers_slow_disk_is_progress_and_a_dead_one_is_not(cluster, disks, tells):
    async def scenario():
        await cluster.add("b", max_memory=3500)
        head = await cluster.add("a", model(split=True), max_memory=3500)
        await until(lambda: on_disk(head) == [True, True])
        disks.slow_seconds, disks.tells = 300 if tells else 30, tells
        assert await head.ask(tokens=5).is_right()
        assert head.model().counters.failovers == (not tells)

    cluster.run(scenario)
