"""A preset means the same at every node, for those who may use it, whichever node is lost."""

import anyio
import pytest

from core.mesh.cluster import appliances, model, until
from core.mesh.guests import loaded, pull
from core.mesh.test_usage import SLOW, ask, begin, forward, key, text_of
from stagemesh import Adapter, Chat, Generate, Limits, Message, Preset, Role, Sampling, UsageError
from stagemesh.runtime.managing.creating import Create
from stagemesh.runtime.managing.removing import Remove
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.testing.language import END

HELLO = Message("user", "Hello")
PARAMETERS = {"temperature": 0.5, "seed": 3, "ignore_eos": True, "max_tokens": 60}
PIRATE = Preset(name="Pirate", model="fake", system="Arr.", parameters=PARAMETERS)
OTHER = Preset(name="other", model="fake", system="A secret.")


def presets(member):
    return ModelStore(member.settings.cache_dir).presets


def names(member, limits=()):
    return list(member.node.status().within(Limits(models=limits)).names())


def hello(name, *before, **fields):
    chat = Chat(messages=(*before, HELLO))
    return Generate(model=name, prompt=chat, **{"chosen": frozenset()} | fields)


def right(member, system="Arr.", tokens=60, temperature=0.5):
    sampling = Sampling(temperature=temperature, seed=3, ignore_eos=True)
    chat = Chat(messages=(Message("system", system), HELLO))
    return bytes(
        t for t in member.backend.plain(chat, sampling, tokens, "fake") if t != END
    ).decode()


async def said(member, request, caller=None):
    """The answer's model and text, or its error's code."""
    events = []
    last = await ask(member, caller, request, events)
    return getattr(last, "code", None) or (events[0].model, text_of(events))


async def test_presets_share_one_copy_and_yield_to_what_a_request_says(cluster):
    a, b = await cluster.add("a"), await cluster.add("b", presets=(OTHER,))
    await pull(a, "fake")
    presets(a).put(PIRATE)
    assert await said(a, hello("pirate:latest")) == ("Pirate", right(a))
    assert await said(b, hello("PIRATE")) == ("Pirate", right(a))
    own = {"sampling": Sampling(temperature=0), "chosen": frozenset({"temperature"})}
    asked = hello("Pirate", Message("system", "Mine."), max_tokens=9, **own)
    assert await said(b, asked) == ("Pirate", right(a, "Mine.", 9, 0))
    assert (await said(a, hello("other")))[0] == "other"
    assert names(a) == names(b) == ["fake", "other", "Pirate"]
    assert (loaded(b), len(a.backend.stages + b.backend.stages)) == (["fake"], 1)

    await b.node.manage(Create(Preset(name="pirate", model="PIRATE", system="Ahoy.")), print)
    assert await said(a, hello("Pirate")) == ("pirate", right(a, "Ahoy."))
    await a.node.manage(Remove("pirate"), print)
    assert names(b) == ["fake", "other"]


async def test_one_with_its_model_s_name_holds_for_aliases_and_for_no_name(cluster):
    a = await cluster.add("a", model(alias=("pet", "*", "Fake")))
    presets(a).put(Preset(name="fake", model="fake", system="Arr.", parameters=PARAMETERS))
    presets(a).put(Preset(name="orphan", model="absent"))
    await a.node.refresh()
    for name in ("fake", "pet", "gpt-5", None):
        assert await said(a, hello(name), key(models=("pet",))) == ("fake", right(a))
    assert "a preset of absent" in str(await ask(a, None, hello("orphan")))
    assert names(a) == ["fake", "pet"]


async def test_a_preset_outlasts_its_node_and_a_removal_reaches_one_that_was_away(cluster):
    cluster.backend = SLOW
    head = await appliances(cluster, "abc", served=model(drafts=False))
    other = next(each for each in cluster.members.values() if each is not head)
    presets(head).put(PIRATE)
    await until(lambda: "Pirate" in names(other))
    events, ended = begin(other, None, hello("Pirate"))
    await until(lambda: text_of(events))
    await head.kill()
    assert len(text_of(events)) < 30
    await ended.wait()
    assert text_of(events) == right(other)

    await other.kill()
    await other.start()
    assert await said(other, hello("Pirate")) == ("Pirate", right(other))
    presets(other).remove("pirate")
    await head.start()
    await anyio.sleep(10)
    assert [names(each) for each in cluster.members.values()] == [["fake"]] * 3


