"""An exception that nobody foresaw ends one request, link or model, and is logged."""

import anyio
import pytest
from structlog.testing import capture_logs

from core.mesh.cluster import HALF, appliances, model, until
from core.mesh.sabotage import IN_A_LOAD, IN_AN_ANSWER, IN_SHARES, InjectedError, sabotaged
from stagemesh import UsageError
from stagemesh.decoding.answer import Answer
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.testing import FakeBackend
from stagemesh.testing.language import FakeTokenizer
from stagemesh.testing.stage import FakeStage


def named(place):
    return f"{place[0].__name__}.{place[1]}"


def logged(logs):
    return [entry for entry in logs if isinstance(entry.get("exc_info"), InjectedError)]


@pytest.mark.parametrize("place", [(FakeTokenizer, "prepare"), (Answer, "add")], ids=named)
async def test_a_forwarded_request_gets_a_500_alone(cluster, place):
    head = await cluster.serve("b")
    await cluster["b"].ready()
    with capture_logs() as logs, sabotaged(*place, after=place[0] is Answer):
        failed = await cluster["b"].ask().end()
    assert (failed.error.status, "log of a" in str(failed.error)) == (500, True)
    assert len(logged(logs)) == 1
    assert await cluster["b"].ask().is_right()
    assert head.model().counters.failovers == 0


@pytest.mark.parametrize("place", IN_AN_ANSWER + IN_A_LOAD + IN_SHARES, ids=named)
async def test_wherever_it_is_raised_it_is_logged_and_the_mesh_serves_on(cluster, place):
    cluster.backend["divides"] = place in IN_SHARES
    served = model(split_mode="tensor" if place in IN_SHARES else "layer")
    head = await appliances(cluster, "abc", served=served, max_memory=HALF)
    client = cluster["".join(head.layout())[1]]
    with capture_logs() as logs, sabotaged(*place) as raised:
        reply = client.ask(tokens=30)
        if place not in IN_AN_ANSWER:
            await head.kill()
            await head.start()
            await cluster.add("d", max_memory=HALF)  # a spare, which knows nothing of the weights
            cluster.tasks.start_soon(load_another, client)
        await reply.end()
        await anyio.sleep(20)
    assert [entry["exc_info"] for entry in logged(logs)] == raised != []
    assert reply.text == reply.right or reply.error.status == 500
    assert await client.ask(tokens=5).is_right()
    await anyio.sleep(1)
    assert not cluster.leaks()


async def load_another(member):
    try:
        await member.node.load("fake:two")
        await member.node.unload("two")
    except UsageError as error:
        assert "InjectedError" in str(error)  # noqa: PT017


async def test_a_fault_in_the_scheduler_costs_an_answer_only_a_pause(cluster):
    head = await cluster.serve("b")
    with sabotaged(Scheduler, "settle", after=5) as raised:
        assert await head.ask().is_right()
    assert raised


async def test_a_model_that_cannot_start_is_shown_as_failed_and_spares_the_others(cluster):
    node = await cluster.serve("", model("fake"))
    with sabotaged(FakeBackend, "tokenizer", times=99) as raised:
        other = await cluster.add("b", model("fake:two"))
        await anyio.sleep(120)
        status = other.model("two")
        assert (status.state, "InjectedError" in status.reason) == ("failed", True)
        assert not other.node.status().ready
        assert await other.ask().is_right()
    assert 3 < len(raised) < 10
    await node.ready("two")


async def test_a_node_on_which_the_model_fails_leaves_it_to_the_next(cluster, monkeypatch):
    head = await appliances(cluster, "abc")
    first, second = sorted(set(cluster.members.values()) - {head}, key=lambda m: m.state.id)

    async def refuse(*_):
        raise UsageError("The disk has gone.")

    monkeypatch.setattr(first.backend, "tokenizer", refuse)
    reply = first.ask()
    await until(lambda: reply.text)
    await head.kill()
    assert await reply.is_right()
    assert first.model().head == second.name


@pytest.mark.parametrize("seconds", [0, 0.001, 5])
async def test_unloading_cancels_a_load(cluster, seconds):
    node = await cluster.add("a", backend={"download_seconds": 1000})

    async def load():
        with pytest.raises(UsageError, match="was unloaded"):
            await node.node.load("fake")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(load)
        await until(node.model, every=0.0001)
        await anyio.sleep(seconds)
        with anyio.fail_after(1):
            await node.node.unload("fake")
    assert (node.model(), cluster.leaks()) == (None, [])


@pytest.mark.parametrize("token", [True, False], ids=["with its token", "from its state"])
async def test_a_member_that_has_just_restarted_waits_to_hear_of_the_models(cluster, token):
    await cluster.serve("bc", model())
    cluster.network.delay("a", "b", 0.1)
    member = cluster["b"]
    await member.kill()
    if not token:
        member.forget_token()
    await member.start()
    assert not member.node.status().ready
    assert await member.ask().is_right()
    assert member.node.status().ready
    assert (await member.ask(ref="fake:absent").end()).error.status == 404


async def test_a_member_that_cannot_reach_the_mesh_says_so(cluster):
    head = await cluster.serve("b", model())
    await cluster["b"].kill()
    await head.kill()
    await cluster["b"].start()
    error = (await cluster["b"].ask().end()).error
    assert (error.status, "has not reached" in str(error)) == (503, True)
    assert not cluster["b"].node.status().ready


@pytest.mark.parametrize("node", "ab")
async def test_a_request_that_makes_a_backend_raise_is_found_and_fails_alone(
    cluster, node, monkeypatch
):
    head, run = await cluster.serve("b"), FakeStage.run

    async def choke(stage, windows, activations):
        if stage in cluster[node].backend.stages and any(ord("#") in w.tokens for w in windows):
            raise InjectedError
        return await run(stage, windows, activations)

    monkeypatch.setattr(FakeStage, "run", choke)
    good = head.ask(tokens=60)
    await until(lambda: good.text)
    assert (await head.ask("bad #").end()).error.code == "stage_crashed"
    assert await good.is_right()
