"""A model that nobody has told how to run, among nodes that could share its stage."""

from contextlib import asynccontextmanager

import anyio
import pytest

from core.mesh.cluster import Cluster, model, until
from stagemesh import StageError
from stagemesh.placement.plans import Member, Placement, Plan
from stagemesh.runtime import disk
from stagemesh.runtime.models import placing
from stagemesh.runtime.models.preview import Question
from stagemesh.runtime.models.restraint import Restraint
from stagemesh.testing import FakeBackend
from stagemesh.testing.network import Network


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path, Network(delay=0.0001), divides=True)


def test_it_moves_to_a_wired_newcomer_once_idle_and_stays(cluster):
    async def scenario():
        head = await cluster.serve("", model(drafts=False, ctx_size=1024))
        first, reply = head.model().generation, head.ask(tokens=800)
        await cluster.add("b")
        await anyio.sleep(5)
        assert (head.busy(), head.model().generation) == (True, first)
        assert await reply.is_right()
        await until(lambda: head.layout() == ["ab"], 5)
        shared = head.model().generation
        assert await head.ask(tokens=20).is_right()
        await anyio.sleep(65)
        assert head.model().generation == shared

    cluster.run(scenario)


@pytest.mark.parametrize(("workers", "moved"), [("", "ac"), ("b", "abc")])
async def test_it_serves_on_while_a_newcomer_fetches_its_share(cluster, pieces, workers, moved):
    head = await cluster.serve(
        workers, model(drafts=False, split_mode="tensor" if workers else "auto")
    )
    first = head.model().generation
    pieces.clear()
    await cluster.add("c")
    await until(lambda: len(pieces) > 12)
    assert await head.ask(tokens=2).is_right()
    assert head.model().generation == first
    await until(lambda: head.model().state != "ready", every=0.001)
    assert sum(pieces) < 8 * 1024, "a spare's whole blobs must not go first"
    pieces.clear()
    await until(lambda: head.layout() == [moved])
    assert sum(pieces) <= 128, "at most what a spare had under way"
    assert await head.ask(tokens=5).is_right()
    await anyio.sleep(6)
    assert not cluster.leaks()


async def test_it_moves_though_a_node_has_no_room_for_two_shares(cluster):
    served = model(split_mode="tensor")
    head = await cluster.serve("b", served, max_peer_cache=5000)
    await cluster.add("c")
    await until(lambda: head.layout() == ["abc"], 10)
    assert head.model().counters.failovers == 0


async def test_an_idle_model_is_planned_again_off_the_event_loop(cluster, monkeypatch):
    await cluster.serve("b", model())
    run, plan, on_loop, in_thread = disk.run, placing.plan, [], []

    async def marking(work, *arguments, **options):
        def marked():
            in_thread.append(True)
            try:
                return work(*arguments)
            finally:
                in_thread.pop()

        return await run(marked, **options)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "run", marking)
        patch.setattr(
            placing, "plan", lambda *a, **k: on_loop.append(not in_thread) or plan(*a, **k)
        )
        await anyio.sleep(35)
    assert on_loop == [False, False]


def test_the_first_plan_of_a_split_waits_for_the_link_and_has_shares(cluster):
    async def scenario():
        head = await cluster.add("a", model(split=True))
        await cluster.add("b")
        assert await head.ready() == ["ab"]

    cluster.run(scenario)


def test_a_slow_link_is_left_alone_and_the_plan_says_what_a_cable_would_give(cluster):
    async def scenario():
        cluster.network = Network(delay=0.002)
        head = await cluster.serve("b", model())
        await anyio.sleep(5)
        preview = await head.node.plan(Question("fake"))
        assert (head.layout(), preview.running) == (["a"], True)
        assert preview.faster[0].nodes == 2
        assert preview.faster[0].tokens_per_second > 1.4 / preview.plan.seconds

    cluster.run(scenario)


def test_tensor_mode_waits_for_a_peer_takes_in_each_newcomer_and_outlives_them(cluster):
    async def scenario():
        cluster.network = Network(delay=0.002)
        head = await cluster.add("a", model(split_mode="tensor"))
        await until(lambda: head.model() and "needs a peer" in head.model().reason)
        for name, layout in (("b", ["ab"]), ("c", ["abc"])):
            await cluster.add(name)
            await until(lambda: head.layout() == layout, 10)  # noqa: B023
        await cluster["b"].kill()
        await cluster["c"].kill()
        assert await head.ask(tokens=20).is_right()
        assert head.layout() == ["a"]

    cluster.run(scenario)


def test_a_model_whose_shares_never_load_is_served_without_them(cluster, monkeypatch):
    tries = []

    @asynccontextmanager
    async def refusing(self, model, layers, options, hardware, crew, progress):
        if not crew.share.rank:
            tries.append(anyio.current_time())
            raise StageError("no")
        await anyio.sleep_forever()
        yield

    async def scenario():
        head = await cluster.serve("b", model())
        assert (head.layout(), len(tries)) == (["a"], 2)
        await anyio.sleep(100)
        assert (head.layout(), len(tries)) == (["a"], 2)

    monkeypatch.setattr(FakeBackend, "shared_stage", refusing)
    cluster.run(scenario)


def test_moves_to_the_same_nodes_become_ever_rarer():
    plan = Plan((Placement((Member("a", "a", 1, 0), Member("b", "b", 1, 0)), 0, 8, 1),), 1, ())
    restraint = Restraint()
    moves = [now for now in range(0, 10_000, 10) if restraint.moves_to(plan, now)]
    assert moves == [0, 30, 150, 630, 2550, 6150, 9750]


def test_a_restart_keeps_the_shares_though_the_speeds_have_changed(cluster):
    async def scenario():
        await cluster.add("b", backend={"speed": 2e6})
        head = await cluster.serve("", model(split=True))
        assert head.state.node.layouts["fake"] == (
            (head.state.id, 0, 1),
            (cluster["b"].state.id, 0, 2),
        )
        before = head.state.node.layouts
        await head.kill()
        head.backend.speed = 1.4e6
        await head.start()
        assert (await head.ready(), head.state.node.layouts) == (["ab"], before)

    cluster.run(scenario)


def test_it_never_moves_to_a_newcomer_on_wifi(cluster):
    async def scenario():
        cluster.network.wireless("b")
        head = await cluster.serve("", model())
        first = head.model().generation
        await cluster.add("b")
        await anyio.sleep(40)
        assert head.model().generation == first
        assert "is Wi-Fi" in (await head.node.plan(Question("fake", split=True))).plan.reasons[-1]

    cluster.run(scenario)


def test_it_goes_back_to_its_head_when_the_link_becomes_slow(cluster):
    async def scenario():
        head = await cluster.serve("b", model())
        assert head.layout() == ["ab"]
        cluster.network.delay("a", "b", 0.002)
        await until(lambda: head.layout() == ["a"], 600, every=1)
        assert head.model().counters.failovers == 0

    cluster.run(scenario)
