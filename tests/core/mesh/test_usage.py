"""Limits and counts hold for the whole mesh, whichever node is called and whichever answers."""

import math
from functools import partial

import anyio
import pytest
from structlog.testing import capture_logs

from core.mesh.cluster import PROMPT, SEEDED, appliances, model, until
from core.mesh.guests import loaded, pull
from stagemesh import Delta, Embed, Finished, Generate, RequestError, Started, Tokenize
from stagemesh.callers import Caller, Limits, Role
from stagemesh.decoding import admission
from stagemesh.decoding.steps import Step
from stagemesh.runtime.accounts.keys import KEY
from stagemesh.runtime.answering import forwarding
from stagemesh.runtime.answering.transcript import Beginning, Transcript
from stagemesh.runtime.peers.grants import Statement
from stagemesh.turns import Lane

SLOW = {"frame_seconds": 0.05}


def key(name="alice", **limits):
    return Caller(id=f"id of {name}", name=name, account=name, limits=Limits(**limits))


def question(tokens=20, **fields):
    return Generate(prompt=PROMPT, sampling=SEEDED, max_tokens=tokens, **fields)


async def ask(member, caller, request, events=None):
    """Its last event, or its error."""
    events = [] if events is None else events
    try:
        async with member.node.call(request, caller) as coming:
            async for event in coming:
                events.append(event)
    except RequestError as error:
        events.append(error)
    return events[-1]


def begin(member, caller, request):
    events = []
    return events, member.start_soon(ask, member, caller, request, events)


async def forward(member, head, request, *begun):
    """Its last event or its error, with none of the sender's own checks."""
    events, weights = [], head.node.advert().models["fake"].weights
    route = member.node.mesh, Lane(1), head.state.id, head.name
    try:
        await forwarding.forward(*route, request, Transcript(weights, *begun), events.append)
    except RequestError as error:
        events.append(error)
    return events[-1]


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Delta))


def used(member, **options):
    rows = member.node.usage(**options)
    return {row.name: (row.requests, row.prompt_tokens, row.completion_tokens) for row in rows}


async def test_a_request_counts_once_at_the_node_that_was_called_and_every_node_knows(cluster):
    a = await cluster.serve("b")
    b = cluster["b"]
    await ask(a, key(), question(20))
    stopped = await ask(b, key(), question(100, stop=("log",)))
    await ask(b, key("bob"), Embed(model="fake", inputs=("one", "three")))
    await ask(b, key("bob"), Tokenize(prompt="free"))
    assert (await ask(b, key("eve"), Generate(prompt="a" * 999))).status == 400
    await anyio.sleep(0.1)
    assert stopped.stop == "log"
    tokens = stopped.timings.predicted_n
    assert used(a) == used(b) == {"alice": (2, 2 * len(PROMPT), 20 + tokens), "bob": (1, 8, 0)}
    assert used(a, here=True) == {"alice": (1, len(PROMPT), 20)}

    await b.kill()
    assert used(await cluster.add("c")) == {}
    await anyio.sleep(3)
    assert used(cluster["c"]) == used(a)
    await b.start()  # with nothing on its disk
    await anyio.sleep(3)
    assert used(b, here=True) == {"alice": (1, len(PROMPT), tokens), "bob": (1, 8, 0)}


async def test_an_answer_that_outlives_its_head_counts_once_and_a_cancelled_one_counts(cluster):
    cluster.backend = SLOW
    head = await appliances(cluster, "abc", served=model(drafts=False))
    one, other = (member for member in cluster.members.values() if member is not head)
    events, ended = begin(one, key(), question(60))
    await until(lambda: text_of(events)[20:])
    await head.kill()
    await ended.wait()

    with capture_logs() as logs:
        async with one.node.call(question(300), key("bob")) as coming:
            heard = [await anext(coming) for _ in range(11)]
        await anyio.sleep(1)
    (line,) = [each for each in logs if each["event"] == "request ended"]
    assert (line["key"], line["outcome"], line["prompt_tokens"]) == (
        "bob",
        "cancelled",
        len(PROMPT),
    )
    assert line["answer_tokens"] >= len(text_of(heard))
    assert used(other) == {
        "alice": (1, len(PROMPT), 60),
        "bob": (1, len(PROMPT), len(text_of(heard))),
    }


