"""Whole meshes, in memory and on a virtual clock."""

from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import permutations
from pathlib import Path
from unittest.mock import patch

import anyio
import msgspec
import pytest
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from stagemesh import LinkError, UsageError
from stagemesh.config.settings import NodeSettings
from stagemesh.runtime.peers import membership, roles
from stagemesh.runtime.peers.admission import Proof
from stagemesh.runtime.peers.channel import PROTOCOL, Channel
from stagemesh.runtime.peers.contact import Beat, Greeting, Hello
from stagemesh.runtime.peers.grants import Bundle, Terms
from stagemesh.runtime.peers.inviting import following, invite
from stagemesh.runtime.peers.membership import SETTLE_SECONDS
from stagemesh.runtime.peers.opening import open_membership
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.token import MeshSecret, Token, parse_token
from stagemesh.testing.network import Network, carrier
from stagemesh.testing.transport_suite import listen

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]
PURPOSES = "call", "usage", "stage", "ring", "weights"


async def echo(link):
    while True:
        await link.send(await link.receive())


async def decode(link):
    msgspec.msgpack.decode(await link.receive(), type=int)


class Mesh:
    """Nodes by name. Each keeps its state when it is stopped and started again."""

    def __init__(self, tasks):
        self.network = Network(delay=0.01)
        self.states, self.nodes, self.adverts, self.scopes = {}, {}, {}, {}
        self.started = anyio.current_time()
        self.tasks, self.wires, self.others, self.idle = tasks, {}, [], True

    async def _take_wire(self, name, link):
        self.wires[name] = await self.nodes[name].wire(link)

    @asynccontextmanager
    async def open(self, name, host=None, **flags):
        state = self.states.setdefault(name, State(name.encode().ljust(32)))
        state.clock = self.clock
        flags = NodeSettings(name=name, state_dir=Path(), cache_dir=Path(), defaults=None, **flags)
        transports = {each.name: each.spec(host or name) for each in (self.network, *self.others)}
        handlers = {"echo": echo, "decode": decode, "wire": partial(self._take_wire, name)}
        handlers |= dict.fromkeys(PURPOSES, echo)

        def advert(_):
            return self.adverts.get(name, b"")

        with following(flags.join, state) as token:
            async with open_membership(
                flags, transports, state, token, advert, handlers, lambda: self.idle
            ) as node:
                yield node

    def clock(self):
        return anyio.current_time() - self.started + 1e9

    async def start(self, name, **flags):
        async def run(task_status):
            with anyio.CancelScope() as self.scopes[name]:
                async with self.open(name, **flags) as self.nodes[name]:
                    task_status.started(self.nodes[name])
                    await anyio.sleep_forever()

        return await self.tasks.start(run)

    async def form(self, names):
        await self.start(names[0])
        for name in names[1:]:
            await self.start(name, join=self.token(names[0]))
        await self.until_whole(names)
        return [self.nodes[name] for name in names]

    async def stop(self, name):
        self.scopes[name].cancel()
        await anyio.wait_all_tasks_blocked()

    def token(self, name, **terms):
        return invite(self.states[name], Terms(**terms))

    def seen_by(self, name):
        return "".join(sorted(peer.name for peer in self.nodes[name].peers().values()))

    async def until_whole(self, names, seconds=10):
        with anyio.fail_after(seconds):
            while late := [n for n in names if {n, *self.seen_by(n)} != set(names)]:
                await self.nodes[late[0]].changed()


@asynccontextmanager
async def open_mesh():
    own = dict.fromkeys(("echo", "decode", "wire", "unknown"), roles.LINKS["ring"])
    with patch.dict(roles.LINKS, own):
        async with anyio.create_task_group() as tasks:
            yield Mesh(tasks)
            tasks.cancel_scope.cancel()


@pytest.fixture
async def mesh():
    async with open_mesh() as mesh:
        yield mesh


async def round_trip(node, other):
    link = await node.connect(other.id, "echo")
    await link.send(b"ping")
    assert await link.receive() == b"ping"
    return link


async def seconds_until_lost(node, other):
    start = anyio.current_time()
    await node.lost(other.id)
    return anyio.current_time() - start