async def test_a_key_has_only_the_presets_that_it_names_and_its_models_aliases(cluster):
    a = await cluster.add("a", model("fake:first"), model())
    for preset in (PIRATE, OTHER, Preset(name="short", model="fake")):
        presets(a).put(preset)
    await a.node.refresh()
    await until(lambda: a.node.status().ready)
    every = {"first", "fake", "short", "Pirate", "other"}
    for limit, allowed in [
        ("first", {"first"}),
        ("pirate", {"Pirate"}),
        ("fake", {"fake", "short"}),
        ("short", {"fake", "short"}),
    ]:
        caller = key(models=(limit,))
        answers = {name: await said(a, hello(name, max_tokens=1), caller) for name in every}
        assert {name for name in every if answers[name] == "model_not_allowed"} == every - allowed
        assert set(names(a, (limit,))) == allowed
    metered = key("bob", models=("pirate",), tokens_per_day=1000)
    assert await said(a, hello(None), metered) == ("Pirate", right(a))


async def test_a_client_gets_its_own_presets_alone_and_a_head_does_not_take_its_word(cluster):
    a = await cluster.add("a", model())
    for preset in (PIRATE, OTHER):
        presets(a).put(preset)
    limits = Limits(models=("pirate",))
    client = await cluster.invite("laptop", "a", role=Role.CLIENT, limits=limits)
    worker = await cluster.invite("lender", "a", role=Role.WORKER)
    presets(client).put(Preset(name="theirs", model="fake"))
    await anyio.sleep(5)
    assert await said(client, hello("pirate")) == ("Pirate", right(a))
    assert [each.name for each in client.node.mesh.presets] == names(client) == ["Pirate"]
    assert (names(a), worker.node.mesh.presets) == (["fake", "other", "Pirate"], ())
    with pytest.raises(UsageError, match="Ask an owner"):
        await client.node.manage(Create(OTHER), print)
    for preset in ("", "other"):
        assert (await forward(client, a, hello("fake", preset=preset))).code == "model_not_allowed"
    forged = hello("fake", preset="Pirate", adapters=(Adapter("/absent.gguf"),), max_tokens=1)
    assert (await forward(client, a, forged)).reason == "length"


async def test_loads_add_aliases_and_an_alias_works_wherever_a_name_does(cluster):
    a = await cluster.add("a")
    await a.node.load("fake", {"alias": ["smol"], "ctx_size": 256})
    generation = (await until(lambda: a.layout() and a.model())).generation
    await a.node.load("SMOL", {"alias": ["tiny"]})
    assert (a.model().generation, a.model().ctx_size) == (generation, 256)
    await a.node.load("tiny", {"ctx_size": 128})
    await a.kill()
    await a.start()
    await a.ready()
    assert (names(a), a.model().ctx_size) == (["fake", "smol", "tiny"], 128)
    presets(a).put(PIRATE)
    await a.node.refresh()
    with pytest.raises(UsageError, match="a preset's name"):
        await a.node.load("fake", {"alias": ["pirate"]})
    await a.node.unload("smol")
    assert loaded(a) == []


async def test_the_next_head_drops_the_same_turns(cluster):
    cluster.backend = SLOW
    head = await appliances(cluster, "ab", served=model(drafts=False))
    other = next(each for each in cluster.members.values() if each is not head)
    turns = [Message(role, f"{n} " * 9) for n in range(30) for role in ("user", "assistant")]
    request = hello("fake", *turns, truncate=True, sampling=Sampling(seed=1, ignore_eos=True))
    whole = []
    dropped = (await ask(other, None, request, whole)).dropped_messages
    events, ended = begin(other, None, request)
    await until(lambda: text_of(events))
    await head.kill()
    await ended.wait()
    assert (text_of(events), events[-1].dropped_messages) == (text_of(whole), dropped)
    assert dropped > 40