async def test_requests_at_once_are_limited_over_all_nodes_and_a_lost_node_holds_none(cluster):
    cluster.backend = SLOW
    b, a = await cluster.add("b"), await cluster.add("a", model(drafts=False, parallel=4))
    await a.ready()
    await anyio.sleep(2)
    alice, choice = key(parallel=1), question(200, id="one request of two choices")
    running = [begin(b, alice, choice)[0] for _ in range(2)]
    await until(lambda: all(map(text_of, running)))
    for member in (a, b):
        refused = await ask(member, alice, question())
        assert (refused.status, refused.retry_after) == (429, 1)
    assert isinstance(await ask(a, key("bob", parallel=1), question()), Finished)
    await b.kill()
    await anyio.sleep(1)
    assert isinstance(await ask(a, alice, question()), Finished)


async def test_the_days_tokens_end_an_answer_and_a_burst_and_come_back_at_midnight(cluster):
    a = await cluster.serve("b", model(parallel=4))
    b, now = cluster["b"], 86_400 * 20_000 + 86_000
    a.node.book._clock = b.node.book._clock = lambda: now
    alice = key(tokens_per_day=len(PROMPT) + 50)
    await ask(a, alice, question(20))
    await anyio.sleep(0.1)
    cut = await ask(b, alice, question(None))
    assert (cut.reason, cut.timings.predicted_n) == ("length", 30)
    await anyio.sleep(0.1)
    for request in (question(), Embed(inputs=("a",))):
        refused = await ask(a, alice, request)
        assert (refused.status, refused.code, refused.retry_after) == (
            429,
            "insufficient_quota",
            400,
        )

    now += 400
    for _, ended in [begin(a, alice, question(300)) for _ in range(20)]:
        await ended.wait()
    (row,) = a.node.usage()
    assert 0 < row.tokens_today <= 3 * alice.limits.tokens_per_day


@pytest.mark.parametrize("allowed", ["SECOND", "pet"])
async def test_a_key_reaches_only_its_models_by_any_name(cluster, allowed):
    a = await cluster.add(
        "a", model("fake:first", alias=("*",)), model("fake:second", alias=("pet",))
    )
    await pull(a, "stored")
    await a.ready("first"), await a.ready("second")
    alice = key(models=(allowed,))
    for name in (None, "second", "Pet"):
        await ask(a, alice, question(1, model=name), events := [])
        assert events[0] == Started("second", len(PROMPT))
    for name in ("first", "FIRST", "stored", "unknown"):
        for request in (question(model=name), Tokenize(model=name, prompt="a")):
            refused = await ask(a, alice, request)
            assert (refused.status, refused.code) == (403, "model_not_allowed")
    assert loaded(a) == ["first", "second"]


async def test_only_the_operators_keep_alive_is_heeded(cluster):
    a = await cluster.add("a", keep_alive=100)
    await pull(a, "guest")
    for seconds in (math.inf, 0):
        await ask(a, key(), question(1, model="guest", keep_alive=seconds))
        await anyio.sleep(5)
        assert a.model("guest").expires_in == pytest.approx(95, abs=2)
    await ask(a, None, question(1, model="guest", keep_alive=0))
    await anyio.sleep(5)
    assert loaded(a) == []


async def test_a_key_holds_at_every_owner_until_it_is_revoked_or_its_maker_removed(cluster):
    cluster.backend = SLOW
    a = await appliances(cluster, "abc", served=model(drafts=False))
    b, c = (member for member in cluster.members.values() if member is not a)
    others = [await cluster.invite(role, a.name, role=role) for role in (Role.WORKER, Role.CLIENT)]
    await anyio.sleep(2)
    alice, bob = [(await b.node.keys.add(name, False, Limits())).encode() for name in "AB"]
    caller = c.node.keys.find(alice)
    assert caller == a.node.keys.find(alice) != c.node.keys.find(bob)
    await ask(c, caller, question(1))
    await anyio.sleep(1)
    for other in others:
        assert (other.state.roster.facts(KEY), used(other)) == ({}, {})
        # Nor does it take a key that it is somehow given.
        fact = Statement(KEY, "1", a.state.roster.facts(KEY)[caller.id].body)
        other.state.roster = other.state.roster.plus(records=[a.state.signed(fact)])
        assert other.state.roster.facts(KEY)
        assert other.node.keys.find(alice) is None

    events, ended = begin(c, caller, question(300))
    await until(lambda: text_of(events))
    await b.kill()
    await a.node.keys.revoke("a")
    await ended.wait()
    assert (events[-1].status, len(text_of(events)) < 50) == (401, True)
    await b.start()
    await until(lambda: not b.node.keys.find(alice), 10)

    assert a.node.keys.find(bob)
    await a.node.registry.remove(b.name)
    assert (c.node.keys.find(bob), [key.void for key in c.node.keys.listed()]) == (None, [True])
    assert a.node.keys.find((await c.node.keys.add("B", False, Limits())).encode())
    assert [key.void for key in a.node.keys.listed()] == [False]


