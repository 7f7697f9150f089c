"""An answer outlives its head, for a client of any other node."""

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import PROMPT, SEEDED, appliances, model, until
from core.mesh.guests import pull
from stagemesh import Embed, Embedding, Generate, Sampling, Started
from stagemesh.runtime.node import DRAIN_SECONDS

SLOW = {"frame_seconds": 0.05}


async def client_of(cluster):
    client = await cluster.add("z", computes=False, peer=("a:1", "b:1", "c:1"))
    await client.ready()
    await anyio.sleep(2)
    return client


def head_of(client):
    (status,) = [s for s in client.node.status().models if s.active_requests] or [client.model()]
    return client.cluster[status.head]


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(("fault", "limit"), [("kill", 2), ("freeze", 9)])
async def test_the_next_head_goes_on_with_the_answer(cluster, fault, limit, phase):
    head = await appliances(cluster, "abc", served=model(split=True))
    client = await client_of(cluster)
    before = head.backend.computed
    reply = client.ask(PROMPT * 3, sampling=replace(SEEDED, logprobs=2))
    await until(lambda: head.backend.computed > before if phase == "prefill" else reply.text[20:])
    assert bool(reply.text) == (phase == "decode")
    await head.kill() if fault == "kill" else cluster.network.freeze(head.name)
    assert await reply.is_right()
    assert reply.pause < limit
    assert (reply.starts, reply.prompt_tokens, reply.timings.predicted_n) == (1, *reply.usage)
    assert bytes(reply.logprobs).decode() == reply.text
    if phase == "decode":
        assert reply.timings.predicted_ms > 1000 * reply.pause
    await anyio.sleep(15)
    assert fault == "freeze" or not cluster.leaks()


async def test_an_answer_with_no_seed_keeps_the_one_that_it_was_given(cluster, monkeypatch):
    seeds = iter(range(7, 99))
    monkeypatch.setattr("secrets.randbelow", lambda _: next(seeds))
    head = await appliances(cluster, "abc")
    reply = (await client_of(cluster)).ask(sampling=replace(SEEDED, seed=None))
    reply.right = head.backend.plain_text(PROMPT, replace(SEEDED, seed=7), 150)
    await until(lambda: reply.text)
    await head.kill()
    assert await reply.is_right()


async def test_it_outlives_one_head_after_another(cluster):
    cluster.backend = SLOW
    await appliances(cluster, "abc", served=model(drafts=False))
    client = await client_of(cluster)
    reply = client.ask(tokens=300)
    for length in range(30, 180, 30):
        await until(lambda: reply.text[length:])  # noqa: B023
        head = head_of(client)
        await head.kill()
        await head.start()
    assert await reply.is_right()


async def test_it_waits_for_the_only_head_to_start_again(cluster):
    head = await cluster.serve("", model())
    reply = (await client_of(cluster)).ask()
    await until(lambda: reply.text)
    await head.kill()
    await anyio.sleep(30)
    await head.start()
    assert await reply.is_right()


async def test_it_ends_clearly_if_no_head_comes(cluster):
    head = await cluster.serve("", model())
    reply = (await client_of(cluster)).ask()
    await until(lambda: reply.text)
    await head.kill()
    lost = anyio.current_time()
    await reply.end()
    assert (reply.error.status, "head" in str(reply.error)) == (503, True)
    assert anyio.current_time() - lost == pytest.approx(60, abs=2)


@pytest.mark.parametrize("same", [True, False])
async def test_a_replica_takes_it_only_if_it_has_the_same_weights(cluster, same, stand_ins):
    """The first head hashes its weights only once the answer has begun."""
    cluster.backend = SLOW
    head = await cluster.serve("", model(drafts=False))
    client = await client_of(cluster)
    other = await cluster.add("b", backend={} if same else {"layer_bytes": 512})
    reply = client.ask(tokens=400)
    await until(lambda: reply.text)
    assert not head.model().manifest_sha256
    await other.node.load("fake")
    await anyio.sleep(2)
    await head.kill()
    await reply.end()
    assert reply.text == reply.right if same else "other weights" in str(reply.error)


@pytest.mark.parametrize("same", [True, False])
async def test_a_head_that_never_hashed_goes_on_only_with_the_same_file(cluster, same, stand_ins):
    head = await cluster.serve("", model())
    reply = (await client_of(cluster)).ask()
    await until(lambda: reply.text)
    await head.kill()
    head.backend.layer_bytes //= 1 if same else 2
    await head.start()
    await reply.end()
    assert reply.text == reply.right if same else "other weights" in str(reply.error)


