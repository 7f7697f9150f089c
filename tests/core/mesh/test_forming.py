import anyio
import pytest

from core.mesh.cluster import HALF, THIRD, locked, model, until
from stagemesh import UsageError


async def test_a_model_that_fits_stays_on_its_head(cluster):
    head = await cluster.serve("b", model())
    assert head.layout() == ["a"]
    assert cluster["b"].lent == 0


async def test_a_split_waits_for_a_peer_and_says_so(cluster):
    head = await cluster.add("a", model(split=True))
    await anyio.sleep(30)
    assert (head.model().state, "needs a peer" in head.model().reason) == ("waiting", True)
    await cluster.add("b")
    assert await head.ready() == ["a", "b"]


async def test_a_stage_that_loads_but_cannot_run_is_never_ready(cluster):
    await cluster.add("b", backend={"broken": True})
    head = await cluster.add("a", model(split=True))
    with pytest.raises(TimeoutError):
        await head.ready(seconds=60)
    assert "crashed" in head.model().reason
    await cluster.add("c")
    assert await head.ready() == ["a", "c"]


async def test_workers_drop_what_they_held_for_a_head_that_restarts(cluster):
    head = await cluster.serve("b", max_memory=HALF)
    generation = head.model().generation
    await head.kill()
    await until(lambda: not cluster["b"].lent and not cluster["b"].backend.stages, 1)
    await head.start()
    assert await head.ask().is_right()
    assert head.model().generation != generation


async def test_a_frozen_head_holds_nothing_for_long(cluster):
    head = await cluster.serve("b")
    cluster.network.freeze("a")
    await until(lambda: not cluster["b"].lent, 10)
    cluster.network.thaw("a")
    await until(lambda: head.layout() == ["a", "b"])


async def test_links_that_take_15_seconds_to_open_do_open(cluster):
    cluster.network.opening = 15
    head = await cluster.serve("bc", max_memory=THIRD, seconds=300)
    assert await head.ask().is_right()
    assert len(head.layout()) == 3


async def test_no_topology_forms_over_the_round_trip_ceiling(cluster):
    cluster.network.delay("a", "b", 0.2)
    await cluster.add("b")
    head = await cluster.add("a", model(split=True))
    await anyio.sleep(30)
    assert "--max-rtt-ms" in head.model().reason
    cluster.network.delay("a", "b", 0.1)
    assert await head.ready() == ["a", "b"]


async def test_a_peer_that_comes_and_goes_is_not_used_until_it_stays(cluster):
    head = await cluster.serve("b")
    for _ in range(8):
        await cluster["b"].kill()
        await anyio.sleep(1)
        await cluster["b"].start()
        await anyio.sleep(4)
    assert head.layout() == ["a"]
    assert head.model().counters.failovers <= 2
    await until(lambda: head.layout() == ["a", "b"])


async def test_exactness_keeps_to_nodes_with_the_same_arithmetic(cluster):
    await cluster.add("c", backend={"arithmetic": "other", "speed": 1e8})
    assert (await cluster.serve("b")).layout() == ["a", "b"]


async def test_two_heads_that_want_the_same_workers_do_not_starve_each_other(cluster):
    cluster.network.delay("a", "c", 0.05)
    cluster.network.delay("b", "d", 0.05)
    for name in "cd":
        await cluster.add(name, max_memory=THIRD)
    await anyio.sleep(2)
    for name in "ab":
        await cluster.add(name, model(f"fake:{name}"), max_memory=THIRD)
    await until(lambda: cluster["a"].layout("a") or cluster["b"].layout("b"))


async def test_under_a_lock_a_lost_stage_is_waited_for_and_not_replaced(cluster, tmp_path):
    head = await cluster.serve("bc", **locked(tmp_path, "a", "c"))
    assert [(s.node, s.layer_end) for s in head.model().stages] == [("a", 2), ("c", 8)]
    reply = head.ask()
    await until(lambda: reply.text)
    await cluster["c"].kill()
    await anyio.sleep(30)
    assert (head.model().state, cluster["b"].lent) == ("waiting", 0)
    assert "'c'" in head.model().reason
    await cluster["c"].start()
    assert await reply.is_right()


async def test_a_lock_holds_for_models_that_are_loaded_later(cluster, tmp_path):
    node = await cluster.add("a", **locked(tmp_path, "a", "b"))
    with pytest.raises(UsageError, match="lock is for 'fake', so 'other'"):
        await node.node.load("fake:other")
    assert (await node.node.load("fake")).state == "waiting"
    await cluster.add("b")
    assert await node.ready() == ["a", "b"]


async def test_identical_nodes_under_a_lock_leave_the_model_to_its_first_node(cluster, tmp_path):
    for name in "ab":
        await cluster.add(name, model(split=True), **locked(tmp_path, "b", "a"))
        await anyio.sleep(20)
    assert await cluster["a"].ready() == ["b", "a"]
    assert await cluster["a"].ask().is_right()
    assert cluster["a"].backend.downloads == 0


async def test_a_node_of_the_first_release_is_named_and_not_used(cluster, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("stagemesh.runtime.peers.membership.PROTOCOL", 1)
        await cluster.add("b")
    head = await cluster.add("a", model(split=True))
    await anyio.sleep(30)
    (peer,) = head.node.status().peers
    assert ("(protocol 1)" in peer.problem, peer.problem.endswith("Upgrade b.")) == (True, True)
    assert (head.model().state, cluster["b"].lent) == ("waiting", 0)