async def test_a_head_holds_a_client_to_its_grant_whatever_it_says(cluster):
    a = await cluster.add("a", model("fake:other"), model())
    await pull(a, "stored")
    await a.ready(), await a.ready("other")
    limits = Limits(parallel=1, tokens_per_day=3 * len(PROMPT) + 50, models=("fake",))
    client = await cluster.invite("laptop", "a", role=Role.CLIENT, limits=limits)
    await anyio.sleep(2)
    mesh, say = client.node.mesh, partial(forward, client, a)

    await ask(a, key(), question(1, model="fake"))
    posing = question(10, model="fake", caller=key().id, caller_name="alice", id="same")
    assert (await say(posing)).timings.cache_n == 0
    assert (await say(question(model="other"))).code == "model_not_allowed"
    with pytest.raises(RequestError, match="may not use 'stored'"):
        await forwarding.demand(mesh, a.state.id, "stored")
    forged = Beginning((1,), SEEDED)
    for step in (Step(tokens=(2**31,)), Step(tokens=()), Step(tokens=(1,), logprobs=[[]])):
        assert (await say(posing, forged, [step])).status == 400
    ends = []

    async def note():
        ends.append(await say(posing, forged))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(note), tasks.start_soon(note)
    assert sorted(getattr(end, "status", 200) for end in ends) == [200, 429]

    assert (loaded(client), client.node.status().stored) == (["fake"], ())
    assert (await ask(client, None, question(None))).reason == "length"
    assert (await ask(client, None, question(model="fake"))).code == "insufficient_quota"
    name = f"laptop/{client.state.id[:8]}"
    assert used(a) == {
        "alice": (1, len(PROMPT), 1),
        name: (3, 3 * len(PROMPT), 20 + len(PROMPT) + 30),
    }
    assert loaded(a) == ["fake", "other"]


async def test_a_client_is_told_of_its_own_models_alone_and_of_no_cause(cluster):
    a = await cluster.add("a", model("fake:other"), model(split=True))
    await cluster.add("b", model(alias=("pet",), split=True), max_memory=1)
    await pull(a, "stored")
    client = await cluster.invite("laptop", "a", role=Role.CLIENT, limits=Limits(models=("pet",)))
    await anyio.sleep(10)
    adverts = [advert for _, advert in client.node.mesh.members().values()]
    assert [(list(each.models), each.holds, each.lent) for each in adverts] == [
        (["fake"], (), {})
    ] * 2
    assert a.model().reason
    assert (client.model().state, client.model().reason) == ("waiting", "")

    a.node.mesh.draining = True
    with capture_logs() as logs:
        refused = await forward(client, a, question(model="fake", id="r1"))
    assert str(refused).endswith("in the log, under request r1.")
    assert [each["reason"] for each in logs if each.get("request") == "r1"] == ["a is stopping."]


async def test_only_an_owner_s_begun_answer_passes_a_full_queue(cluster, monkeypatch):
    monkeypatch.setattr(admission, "MAX_QUEUE", 0)
    cluster.backend = SLOW
    a = await cluster.serve("b", model(drafts=False, parallel=1))
    client = await cluster.invite("laptop", "a", role=Role.CLIENT)
    await anyio.sleep(2)
    reply = client.ask(tokens=30)
    await until(lambda: reply.text)
    begun = question(3, model="fake"), Beginning((104,), SEEDED), [Step(tokens=(105,))]
    assert (await forward(client, a, *begun)).status == 429
    assert isinstance(await forward(cluster["b"], a, *begun), Finished)
    for size in 1, -1:
        crumbs = Tokenize(model="fake", prompt="abc", per_event=size)
        assert (await forward(client, a, crumbs)).status == 400


@pytest.mark.parametrize("fault", ["kill", "unload"])
async def test_a_clients_answer_counts_once_though_its_head_goes(cluster, fault):
    cluster.backend = SLOW
    head = await appliances(cluster, "ab", served=model(drafts=False))
    (other,) = (member for member in cluster.members.values() if member is not head)
    limits = Limits(parallel=1, tokens_per_day=1000)
    client = await cluster.invite("laptop", head.name, role=Role.CLIENT, limits=limits)
    await anyio.sleep(5)
    reply, book = client.ask(tokens=60), head.node.book
    await until(lambda: reply.text[20:])
    await (head.kill() if fault == "kill" else head.node.unload("fake"))
    assert await reply.is_right()
    await anyio.sleep(1)
    assert list(used(other).values()) == [(1, len(PROMPT), 60)]
    assert book.usage(here=True) == []