async def test_a_node_that_joins_through_any_member_meets_all_of_them(mesh):
    await mesh.form("ab")
    c = await mesh.start(
        "c", join=Token(parse_token(mesh.token("b")).ticket).encode(), peer=("b:9338",)
    )
    assert not c.joined
    await mesh.until_whole("abc", seconds=0.5)
    assert c.joined
    await anyio.sleep(60)
    assert mesh.network.open_links() == 3


async def test_a_mesh_of_the_supported_size_keeps_one_link_for_each_pair(mesh):
    await mesh.form("abcdefghijklmnop")
    await anyio.sleep(10)  # each link's bandwidth is measured over another
    assert mesh.network.open_links() == 16 * 15 / 2


@pytest.mark.parametrize("order", ["".join(each) for each in permutations("abc")])
@pytest.mark.parametrize("gap", [0, 30])
async def test_nodes_with_one_config_meet_in_any_boot_order(mesh, order, gap):
    token = Token(MeshSecret.new()).encode()
    with capture_logs() as logs:
        for name in order:
            await anyio.sleep(gap)
            await mesh.start(name, join=token, peer=("a:9338", "b:9338"))
        await anyio.sleep(60)
    await mesh.until_whole("abc", seconds=0)
    events = [entry["event"] for entry in logs]
    assert "peer lost" not in events
    assert events.count("member not reached; still trying") <= 3
    assert mesh.network.open_links() == 3


async def test_a_token_works_when_the_node_that_made_it_has_gone(mesh):
    await mesh.form("ab")
    await mesh.stop("a")
    await mesh.start("c", join=mesh.token("a"))
    await mesh.until_whole("bc")


async def test_round_trips_are_measured_and_shared_and_a_spike_only_slows(mesh):
    mesh.network.delay("b", "c", 0.04)
    a, b, c = await mesh.form("abc")
    await anyio.sleep(2)
    assert a.peers()[b.id].rtt == pytest.approx(0.02)
    assert a.peers()[b.id].rtts[c.id] == pytest.approx(0.08)
    mesh.network.delay("a", "b", 1.5)
    with pytest.raises(TimeoutError), anyio.fail_after(60):
        await a.lost(b.id)
    assert a.peers()[b.id].rtt == pytest.approx(3)


async def test_one_stall_does_not_move_the_round_trip(mesh):
    a, b = await mesh.form("ab")
    await anyio.sleep(10)
    mesh.network.cut("a", "b")
    await anyio.sleep(2.5)
    mesh.network.heal("a", "b")
    await anyio.sleep(0.5)
    assert a.peers()[b.id].rtt == pytest.approx(0.02)


async def test_an_announced_advert_arrives_at_once_and_a_repeat_wakes_nobody(mesh):
    a, b = await mesh.form("ab")
    await anyio.sleep(2)
    mesh.adverts["b"] = b"news"
    b.announce()
    with anyio.fail_after(0.02):
        await a.changed()
    assert a.peers()[b.id].advert == b"news"
    with pytest.raises(TimeoutError), anyio.fail_after(60):
        await a.changed()


async def test_a_killed_peer_is_lost_at_once(mesh):
    a, b = await mesh.form("ab")
    mesh.network.kill("b")
    assert await seconds_until_lost(a, b) <= 0.011
    with pytest.raises(LinkError, match="not connected"):
        await a.connect(b.id, "echo")


async def test_a_frozen_peer_is_lost_in_six_seconds_and_its_links_end(mesh):
    a, b = await mesh.form("ab")
    link = await round_trip(a, b)
    mesh.network.freeze("b")
    start = anyio.current_time()
    with pytest.raises(LinkError, match="it was lost"):
        await a.connect(b.id, "echo")
    assert 5 <= anyio.current_time() - start <= 7
    with pytest.raises(LinkError), anyio.fail_after(0.1):
        await link.receive()
    await anyio.sleep(600)
    mesh.network.thaw("b")
    await mesh.until_whole("ab")
    assert a.peers()[b.id].settled
    await anyio.sleep(60)
    assert mesh.network.open_links() == 1


async def test_a_cut_between_two_nodes_leaves_the_rest(mesh):
    await mesh.form("abc")
    mesh.network.cut("b", "c")
    await anyio.sleep(10)
    assert [mesh.seen_by(name) for name in "abc"] == ["bc", "a", "a"]


async def test_a_node_that_slept_blames_nobody(mesh):
    a, b = await mesh.form("ab")
    trio.lowlevel.current_clock().jump(3600)
    with pytest.raises(TimeoutError), anyio.fail_after(60):
        await a.lost(b.id)


