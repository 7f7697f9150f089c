"""The operator's commands, at any member and within its role."""

from contextlib import aclosing

import anyio
import msgspec
import pytest

from core.mesh.cluster import model, shared, until
from stagemesh import Adapter, Found, LinkError, MeshError, Preset, RequestError, Role, UsageError
from stagemesh.config.settings import Strategy
from stagemesh.runtime.managing.adding import Import, Pull
from stagemesh.runtime.managing.listing import List, Show, Verify
from stagemesh.runtime.managing.removing import Prune, Remove, Unload
from stagemesh.runtime.managing.site import Site
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.weights import resolving
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.testing.network import Network


def quiet(*_):
    pass


async def do(member, command, node=None):
    return msgspec.to_builtins(await member.node.manage(command, quiet, node))


def beside(member):
    """As a command that is given the node's --cache-dir."""
    settings = member.settings
    return Site(settings, Plugins(backends=[member.backend]), ModelStore(settings.cache_dir))


async def test_an_owner_pulls_lists_unloads_and_removes_at_another(cluster):
    a, b = await cluster.add("a"), await cluster.add("b")
    await anyio.sleep(2)
    assert (await do(a, Pull("fake:kept", "other"), "b"))["id"] == "other"
    listed = [(await do(a, List(), node))["models"] for node in (None, "a", b.state.id[:8])]
    assert [[each["id"] for each in models] for models in listed] == [[], [], ["other"]]
    await b.node.load("other")
    with pytest.raises(UsageError, match=r"b serves other\. Unload it first"):
        await do(a, Remove("OTHER:latest"), "b")
    await do(a, Unload("other"), "b")
    await b.node.load("other", keep=False)
    await do(a, Remove("other"), "b")
    assert (b.node.status().models, b.node.status().stored) == ((), ())
    with pytest.raises(RequestError, match="No member has the name"):
        await do(a, List(), "z")
    await b.kill()
    with pytest.raises(MeshError, match=r"b is away|b did not finish"):
        await do(a, List(), "b")


async def test_a_workers_own_models_are_not_an_owners_and_only_owners_manage(cluster):
    a = await cluster.add("a", model(split=True))
    w = await cluster.invite("w", "a", role=Role.WORKER)
    c = await cluster.invite("c", "a", role=Role.CLIENT)
    await a.ready()
    await do(w, Pull("fake:private"))
    held = await do(a, List(), "w")
    assert (held["folder"], held["models"]) == ("", [])
    assert [(each["id"], each["peer_bytes"]) for each in held["from_peers"]] == [
        ("fake", beside(w).store.peer_bytes())
    ]
    for command in (Pull("fake:x"), Import("/"), Show("fake:x"), Verify(), Unload("fake")):
        with pytest.raises(UsageError, match="is a worker"):
            await do(a, command, "w")
    with pytest.raises(UsageError, match=r"has no model private\. Choose from: fake\.$"):
        await do(a, Remove("private"), "w")
    with pytest.raises(UsageError, match="c is a client"):
        await do(a, List(), "c")
    for other in (w, c):
        with pytest.raises(UsageError, match="cannot manage a"):
            await do(other, Remove("fake"), "a")
        with pytest.raises(LinkError):
            async with aclosing(await other.node.mesh.connect(a.state.id, "manage")):
                pass
    assert [record.id for record in beside(w).store.records] == ["private"]


@pytest.mark.parametrize("command", [Prune(), Remove("fake")], ids=["prune", "remove"])
async def test_peers_weights_go_only_once_nothing_computes_with_them(cluster, command):
    a = await cluster.add("a", model(split=True))
    w = await cluster.invite("w", "a", role=Role.WORKER)
    await a.ready()
    site = beside(w)
    size = site.store.peer_bytes()
    for run in (lambda: do(a, command, "w"), lambda: command.run(site, quiet)):
        try:
            told = str(await run())
        except UsageError as error:
            told = str(error)
        assert "is serving" in told or "is computing" in told
    assert site.store.peer_bytes() == size > 0
    await a.node.unload("fake")
    await until(lambda: not w.lent and not w.node.status().models)
    assert (await do(a, command, "w"))["freed_bytes"] == size
    assert (await do(a, List(), "w"))["from_peers"] == []
    await a.node.load("fake", {"split": True})
    assert await a.ready() == ["a", "w"]


