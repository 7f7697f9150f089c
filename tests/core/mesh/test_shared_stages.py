"""Several nodes compute one stage, and the answer outlives any of them."""

from contextlib import aclosing
from itertools import product

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import PROMPT, chat, model, shared, until
from core.mesh.test_saved_prefixes import DISK, HYBRID, LONG, cached, files, restart
from stagemesh import SILENT_SECONDS, Close, Load, Role, Share, StageOptions, Window
from stagemesh.decoding.frames import Frame, Text
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.serving.messages import STAGE, Assign, Failed, Loaded
from stagemesh.runtime.serving.ties import tied
from stagemesh.runtime.serving.topology import Report

PAIR = [{"a": 3, "b": 1}]
PAIRS = [{"a": 1, "b": 1}, {"c": 1, "d": 3}]
MIDDLE = [{"a": 1}, {"b": 2, "c": 1}, {"d": 1}]


@pytest.fixture(autouse=True)
def divides(cluster):
    cluster.backend["divides"] = True


async def serve(cluster, stages, served=None, **settings):
    workers = [name for shares in stages for name in shares][1:]
    settings = {"max_memory": 1 << 20} | settings | shared(cluster.folder, *stages)
    head = await cluster.serve(workers, served or model(), **settings)
    assert head.layout() == ["".join(shares) for shares in stages]
    return head


async def in_mid_answer(head, **options):
    reply = head.ask(**options)
    await until(lambda: len(reply.text) > 20)
    assert not reply.ended.is_set()
    return reply


async def at_rest(cluster):
    with anyio.move_on_after(20):
        await until(lambda: not cluster.leaks(), every=0.5)
    assert not cluster.leaks()


@pytest.mark.parametrize("stages", [PAIRS, MIDDLE, [dict.fromkeys("abcde", 1)]])
async def test_the_text_is_that_of_one_node(cluster, stages):
    head = await serve(cluster, stages, model(mmproj="eyes"))
    for reply in [head.ask(tokens=40), head.ask(chat(PROMPT, b"a picture"), 40)]:
        assert await reply.is_right()
    assert head.model().counters.accepted_tokens
    assert all(member.backend.computed for member in cluster.members.values())
    await head.node.unload("fake")
    await at_rest(cluster)


async def test_workers_lead_and_follow_among_themselves(cluster):
    head = await cluster.add("a", model(), **shared(cluster.folder, *PAIRS))
    for name in "bcd":
        await cluster.invite(name, "a", role=Role.WORKER, uses=1)
    assert await head.ready() == ["ab", "cd"]
    assert await head.ask(tokens=10).is_right()


async def test_time_divides_with_the_shares_and_a_lone_stage_goes_ahead(cluster):
    head = await serve(cluster, PAIR, model(drafts=False))
    assert await head.ask().is_right()
    (stage,) = head.model().stages
    a, b = stage.shares
    assert (stage.node, stage.nodes, a.share, b.share) == ("a", ("a", "b"), 0.75, 0.25)
    whole = 150 * 0.008 + (len(PROMPT) + 149) * 0.001
    assert (a.computing_seconds, b.computing_seconds) == pytest.approx(
        (0.75 * whole, 0.25 * whole), rel=0.05
    )
    assert b.computing_seconds + b.waiting_seconds == pytest.approx(stage.busy_seconds)
    assert a.waiting_seconds < b.waiting_seconds
    assert (a.memory, b.memory, stage.memory) == (head.lent, cluster["b"].lent, a.memory + b.memory)
    assert head.model().counters.windows < 150 / 4


@pytest.mark.parametrize(
    ("fault", "name"), [*product(["kill"], "bc"), ("freeze", "d"), *product(["hang"], "bcd")]
)
async def test_no_request_is_blamed_for_a_node_that_is_lost_again_and_again(cluster, name, fault):
    head, victim = await serve(cluster, PAIRS, model(drafts=False)), cluster[name]
    reply = head.ask(PROMPT[:9], 40)
    for times in (1, 2):
        await until(lambda: len(reply.text) > 10 * times, every=0.01)  # noqa: B023
        if fault == "kill":
            await victim.kill()
            await victim.start()
            continue
        if fault == "freeze":
            cluster.network.freeze(name)
        victim.backend.hung = fault == "hang"
        await until(lambda: not head.layout(), every=0.5)
        assert fault != "hang" or f"the stage on {name} " in head.model().reason
        cluster.network.thaw(name)
        victim.backend.hung = False
    assert await reply.is_right()
    assert head.model().counters.failovers == 2
    await at_rest(cluster)


async def test_a_head_whose_own_share_hangs_starts_it_again(cluster):
    head = await serve(cluster, PAIR, model(drafts=False))
    reply = await in_mid_answer(head, tokens=60)
    head.backend.hung = True
    head.backend.stages[0].move = lambda move: anyio.sleep_forever()
    await until(lambda: not head.layout(), SILENT_SECONDS + 2, every=0.5)
    assert "the stage on a has ended: it sent nothing" in head.model().reason
    head.backend.hung = False
    assert await reply.is_right()


