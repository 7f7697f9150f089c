"""Adapters of a model and of its presets, in a mesh."""

import anyio
import pytest

from core.mesh.cluster import HALF, PROMPT, SEEDED, appliances, model, shared, until
from stagemesh import Adapter, Embed, Preset, UsageError


@pytest.fixture
def adapter(tmp_path):
    def write(name, scale=1.0, text=None, size=8):
        (tmp_path / "new").write_bytes((text or name).encode().ljust(size, b"."))
        return Adapter(str((tmp_path / "new").replace(tmp_path / name)), scale)

    return write


def ask(member, *right, name="fake", **more):
    """`right` are the adapters that its answer should have."""
    reply = member.ask(ref=f"fake:{name}", tokens=60, **more)
    reply.right = member.backend.plain_text(PROMPT, SEEDED, 60, adapters=right)
    return reply


async def create(member, name, *adapters):
    member.node.transfers.library.store.presets.put(
        Preset(name=name, model="fake", adapters=adapters, modified=anyio.current_time() + 1)
    )
    await member.node.refresh()


@pytest.mark.parametrize("mode", ["layer", "tensor"])
async def test_requests_with_other_adapters_at_once_each_get_their_own(cluster, adapter, mode):
    cluster.backend = {"divides": True}
    one, two = adapter("one"), adapter("two", 0)
    lock = shared(cluster.folder, {"a": 1, "b": 1}) if mode == "tensor" else {}
    head = await cluster.serve("b", model(split=True, lora=(one, two), parallel=4), **lock)
    replies = [
        ask(head, one),
        ask(head, Adapter(two.ref, 0.5), lora=((1, 0.5),)),
        ask(cluster["b"], one, Adapter(two.ref, -1), lora=((1, -1), (0, 1))),
        ask(head, lora=((0, 0),)),
    ]
    assert [await reply.is_right() for reply in replies] == [True] * 4
    assert len({reply.text for reply in replies}) == 4
    assert all(reply.timings.draft_n_accepted for reply in replies)
    await anyio.sleep(5)
    assert not cluster.leaks()


async def test_a_prefix_is_reused_only_with_the_same_adapters(cluster, adapter):
    one = adapter("one")
    head = await cluster.serve("", model(lora=(one,), parallel=1), max_memory=10**6)
    cached = []
    for scale in (1, 0, 0.5, 2, 3, 1, 0):  # more than it has slots, so some are saved
        reply = ask(head, Adapter(one.ref, scale), lora=((0, scale),))
        assert await reply.is_right()
        cached.append(reply.timings.cache_n)
    assert cached == [0] * 5 + [len(PROMPT) - 1] * 2


async def test_vectors_take_the_adapter(cluster, adapter):
    head = await cluster.serve("", model(lora=(adapter("one"),)))
    vectors = []
    for lora in None, ((0, 1),), ((0, 0),):
        async with head.node.call(Embed(model="fake", inputs=("text",), lora=lora)) as events:
            vectors += [event.vector async for event in events]
    assert vectors[0] == vectors[1] != vectors[2]


async def test_an_answer_keeps_its_adapter_when_a_worker_is_lost(cluster, adapter):
    one = adapter("one")
    head = await cluster.serve("bc", model(split=True, lora=(one,)))
    reply = ask(head, one)
    await until(lambda: reply.text, every=0.01)
    await cluster[head.layout()[1]].kill()
    assert await reply.is_right()
    assert head.model().counters.failovers == 1


@pytest.mark.parametrize("replaced", [False, True])
async def test_the_next_head_goes_on_only_with_the_same_adapter(cluster, adapter, replaced):
    cluster.backend = {"frame_seconds": 0.05}
    one = adapter("one")
    head = await appliances(cluster, "ab", served=model(lora=(one,), drafts=False))
    reply = ask(next(m for m in cluster.members.values() if m is not head), one)
    await until(lambda: reply.text)
    if replaced:
        adapter("one", text="another")
    await head.kill()
    await reply.end()
    assert "other adapters" in str(reply.error) if replaced else await reply.is_right()


async def test_presets_made_while_it_is_loaded_share_the_model(cluster, adapter):
    cluster.backend = {"frame_seconds": 0.05}
    head = await cluster.serve("b")
    running, one, two = ask(head), adapter("one"), adapter("two", 0.5)
    await until(lambda: running.text)
    await create(head, "first", one)
    await create(cluster["b"], "second", one, two)
    replies = [running, ask(head, one, name="first"), ask(cluster["b"], one, two, name="second")]
    assert [await reply.is_right() for reply in replies] == [True] * 3
    assert (head.backend.resolves, head.model().counters.failovers) == (1, 0)

    generation = head.model().generation
    await create(head, "third", Adapter(two.ref, 3))
    assert await ask(head, Adapter(two.ref, 3), name="third").is_right()
    assert await ask(head, two, name="second", lora=((1, 0.5),)).is_right()
    assert head.model().generation == generation
    await anyio.sleep(5)
    assert not cluster.leaks()


async def test_a_file_that_is_replaced_is_the_new_adapter_at_once(cluster, adapter):
    head = await cluster.serve("b", model(split=True, lora=(adapter("one"),)))
    texts = set()
    for text in ("one", "again"):
        reply = ask(head, adapter("one", text=text))
        assert await reply.is_right()
        texts.add(reply.text)
    assert len(texts) == 2


@pytest.mark.parametrize(("size", "words"), [(9, "is no adapter"), (8 * HALF, "does not fit")])
async def test_a_presets_adapter_that_will_not_do_costs_only_that_preset(
    cluster, adapter, size, words
):
    head = await cluster.serve("b", max_memory=2 * HALF)
    generation = head.model().generation
    await create(head, "tuned", adapter("one", size=size))
    assert words in str((await ask(head, name="tuned").end()).error)
    assert await ask(head).is_right()
    assert head.model().generation == generation
    await anyio.sleep(6)
    assert await ask(head, adapter("one"), name="tuned").is_right()


async def test_one_that_no_preset_has_now_leaves_its_memory_to_the_next(cluster, adapter):
    head = await cluster.serve("b", max_memory=4 * HALF)
    one, two = adapter("one", size=4 * HALF), adapter("two", size=4 * HALF)
    for each in (one, two):
        await create(head, "tuned", each)
        assert await ask(head, each, name="tuned").is_right()
    await create(head, "other", one)
    assert "does not fit" in str((await ask(head, name="other").end()).error)


async def test_a_models_own_adapter_must_do(cluster, adapter):
    head = await cluster.add("a")
    with pytest.raises(UsageError, match="is no adapter"):
        await head.node.load("fake", {"lora": adapter("one", size=9).ref})
    with pytest.raises(UsageError, match="limit is 8"):
        await head.node.load("fake", {"lora": [adapter(str(n)).ref for n in range(9)]})


async def test_a_caller_chooses_only_among_those_of_the_name_that_it_calls(cluster, adapter):
    head = await cluster.serve("", model(lora=(adapter("one"),)))
    await create(head, "tuned", adapter("two"))
    for lora, words in (((1, 1),), "no adapter 1"), (((0, float("nan")),), "must be within"):
        error = (await ask(head, lora=lora).end()).error
        assert (error.status, error.param) == (400, "lora")
        assert words in str(error)
    reply = await ask(head, adapters=(adapter("three"),)).end()  # which no preset has
    assert "has not loaded" in str(reply.error)
