"""Nothing that a client, a disk or a departed peer does holds up the mesh for good."""

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import HALF, PROMPT, appliances, model, until
from core.mesh.guests import WHOLE, loaded, pull
from core.mesh.test_guests import answers, meant
from stagemesh import Embed, RequestError, UsageError
from stagemesh.runtime import disk
from stagemesh.runtime.models.preview import Question
from stagemesh.runtime.peers import channel
from stagemesh.runtime.peers.view import REMEMBERED_SECONDS
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.testing import FakeBackend


async def test_a_plan_of_a_copy_does_not_keep_the_original_from_splitting(cluster, monkeypatch):
    contents = FakeBackend._contents
    monkeypatch.setattr(FakeBackend, "_contents", lambda self, ref: contents(self, "fake"))
    head = await cluster.serve("b", model())
    for ref in ("fake:copy", "fake"):
        await head.node.plan(Question(ref, split=True))
    await head.node.unload("fake")
    for ref in ("fake:copy", "fake"):
        status = await head.node.load(ref, {"split": True})
        assert (status.state, len(status.stages)) == ("ready", 2)


async def test_a_load_that_cannot_go_on_ends_with_its_cause(cluster):
    await cluster.add("b", max_peer_cache=100)
    head = await cluster.add("a")
    await anyio.sleep(2)
    assert "--max-peer-cache" in (await head.node.load("fake", {"split": True})).reason
    await until(lambda: not loaded(head), seconds=30)
    assert head.state.orders == ()


async def test_a_configured_model_that_cannot_load_says_so_and_tries_again(cluster):
    head = await cluster.add("a", model(), backend={"broken": True})
    await until(lambda: head.model().state == "failed", seconds=30)
    assert "crashed" in head.model().reason
    head.backend.broken = False
    await head.ready()


async def test_a_load_whose_new_settings_fail_leaves_the_model_as_it_was(cluster):
    a = await cluster.add("a")
    await a.node.load("fake", {"ctx_size": 256})
    with pytest.raises(UsageError, match="chat template"):
        await a.node.load("fake", {"chat_template_file": "/absent"})
    await a.ready()
    assert (a.model().ctx_size, a.state.orders[0].settings) == (256, {"ctx_size": 256})


@pytest.mark.parametrize("through", "ab")
async def test_a_client_that_stops_reading_holds_no_model(cluster, through):
    a, _ = await cluster.add("a", max_memory=WHOLE), await cluster.add("b", computes=False)
    await pull(a, "one", "two")
    await anyio.sleep(3)
    stuck = cluster[through].ask(tokens=40, ref="fake:one", read_seconds=1000)
    await until(lambda: stuck.text)
    with anyio.fail_after(30):
        assert await answers(a, "two")


async def test_a_stalled_disk_stops_no_answer_and_no_heartbeat(cluster, monkeypatch):
    head = await cluster.serve("b", max_memory=HALF, prefix_cache_ram=0)

    async def stalled(work, *arguments, abandon=False):
        with anyio.CancelScope(shield=not abandon):
            await anyio.sleep(200)
        return work(*arguments)

    def on_the_loop(*_, **__):
        raise AssertionError("a disk was asked on the event loop")

    with monkeypatch.context() as patch:
        patch.setattr(disk, "run", stalled)
        for name in ("pathlib.Path.stat", "pathlib.Path.open", "os.stat", "os.scandir"):
            patch.setattr(name, on_the_loop)
        for member in (head, cluster["b"]) * 3:
            await anyio.sleep(10)
            reply = await member.ask(tokens=10).end()
            assert (reply.text, reply.pause < 2) == (reply.right, True)
        assert head.model().counters.failovers == 0


async def test_a_departed_peers_names_yield_to_what_is_present_and_are_forgotten(cluster):
    a = await cluster.add("a", model("fake:big", alias=("kept", "*")))
    b = await cluster.add("b")
    await pull(b, "kept")
    await b.ready("big")
    assert await meant(b, "kept") == "big"
    await a.kill()
    await anyio.sleep(1)
    assert await meant(b, "kept") == "kept"
    for seconds, name, status in (
        (61, "other", 404),
        (0, "big", 503),
        (REMEMBERED_SECONDS, "big", 404),
    ):
        await anyio.sleep(seconds)
        with pytest.raises(RequestError) as refused:
            await meant(b, name)
        assert refused.value.status == status