@pytest.mark.parametrize("fault", ["hung", "broken", "drain"])
async def test_a_spare_takes_the_place_of_a_follower_that_is_of_no_use(cluster, fault):
    served = model(split_mode="tensor", drafts=False)
    head = await cluster.serve("bc", served, max_memory=1 << 20)
    (stage,) = head.layout()
    reply, follower = await in_mid_answer(head, tokens=60), cluster[stage[1]]
    if fault == "drain":
        with anyio.fail_after(10):
            await follower.node.drain()
    else:
        setattr(follower.backend, fault, True)
    assert await reply.is_right()
    assert await head.ready() == ["abc".replace(follower.name, "")]


@pytest.mark.parametrize("fault", ["crash_token", "hang_token"])
async def test_a_request_that_brings_a_shared_stage_down_is_still_found(cluster, fault):
    cluster.backend[fault] = ord("!")
    head = await serve(cluster, PAIRS)
    good, bad = head.ask(tokens=60), head.ask("boom!")
    await bad.end()
    assert (bad.error.code if bad.error else None) == "stage_crashed"
    assert await good.is_right()


@pytest.mark.parametrize("traits", [{}, HYBRID])
async def test_every_node_saves_loads_and_drops_its_own_share(cluster, traits):
    cluster.backend |= traits
    head = await serve(cluster, PAIRS, **DISK)
    for prompt in (LONG, LONG + "and then some more"):  # the second turn replaces the first
        await cached(head, prompt)
        await anyio.sleep(10)
        assert [len(files(member)) for member in cluster.members.values()] == [1] * 4
    await restart(cluster, "abcd")
    assert await cached(head, prompt) >= len(prompt) - 8


@pytest.mark.parametrize("name", "bd")
async def test_a_miss_at_a_follower_is_a_miss(cluster, name):
    head = await serve(cluster, PAIRS, **DISK)
    await cached(head)
    await anyio.sleep(10)
    (path,) = files(cluster[name])
    path.unlink()
    await restart(cluster, "a" + name)
    assert await cached(head) == 0
    assert not head.model().counters.failovers


async def test_a_prefix_that_was_saved_under_other_shares_is_not_found(cluster):
    head = await serve(cluster, PAIR, **DISK)
    await cached(head)
    await anyio.sleep(10)
    shared(cluster.folder, {"a": 1, "b": 1})
    await restart(cluster)
    assert await cached(head) == 0
    assert not head.model().counters.failovers


async def test_a_prompt_is_forked_on_every_node(cluster):
    head = await serve(cluster, PAIR)
    first = await in_mid_answer(head, prompt=LONG)
    assert await cached(head, LONG + "?") >= len(LONG) - 1
    assert await first.is_right()


@pytest.mark.parametrize(("stages", "cut"), [(PAIR, "ab"), (PAIRS, "ac")])
async def test_shares_keep_their_slots_over_a_lost_link(cluster, stages, cut):
    head = await serve(cluster, stages)
    reply = await in_mid_answer(head, prompt=LONG)
    cluster.network.cut(*cut)
    await until(lambda: not head.layout(), every=0.5)
    cluster.network.heal(*cut)
    await until(head.layout, every=0.001)
    before = head.backend.computed
    assert await reply.is_right()
    assert head.backend.computed - before < len(LONG)


async def lease(cluster, frames=(), **changes):
    """Why b gives up a share that it is offered by hand, and then sent these frames for."""
    a, b = cluster["a"], cluster["b"]
    own = Assign(
        model="fake",
        manifest=a.backend.model().manifest,
        options=StageOptions(context=32, slots=2, width=8),
        generation="by hand",
        start=0,
        end=8,
        ram=5000,
        share=Share((1, 1)),
        crew=(a.state.id, b.state.id),
    )
    ids = {"crew": tuple(cluster[n].state.id for n in changes.get("crew", "ab"))}
    link = await a.node.mesh.connect(b.state.id, STAGE)
    async with aclosing(link), tied(a.node.mesh, own) as ties:
        channel = Channel(link, Report)
        await channel.send(replace(own, **{"share": Share((1, 1), 1)} | changes | ids))
        mates = await ties.mates() if frames else None
        while not isinstance(report := await channel.receive(), Failed):
            for frame in frames if isinstance(report, Loaded) else ():
                await mates.channels[0].send(frame)
    await at_rest(cluster)
    return report.reason


async def test_a_follower_refuses_what_makes_no_sense(cluster):
    head = await cluster.serve("b", model(split_mode="layer"))
    await head.ask(tokens=1).end()
    for changes, cause in [
        ({"share": Share((1, 1, 1), 1)}, "a share for each"),
        ({"crew": "bb"}, "different nodes"),
        ({"share": Share((1, 0), 1)}, "out of range"),
        ({"share": Share((1, 1), -1)}, "of rank -1"),
        ({"share": Share((1, 1), 0), "crew": "ba"}, "not a stage"),
        ({"start": 4}, "the head leads the first stage"),
        ({"before": "c"}, "only a stage's leader"),
        ({"frames": [Frame(0, Text([Window(0, 0, 0, [1])]), 1)]}, "only a leader"),
        ({"frames": [Frame(0, Text(), 1, moves=[Close(0, 0)])]}, "only a leader"),
        ({"frames": [Frame(0, Text(), 1, moves=[Load(0, 0, 1, "../x")])]}, "has no key"),
        ({"frames": [Frame(0, Text(), 1, keep=[2])]}, "no such slot"),
    ]:
        assert cause in await lease(cluster, **changes)