async def test_pruning_keeps_what_a_model_a_preset_or_a_running_fetch_needs(cluster):
    a = await cluster.add("a")
    await do(a, Pull("fake:kept"))
    store, paths = (site := beside(a)).store, {}
    for key in ("unused", "adapter", "note"):
        with store.make(key) as path:
            path.write_bytes(bytes(100 if key == "note" else 100_000))
        paths[key] = store.find(key)
    with pytest.raises(KeyError), store.make("cut off", resume=True) as path:  # noqa: PT012
        path.write_bytes(bytes(500))
        raise KeyError
    store.presets.put(Preset(name="p", model="kept", adapters=(Adapter(str(paths["adapter"])),)))
    with store.adding():
        assert (await Prune().run(site, quiet)).freed_bytes == 500
    assert (await Prune().run(site, quiet)).freed_bytes == 100_000
    assert [key for key, path in paths.items() if path.exists()] == ["adapter", "note"]
    assert store.records.get("kept").present


async def test_a_models_presets_stay_for_as_long_as_an_owner_has_it(cluster):
    a, b = await cluster.add("a"), await cluster.add("b")
    await anyio.sleep(2)
    for node in "ab":
        await do(a, Pull("fake:m"), node)
    presets = beside(a).store.presets
    for name in ("m", "other"):
        presets.put(Preset(name=name, model="m", system=f"Be {name}."))
    await anyio.sleep(5)
    assert "Its presets stay" in (await do(a, Remove("m")))["notes"][0]
    await anyio.sleep(2)
    with pytest.raises(UsageError, match="These presets need m: other"):
        await do(b, Remove("m"))
    for name in ("other", "m"):
        await do(b, Remove(name))
    await anyio.sleep(5)
    assert [*presets] == []


async def test_they_stay_too_for_an_owner_that_is_away(cluster):
    a, b = await cluster.add("a"), await cluster.add("b")
    await anyio.sleep(2)
    await do(a, Pull("fake:m"))
    beside(a).store.presets.put(Preset(name="m", model="m", system="Be brief."))
    await b.kill()
    await anyio.sleep(30)
    assert "Its presets stay" in (await do(a, Remove("m")))["notes"][0]


async def test_pruning_keeps_an_adapter_that_the_settings_name(cluster):
    site = beside(await cluster.add("a"))
    with site.store.make("adapter") as path:
        path.write_bytes(bytes(100_000))
    served = model(lora=(Adapter(str(site.store.find("adapter"))),))
    settings = msgspec.structs.replace(site.settings, models=(served,))
    assert not (await Prune().run(Site(settings, site.plugins, site.store), quiet)).freed_bytes
    assert (await Prune().run(site, quiet)).freed_bytes == 100_000


async def test_a_model_that_is_served_without_a_pull_gets_its_published_defaults(cluster):
    a = await cluster.add("a")
    preset = Preset(name="", model="", system="Be brief.")
    a.backend.published = lambda ref, _: Found(ref=ref, preset=preset, source="there")
    await a.node.load("fake:m")
    await a.node.refresh()
    assert a.node.status().find("m").system == "Be brief."


async def test_a_stored_draft_model_whose_name_is_a_ref_is_not_fetched(cluster):
    a = await cluster.add("a")
    await do(a, Pull("fake:small", "fake:imported"))
    a.backend.attach = lambda *_, **__: pytest.fail("it was taken for a REF")
    named, strategy = (
        Named("m", "fake:m", a.backend),
        Strategy(sources=(), draft_model="fake:imported"),
    )
    record = await resolving.resolve(named, beside(a).store, quiet, strategy)
    assert not record.model.manifest.has_side_file


@pytest.mark.parametrize(
    ("delay", "slow", "bound"),
    [
        (0.04, 0.001, "the links between its stages"),
        (0.0002, 0.05, "the CPU and memory of b"),
    ],
)
async def test_the_status_says_what_bounds_a_model(cluster, delay, slow, bound):
    cluster.network = Network(delay=delay)
    await cluster.add("b", backend={"frame_seconds": slow})
    a = await cluster.add("a", model(drafts=False), **shared(cluster.folder, {"a": 1}, {"b": 1}))
    await a.ready()
    await a.ask(tokens=40).end()
    assert a.model().bound.startswith(bound)
    assert a.model().plain_speed == pytest.approx(a.model().latest_speed, rel=0.1)