@pytest.mark.parametrize("name", [None, "text-embedding-3-small"])
@pytest.mark.parametrize("ready", [False, True])
async def test_a_chat_model_embeds_only_if_it_is_named(cluster, name, ready):
    a = await cluster.add("a", model(alias=("*",)), backend={"download_seconds": 5})
    if ready:
        await a.ready()
    with pytest.raises(RequestError, match="made to embed"):
        async with a.node.call(Embed(model=name, inputs=("a",))):
            pass
    async with a.node.call(Embed(model="fake", inputs=("a",))) as events:
        assert (await anext(events)).vector


async def test_a_name_that_two_stores_mean_differently_is_refused(cluster):
    a, b = await cluster.add("a"), await cluster.add("b", backend={"layer_bytes": 512})
    for member in (a, b):
        await pull(member, "one")
    await anyio.sleep(3)
    assert "store different weights" in str((await a.ask(ref="fake:one").end()).error)
    store = ModelStore(b.settings.cache_dir)
    store.forget(store.records.get("one"))
    await anyio.sleep(3)
    assert await answers(b.cluster["a"], "one")


async def test_a_frame_that_is_wide_or_longer_than_a_message_crosses(cluster, monkeypatch):
    monkeypatch.setattr("stagemesh.runtime.models.assessing.CPU_WIDTH", 8192)
    monkeypatch.setattr(channel, "MAX_MESSAGE", 200)
    cluster.backend = {"context": 8192}
    head = await cluster.serve("b", model(split=True, ctx_size=8192))
    assert await head.ask(PROMPT * 3).is_right()


@pytest.mark.parametrize(("speed", "kept"), [(1.7e6, True), (1e7, False)])
async def test_a_restart_keeps_its_cuts_unless_they_are_clearly_worse(cluster, speed, kept):
    head = await cluster.serve("b")
    before = head.model().stages[1].layer_start
    for member in cluster.members.values():
        await member.kill()
    head.backend.speed = speed
    for member in cluster.members.values():
        await member.start()
    await head.ready()
    assert (head.model().stages[1].layer_start == before) == kept


async def test_a_prefix_in_ram_needs_linux(cluster, monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("tempfile.mkstemp", None)
    head = await cluster.serve("", model(parallel=1), max_memory=1 << 20)
    for number in range(4):
        assert await head.ask(f"{number} {PROMPT * 3}", 5).is_right()
    with pytest.raises(UsageError, match="needs Linux"):
        PrefixStore.of(replace(head.settings, prefix_cache_ram=1), None)


async def test_a_load_comes_back_with_its_own_weights_and_not_the_stores(cluster, monkeypatch):
    a = await cluster.add("a")
    await pull(a, "one")
    monkeypatch.setattr(FakeBackend, "identify", lambda _, ref: ref[5:].partition("@")[0])
    await a.node.load("fake:one@other")
    await a.kill()
    await a.start()
    assert [order.model for order in a.state.orders] == ["fake:one@other"]


async def test_a_standby_does_not_let_a_wildcard_reach_a_chat_model(cluster):
    head = await appliances(cluster, "ab", served=model(alias=("*",)))
    with pytest.raises(RequestError, match="made to embed"):
        async with head.node.call(Embed(model="text-embedding-3-small", inputs=("a",))):
            pass


async def test_a_load_that_cannot_be_restored_says_why_and_spoils_nothing(cluster, tmp_path):
    a = await cluster.add("a")
    (template := tmp_path / "template").write_text("{{ messages }}")
    await a.node.load("fake:one", {"chat_template_file": str(template)})
    await a.node.load("fake:two")
    await a.kill()
    template.rename(tmp_path / "unplugged")
    await a.start()
    with anyio.fail_after(5):
        await until(lambda: a.node.status().ready)
        assert await meant(a, None) == "two"
        assert "chat template" in str((await a.ask(ref="fake:one").end()).error)
    (tmp_path / "unplugged").rename(template)
    await a.ready("one")


async def test_a_reload_whose_client_hangs_up_goes_on(cluster):
    a = await cluster.add("a")
    await a.node.load("fake")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(a.node.load, "fake", {"parallel": 3})
        while a.model() and not a.node.advert().models["fake"].leaving:
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    await a.ready()
    assert a.model().parallel == 3


async def test_a_worker_that_restarts_alone_gets_its_cut_again(cluster):
    head, worker = await cluster.serve("b"), cluster["b"]
    before = head.model().stages[1].layer_start
    await worker.kill()
    await until(lambda: head.layout() == ["a"])
    worker.backend.speed /= 1.7
    await worker.start()
    await until(lambda: head.layout() == ["a", "b"])
    assert head.model().stages[1].layer_start == before
