"""Any node answers for any model, and nodes that name the same model serve one copy."""

from itertools import permutations

import anyio
import pytest

from core.mesh.cluster import HALF, PROMPT, appliances, model, until
from stagemesh import RequestError, UsageError


def downloads(cluster):
    return sum(member.backend.downloads for member in cluster.members.values())


@pytest.mark.parametrize("gap", [0, 1.1, 20])
@pytest.mark.parametrize("order", list(permutations("abcd"))[::7], ids="".join)
async def test_identical_nodes_download_once_and_serve_one_copy(cluster, order, gap):
    cluster.backend = {"download_seconds": 10}
    await appliances(cluster, order, gap, max_memory=HALF)
    assert sum(member.backend.resolves for member in cluster.members.values()) == 1
    assert all([await member.ask(tokens=10).is_right() for member in cluster.members.values()])
    await anyio.sleep(1)
    assert not cluster.leaks()


async def test_a_new_head_needs_no_source_if_the_survivors_hold_every_blob(cluster):
    head = await appliances(cluster, max_memory=HALF)
    await anyio.sleep(60)
    await head.kill()
    survivor = next(member for member in cluster.members.values() if member.node)
    assert await survivor.ask().is_right()
    assert downloads(cluster) == 1


async def test_a_new_head_goes_to_the_source_for_what_no_survivor_holds(cluster):
    head = await appliances(cluster, max_peer_cache=1000)
    await head.kill()
    survivor = next(member for member in cluster.members.values() if member.node)
    assert await survivor.ask().is_right()
    assert downloads(cluster) == 2


async def test_a_request_that_was_forwarded_to_a_frozen_head_goes_to_the_next(cluster):
    head = await appliances(cluster)
    cluster.network.freeze(head.name)
    survivor = next(member for member in cluster.members.values() if member is not head)
    assert await survivor.ask().is_right()


async def test_two_heads_become_one_when_a_partition_heals(cluster):
    await appliances(cluster, "ab")
    cluster.network.cut("a", "b")
    await until(lambda: all(cluster[name].model().head == name for name in "ab"))
    assert all([await cluster[name].ask().is_right() for name in "ab"])
    cluster.network.heal("a", "b")
    await anyio.sleep(60)
    assert len(cluster["a"].node.status().models) == 1
    assert not cluster.leaks()


async def test_a_draining_head_is_succeeded(cluster):
    head = await appliances(cluster, "ab")
    other = cluster["a" if head.name == "b" else "b"]
    under_way = other.ask()
    await until(lambda: under_way.text)
    cluster.tasks.start_soon(head.node.drain)
    assert await other.ask().is_right()
    assert await under_way.is_right()


async def test_a_client_answers_for_every_model_and_computes_nothing(cluster):
    await cluster.add("a", model("fake:one", split=True))
    await cluster.add("b", model("fake:two"))
    client = await cluster.add("c", computes=False)
    assert (await client.ready("one"), await client.ready("two")) == (["a", "b"], ["b"])
    one, two = client.ask(ref="fake:one"), client.ask(ref="fake:two")
    assert one.right != two.right
    assert await one.is_right()
    assert await two.is_right()
    assert client.backend.computed == 0
    missing = (await client.ask(ref="fake:three").end()).error
    assert (missing.status, "one, two" in str(missing)) == (404, True)
    with pytest.raises(UsageError, match="client"):
        await client.node.load("fake")


async def test_hanging_up_at_a_client_frees_the_slot_at_the_head(cluster):
    head = await cluster.serve("b", model(split=True, drafts=False))
    client = await cluster.add("c", computes=False)
    await client.ready()
    reply = client.ask(tokens=400)
    await until(lambda: reply.text)
    reply.scope.cancel()
    await anyio.sleep(2)
    assert head.model().counters.generated_tokens < 50
    assert not cluster.leaks()


async def replicas(cluster):
    for name in "ab":
        await (await cluster.add(name)).node.load("fake")
    client = await cluster.add("c", computes=False)
    await until(lambda: len(client.node.status().models) == 2)
    return client


async def test_a_burst_is_spread_over_the_replicas(cluster):
    client = await replicas(cluster)
    replies = [client.ask(f"{n} {PROMPT}") for n in range(6)]
    assert all([await reply.is_right() for reply in replies])
    assert [cluster[name].model().counters.requests for name in "ab"] == [3, 3]


async def test_a_conversation_returns_to_the_replica_that_has_its_prefix(cluster):
    client = await replicas(cluster)
    prompts = [f"{n} {PROMPT * 3}" for n in range(2)]
    for reply in [client.ask(prompt, tokens=10) for prompt in prompts]:
        await reply.end()
    for prompt in reversed(prompts):
        reply = await client.ask(prompt + "and then", tokens=10).end()
        assert reply.timings.cache_n >= len(prompt)


async def test_unloading_ends_its_answers_and_frees_every_stage(cluster):
    head = await cluster.serve("b")
    reply = head.ask()
    await until(lambda: reply.text)
    await head.node.unload("fake")
    assert (await reply.end()).error.status == 503
    await anyio.sleep(1)
    assert (head.lent, cluster["b"].lent, cluster["b"].node.status().models) == (0, 0, ())


async def test_a_client_waits_for_a_head_that_is_restarting(cluster):
    head = await cluster.serve("", model())
    client = await cluster.add("c", computes=False)
    await client.ready()
    await head.kill()
    await anyio.sleep(5)
    reply = client.ask()
    await anyio.sleep(20)
    await head.start()
    assert await reply.is_right()
    await head.kill()
    await anyio.sleep(1)
    assert (await client.ask().end()).error.status == 503
    assert "its head, a, is down" in str((await client.ask().end()).error)
    assert client.node.status().lost == {"fake": "a"}
    await head.start()
    await client.ready()
    assert client.node.status().lost == {}


async def test_a_worker_knows_how_fast_each_answer_comes(cluster):
    cluster.backend = {"token_seconds": 0.02, "mean_length": 10**9}
    head = await cluster.serve("b", model(split=True, parallel=2, ctx_size=2048))
    worker = cluster["b"]
    first, second = worker.ask("one", 200), worker.ask(tokens=400)
    await until(lambda: len(worker.model().speeds) == 2)
    for reply in (first, second):
        await reply.end()
    await anyio.sleep(2)
    assert worker.model().latest_speed == pytest.approx(second.timings.predicted_per_second)
    assert worker.model().speeds == ()
    assert worker.model().head_id == head.node.status().node.id


async def test_unloading_at_another_node_names_the_head(cluster):
    await cluster.serve("b")
    await cluster["b"].ready()
    with pytest.raises(RequestError, match="Unload it on a"):
        await cluster["b"].node.unload("fake")


async def test_loading_a_model_that_cannot_run_returns_with_the_reason(cluster):
    member = await cluster.add("a", backend={"broken": True})
    with anyio.fail_after(60):
        assert "crashed" in (await member.node.load("fake")).reason


async def test_two_models_with_one_id_do_not_share_weights(cluster):
    await cluster.serve("b")
    cluster["b"].backend.layer_bytes = 512
    await cluster["b"].node.load("fake")
    assert len({status.manifest_sha256 for status in cluster["b"].node.status().models}) == 2
    assert await cluster["b"].ask().is_right()
