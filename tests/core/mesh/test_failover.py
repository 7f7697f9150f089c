from contextlib import asynccontextmanager

import anyio
import pytest

from core.mesh.cluster import HALF, PROMPT, THIRD, model, until
from stagemesh.runtime.serving.host import LOAD_SECONDS

POISON = ord("#")


async def settled(cluster):
    await anyio.sleep(15)
    return cluster.leaks()


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(("fault", "limit"), [("kill", 2), ("freeze", 9), ("cut", 9), ("hang", 13)])
async def test_the_answer_goes_on_with_a_spare(cluster, fault, limit, stage, phase):
    head = await cluster.serve("bcd", max_memory=THIRD)
    victim = cluster[head.layout()[stage]]
    before, reply = victim.backend.computed, head.ask(PROMPT * 3)
    await until(lambda: victim.backend.computed > before if phase == "prefill" else reply.text[20:])
    assert bool(reply.text) == (phase == "decode")
    match fault:
        case "kill":
            await victim.kill()
        case "freeze":
            cluster.network.freeze(victim.name)
        case "cut":
            cluster.network.cut("a", victim.name)
        case "hang":
            victim.backend.hung = True
    assert await reply.is_right()
    assert reply.pause < limit
    assert reply.timings.draft_n_accepted
    assert victim.name not in head.layout()
    assert head.model().counters.failovers == 1
    assert not await settled(cluster)


async def test_a_stage_that_never_loads_is_given_up(cluster, monkeypatch):
    @asynccontextmanager
    async def stuck(*_):
        yield await anyio.sleep_forever()

    head = await cluster.serve("bc", max_memory=HALF)
    (worker,) = head.layout()[1:]
    (spare,) = {"b", "c"} - {worker}
    monkeypatch.setattr(cluster[spare].backend, "stage", stuck)
    await cluster[worker].kill()
    await until(lambda: cluster[spare].lent)
    await cluster[worker].start()
    await head.ready(seconds=LOAD_SECONDS + 10)
    assert worker in head.layout()
    assert await head.ask().is_right()


async def test_a_link_between_two_workers_is_routed_around(cluster):
    head = await cluster.serve("bcd", max_memory=THIRD)
    pair, reply = head.layout()[1:], head.ask()
    await until(lambda: reply.text)
    cluster.network.cut(*pair)
    assert await reply.is_right()
    assert reply.pause < 10
    assert set(head.layout()[1:]) != set(pair)


@pytest.mark.parametrize("other", [None, {"max_memory": 100}], ids=["no peer", "a tiny peer"])
async def test_the_head_goes_on_alone_and_splits_again_when_the_worker_returns(cluster, other):
    head = await cluster.serve("b")
    if other:
        await cluster.add("c", **other)
    reply = head.ask()
    await until(lambda: reply.text)
    await cluster["b"].kill()
    assert await reply.is_right()
    assert head.layout() == ["a"]
    await anyio.sleep(600)
    await cluster["b"].start()
    await until(lambda: head.layout() == ["a", "b"])
    assert await head.ask().is_right()


async def test_with_nowhere_to_go_a_request_waits_and_then_gets_a_503(cluster):
    head = await cluster.serve("b", model(), max_memory=HALF, failover_seconds=20)
    under_way = head.ask()
    await until(lambda: under_way.text)
    await cluster["b"].kill()
    lost, later = anyio.current_time(), head.ask()
    for reply in (under_way, later):
        await reply.end()
        assert 20 <= anyio.current_time() - lost < 23
        assert reply.error.status == 503
        assert "more memory" in str(reply.error)
    assert not head.node.status().ready
    await anyio.sleep(600)
    await cluster["b"].start()
    assert await head.ask().is_right()


async def test_a_waiting_answer_goes_on_when_its_worker_returns(cluster):
    head = await cluster.serve("b", model(), max_memory=HALF)
    reply = head.ask()
    await until(lambda: reply.text)
    await cluster["b"].kill()
    await anyio.sleep(30)
    await cluster["b"].start()
    assert await reply.is_right()


@pytest.mark.parametrize("traits", [{"rewind": 8, "pipelined": False}, {"rewind": 40, "mtp": True}])
async def test_a_model_that_cannot_rewind_freely_fails_over_too(cluster, traits):
    cluster.backend = traits
    head = await cluster.serve("bc", max_memory=HALF)
    replies = [head.ask(PROMPT + str(n)) for n in range(3)]
    await until(lambda: replies[0].text)
    await cluster[head.layout()[1]].kill()
    assert all([await reply.is_right() for reply in replies])
    assert head.model().counters.failovers == 1