async def test_a_stored_copy_is_hashed_to_tell_whether_it_may_go_on(cluster, stand_ins):
    cluster.backend = SLOW
    nodes = [await cluster.add(name, defaults=model("", drafts=False)) for name in "ab"]
    for node in nodes:
        await pull(node, "fake")
    await anyio.sleep(3)
    client = await cluster.add("z", computes=False)
    reply = client.ask(tokens=400)
    await until(lambda: reply.text[100:])
    await head_of(client).kill()
    assert await reply.is_right()


async def test_replicas_with_other_weights_do_not_take_turns(cluster):
    head = await cluster.serve("", model())
    other = await cluster.add("b", backend={"layer_bytes": 512})
    await other.node.load("fake")
    await anyio.sleep(2)
    replies = [member.ask(f"{n}", 20) for member in (head, other) for n in range(4)]
    for reply in replies:
        await reply.ended.wait()
    assert [reply.text for reply in replies[:4]] == [reply.text for reply in replies[4:]]
    reasons = [status.reason for status in head.node.status().models]
    assert sum("serves other weights" in reason for reason in reasons) == 1


async def test_a_node_that_stops_finishes_its_own_clients_long_answers(cluster):
    cluster.backend = {"frame_seconds": DRAIN_SECONDS / 50}
    head = await cluster.serve("", model(drafts=False))
    reply = head.ask()
    await until(lambda: reply.text)
    await head.node.drain()
    assert reply.text == reply.right


async def test_a_head_that_must_stop_hands_its_long_answers_on(cluster):
    cluster.backend = {"frame_seconds": DRAIN_SECONDS / 100}
    head = await appliances(cluster, "ab", served=model(drafts=False))
    reply = cluster["a" if head.name == "b" else "b"].ask()
    await until(lambda: reply.text)
    await head.node.drain()
    assert len(reply.text) < len(reply.right)
    assert await reply.is_right()


async def test_a_request_that_ends_every_head_is_given_up(cluster):
    cluster.backend = {"token_seconds": 0.01}
    await appliances(cluster, "abcd")
    reply = (await client_of(cluster)).ask(PROMPT * 4)
    for _ in range(3):
        busy = await until(
            lambda: [m for m in cluster.members.values() if m.node and m.busy()], every=0.01
        )
        await busy[0].kill()
    assert "lost 3 heads in a row" in str((await reply.end()).error)


async def events_of(client, request, strike_after=None):
    events = []
    async with client.node.call(request) as answer:
        async for event in answer:
            events.append(event)
            if len(events) == strike_after:
                await head_of(client).kill()
    return [event for event in events if not isinstance(event, Started)]


async def test_a_stop_string_that_spans_two_heads_is_found_and_not_shown(cluster):
    cluster.backend = SLOW
    head = await appliances(cluster, "abc", served=model(drafts=False))
    client = await client_of(cluster)
    sampling = Sampling(seed=3, ignore_eos=True)
    text = head.backend.plain_text("x", sampling, 60)
    request = Generate(prompt="x", sampling=sampling, max_tokens=60, stop=(text[5:40],))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kill_at, head, 20)
        *deltas, finished = await events_of(client, request)
    assert "".join(delta.text for delta in deltas) == text[:5]
    assert (finished.stop, finished.timings.predicted_n, head.node) == (text[5:40], 40, None)


async def kill_at(head, tokens):
    await until(lambda: head.model().counters.generated_tokens >= tokens, every=0.01)
    await head.kill()


async def test_embeddings_go_on_from_the_next_input(cluster):
    await appliances(cluster, "abc")
    client = await client_of(cluster)
    request = Embed(model="fake", inputs=tuple(f"{n} {PROMPT}" for n in range(5)))
    right = await events_of(client, request)
    assert [type(event) for event in right] == [Embedding] * 5
    assert await events_of(client, request, strike_after=2) == right


async def test_an_answer_that_is_handed_on_does_not_queue_again(cluster):
    cluster.backend = SLOW
    served = model(drafts=False, parallel=1)
    head = await cluster.serve("", served)
    reply = (await client_of(cluster)).ask(tokens=400)
    await until(lambda: reply.text)
    replica = await cluster.add("b", defaults=served)
    await replica.node.load("fake")
    await anyio.sleep(2)
    cluster.network.cut("a", "b")
    await anyio.sleep(8)
    waiting = [replica.ask(f"{n}", tokens=20) for n in range(6)]
    await head.kill()
    length = len(reply.text) + 10
    await until(lambda: reply.text[length:])
    assert sum(each.ended.is_set() for each in waiting) == 1
    assert await reply.is_right()