async def test_peers_that_gave_up_on_a_sleeping_node_do_not_count_as_flapping(mesh):
    a, b = await mesh.form("ab")
    for _ in range(3):
        trio.lowlevel.current_clock().jump(10)
        await anyio.sleep(0.1)
        await mesh.stop("b")
        await a.lost(b.id)
        await mesh.start("b")
        await mesh.until_whole("ab")
        assert a.peers()[b.id].settled


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("host", [None, "elsewhere"])
async def test_either_node_rejoins_ten_minutes_later_with_no_token(mesh, name, host):
    await mesh.form("ab")
    await mesh.stop(name)
    await anyio.sleep(600)
    await mesh.start(name, host=host)
    await mesh.until_whole("ab", seconds=1)
    await round_trip(mesh.nodes["a"], mesh.nodes["b"])


@pytest.mark.parametrize(("name", "other"), ["ab", "ba"])
async def test_a_restart_that_nobody_saw_still_counts_as_a_loss(mesh, name, other):
    await mesh.form("ab")
    mesh.network.freeze(name)
    await mesh.stop(name)
    restarted = await mesh.start(name, host="elsewhere")
    assert await seconds_until_lost(mesh.nodes[other], restarted) < 1
    await mesh.until_whole("ab", seconds=1)


async def test_a_peer_that_comes_and_goes_is_not_settled_until_it_stays(mesh):
    a, b = await mesh.form("ab")
    settled = []
    for _ in range(5):
        settled.append(a.peers()[b.id].settled)
        await mesh.stop("b")
        await anyio.sleep(3)
        await mesh.start("b")
        await mesh.until_whole("ab")
    assert settled == [True, True, False, False, False]
    with anyio.fail_after(SETTLE_SECONDS + 1):
        while not a.peers()[b.id].settled:
            await a.changed()


async def test_a_link_that_takes_15_seconds_opens_in_either_direction(mesh):
    mesh.network.opening = 15
    await mesh.start("a")
    await mesh.start("b", join=mesh.token("a"))
    await mesh.until_whole("ab", seconds=20)
    for node, other in permutations(mesh.nodes.values()):
        await round_trip(node, other)


async def test_a_node_that_cannot_be_dialled_calls_back(mesh):
    mesh.network.firewall("b")
    a, b = await mesh.form("ab")
    with anyio.fail_after(0.1):
        await round_trip(a, b)


async def test_a_bad_message_or_purpose_ends_only_its_own_link(mesh):
    a, b = await mesh.form("ab")
    for purpose in ("decode", "unknown"):
        link = await b.connect(a.id, purpose)
        with suppress(LinkError):
            await link.send(b"\xc1")
        with pytest.raises(LinkError):
            await link.receive()
    link = await round_trip(a, b)
    await link.send(b"\xc1")
    with pytest.raises(LinkError, match="malformed"):
        await Channel(link, Greeting).receive()


async def test_a_wrong_token_is_one_clear_error_and_costs_the_node_nothing(mesh):
    await mesh.form("ab")
    await mesh.form("xy")
    await mesh.stop("b")
    wrong = Token(MeshSecret.new(), addresses=("memory://x:9338",)).encode()
    with pytest.raises(UsageError, match=r"x:9338 holds another secret.*mesh invite"):
        async with mesh.open("b", join=wrong):
            await anyio.sleep(10)
    await mesh.start("b")
    await mesh.until_whole("ab")
    assert mesh.seen_by("x") == "y"


async def test_nodes_that_cannot_work_together_say_which_to_upgrade(mesh, monkeypatch):
    a = await mesh.start("a")
    monkeypatch.setattr(membership, "PROTOCOL", PROTOCOL + 1)
    monkeypatch.setattr(membership, "__version__", "9.0")
    b = await mesh.start("b", join=mesh.token("a"))
    await anyio.sleep(30)
    assert (a.peers(), b.peers()) == ({}, {})
    problem = a.refused()[b.id].hello.problem
    assert ("b runs stagemesh 9.0" in problem, "Upgrade this node" in problem) == (True, True)
    with pytest.raises(LinkError):
        await a.connect(b.id, "echo")


async def test_a_copied_state_folder_is_reported(mesh):
    await mesh.start("a")
    mesh.states["b"] = State(mesh.states["a"].node.key)
    with capture_logs() as logs:
        await mesh.start("b", join=mesh.token("a"))
        await anyio.sleep(5)
    assert any("another node has this key" in entry["event"] for entry in logs)