async def test_a_long_prefill_on_a_slow_stage_is_not_a_failure(cluster):
    cluster.backend = {"token_seconds": 0.5, "speed": 16_000}
    head = await cluster.serve("b", model(split=True, ctx_size=1024), seconds=600)
    reply = head.ask(PROMPT * 8, tokens=4)
    assert await reply.is_right()
    assert reply.pause > 200
    assert head.model().counters.failovers == 0


async def test_a_stage_that_has_become_far_slower_is_slow_and_not_dead(cluster):
    head = await cluster.serve("b", model(), max_memory=HALF)
    cluster["b"].backend.token_seconds *= 100
    assert await head.ask(tokens=10).is_right()
    assert head.model().counters.failovers == 0


async def test_a_spike_in_round_trip_time_is_slower_and_not_refused(cluster):
    head = await cluster.serve("b")
    generation = head.model().generation
    cluster.network.delay("a", "b", 1.5)
    await anyio.sleep(30)
    assert await head.ask(tokens=30).is_right()
    assert head.model().generation == generation


@pytest.mark.parametrize("poison", ["crash_token", "hang_token"])
async def test_a_request_that_breaks_a_stage_fails_alone(cluster, poison):
    cluster.backend = {poison: POISON}
    head = await cluster.serve("bcd", model(parallel=3, ctx_size=256), max_memory=HALF)
    good = [head.ask(PROMPT + str(n), tokens=100) for n in range(2)]
    await until(lambda: good[0].text)
    bad = await head.ask("bad #").end()
    assert (bad.error.status, bad.error.code) == (500, "stage_crashed")
    assert all([await reply.is_right() for reply in good])
    assert head.model().counters.failovers == 2
    assert not await settled(cluster)


async def test_logits_that_are_not_finite_fail_one_request_and_no_stage(cluster):
    cluster.backend = {"error_token": POISON}
    head = await cluster.serve("b")
    good, bad = head.ask(), await head.ask("bad #").end()
    assert bad.error.status == 500
    assert await good.is_right()
    assert head.model().counters.failovers == 0
    assert not await settled(cluster)


async def test_a_request_ends_even_if_every_topology_fails_before_it_gets_further(cluster):
    head = await cluster.serve("bc", model(), max_memory=HALF, failover_seconds=20)
    for name in "bc":
        cluster[name].backend.token_seconds = 0.02
    reply = head.ask(PROMPT * 4, tokens=5)
    with anyio.fail_after(300):
        while not reply.ended.is_set():
            worker = cluster[(await head.ready())[1]]
            await anyio.sleep(2)
            await worker.kill()
            await worker.start()
    assert reply.error.status == 503


async def test_a_draining_worker_hands_over_without_waiting_for_the_answers_to_end(cluster):
    cluster.backend = {"frame_seconds": 0.5}
    head = await cluster.serve("bc", model(drafts=False), max_memory=HALF)
    worker, reply = cluster[head.layout()[1]], head.ask()
    await until(lambda: reply.text)
    with anyio.fail_after(5):
        await worker.node.drain()
    await worker.kill()
    assert await reply.is_right()
    assert head.model().counters.failovers == 0


async def test_a_draining_worker_that_nobody_can_replace_finishes_the_answer(cluster):
    head = await cluster.serve("b", model(drafts=False), max_memory=HALF)
    reply = head.ask()
    await until(lambda: reply.text)
    await cluster["b"].node.drain()
    await cluster["b"].kill()
    assert await reply.is_right()


async def test_a_draining_head_finishes_its_answers_and_refuses_new_ones(cluster):
    head = await cluster.serve("b")
    reply = head.ask()
    await until(lambda: reply.text)
    cluster.tasks.start_soon(head.node.drain)
    await anyio.sleep(0.01)
    assert (await head.ask().end()).error.status == 503
    assert not head.node.status().ready
    assert await reply.is_right()
    await until(lambda: not cluster["b"].lent)


async def test_a_node_is_stalled_while_a_stuck_stage_cannot_be_stopped(cluster):
    head = await cluster.serve("b")
    worker, freed = cluster["b"], anyio.Event()

    async def run(windows, activations):
        with anyio.CancelScope(shield=True):
            await freed.wait()
        await anyio.sleep_forever()

    worker.backend.stages[0].run = run
    reply = head.ask()
    await anyio.sleep(9)
    early = worker.node.status().stalled
    await anyio.sleep(2)
    late = worker.node.status().stalled
    await anyio.sleep(60)
    text = reply.text
    freed.set()
    assert (early, late, text) == (False, True, reply.right)
    await until(lambda: not worker.node.status().stalled)