async def test_a_busy_default_port_is_replaced_and_remembered_but_a_named_one_is_an_error(mesh):
    await mesh.start("a")
    await mesh.start("b", host="a")
    with pytest.raises(UsageError, match="--bind-port 9338 is in use"):
        await mesh.open("c", host="a", bind_port=9338).__aenter__()
    ports = mesh.states["b"].node.ports
    await mesh.stop("a")
    await mesh.stop("b")
    await mesh.start("b", host="a")
    assert mesh.states["b"].node.ports == ports != {"memory": 9338}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"relay": ("default",)}, "--relay has no effect on memory"),
        ({"join": Token(MeshSecret.new(), ("pigeon",)).encode()}, "'pigeon' is not installed"),
        (
            {"join": Token(MeshSecret.new(), (), ("tcp://b:1",)).encode(), "transport": ["memory"]},
            "mesh uses tcp, but this node uses memory",
        ),
    ],
)
async def test_flags_that_cannot_work_are_refused(mesh, flags, cause):
    with pytest.raises(UsageError, match=cause):
        await mesh.open("a", **flags).__aenter__()


words = st.sampled_from(["echo", "memory://a:9338", "memory://", ""]) | st.text(max_size=5)
numbers = st.integers(-(2**63), 2**63 - 1)
greetings = st.builds(Greeting, st.none() | words, st.none() | numbers)
hellos = st.builds(Hello, words, words, st.just(PROTOCOL) | numbers, st.binary())
gossip = st.dictionaries(words, st.tuples(words))
beats = st.builds(
    Beat,
    st.binary(),
    st.dictionaries(words, st.floats(0, 9) | st.floats()),
    st.none() | gossip,
    calls=st.dictionaries(numbers, words),
    clock=st.floats(0, 9) | st.floats(),
    echo=st.none() | st.floats(),
)
frames = st.binary() | (greetings | hellos | beats).map(msgspec.msgpack.encode)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(valid=st.integers(0, 3), noise=st.lists(frames, min_size=1, max_size=5))
def test_nothing_that_a_member_sends_harms_a_node(valid, noise):
    async def scenario():
        async with open_mesh() as mesh:
            a, b = await mesh.form("ab")
            key, secret = b"x" * 32, mesh.states["a"].secret
            proof = Proof(parse_token(mesh.token("a")).ticket.grant(key), Bundle())
            greetings = Greeting(), proof, Hello("x", "0", PROTOCOL, b"")
            opening = list(map(msgspec.msgpack.encode, greetings))
            async with listen(mesh.network.spec("x"), secret, key=key) as x:
                link = await x.connect("memory://a:9338")
                with suppress(LinkError):
                    for frame in opening[:valid] + noise:
                        await link.send(frame)
                await anyio.sleep(1)
                assert all(0 <= peer.rtt < float("inf") for peer in a.peers().values())
            await round_trip(a, b)

    trio.run(scenario, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize("ends", ["ab", "ba"])
async def test_a_wire_outlives_its_link_and_ends_with_its_peer(mesh, ends):
    await mesh.form("ab")
    one, other = (mesh.nodes[name] for name in ends)
    await anyio.sleep(2)
    assert one.peers()[other.id].wirable
    near = await one.wire(await one.connect(other.id, "wire"))
    await anyio.sleep(10)
    far, start = mesh.wires[ends[1]], anyio.current_time()
    assert near.sending_key == far.receiving_key != far.sending_key == near.receiving_key
    await carrier(near).send(b"sums")
    assert await carrier(far).receive() == b"sums"
    assert anyio.current_time() - start == pytest.approx(0.01)
    mesh.network.cut("a", "b")
    for wire in near, far:
        with pytest.raises(LinkError), anyio.fail_after(10):
            await carrier(wire).receive()


async def test_a_transport_without_wiring_carries_no_wires(mesh):
    mesh.network = Network(delay=0.01, wires=False)
    a, b = await mesh.form("ab")
    await anyio.sleep(2)
    assert a.peers()[b.id].rate
    assert not a.peers()[b.id].wirable
    with pytest.raises(LinkError, match="carries no wires"):
        await a.wire(await a.connect(b.id, "wire"))
    await anyio.sleep(10)
    assert mesh.network.open_links() == 1
