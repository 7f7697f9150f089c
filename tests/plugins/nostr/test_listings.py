"""Listings on a real relay, written by honest owners and by others."""

import json
import socket
import sys
import time
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import nostr_sdk as nostr
import pytest
from msgspec.structs import replace

from stagemesh import Limits, LinkError, Listing, Role, UsageError
from stagemesh.config import sources
from stagemesh.config.merge import merge
from stagemesh.runtime.answering.clients import caller_of
from stagemesh.runtime.listed import joining, publishing
from stagemesh.runtime.listed.finding import find, open_boards
from stagemesh.runtime.listed.reach import Reach
from stagemesh.runtime.node import open_node
from stagemesh.runtime.peers import admission
from stagemesh.runtime.peers.grants import Terms
from stagemesh.runtime.peers.inviting import invite
from stagemesh.runtime.peers.roster import Standing
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.token import MeshSecret, Token, parse_token
from stagemesh.runtime.plugins import load_plugins
from stagemesh.signatures import FOR_PLUGINS, sign
from stagemesh_nostr import events
from stagemesh_nostr import relay as relay_module
from stagemesh_nostr.relay import Relay

PLUGINS = replace(load_plugins(), backends=())


class Owner:
    """One that is not running."""

    def __init__(self, name, port, state=None):
        self.name, self.state = name, state or State()
        self.state.remember(ports={"tcp": port}, addresses=(f"tcp://127.0.0.1:{port}",))
        self.sign = partial(sign, self.state.node.key, FOR_PLUGINS)

    def token(self, **terms):
        terms = {"role": Role.CLIENT, "expires": time.time() + 600} | terms
        return invite(self.state, Terms(**terms))

    def listing(self, **fields):
        own = {"node": self.state.id, "name": self.name, "token": self.token()}
        return Listing(**own | {"expires": int(time.time()) + 600} | fields)

    async def post(self, url, **fields):
        await Relay(url).post(self.listing(**fields), self.sign)


async def send(url, content):
    """Under a new Nostr key, and with a tag that says it has not expired."""
    now = int(time.time())
    async with Relay(url)._connected() as (_, relay):
        await relay.send_event(events.event_of(content, nostr.Keys.generate(), now, now + 600))


async def listed(url):
    return await find(open_boards([url], PLUGINS))


async def until(probe):
    for _ in range(3000):
        if value := await probe():
            return value
        await anyio.sleep(0.02)
    raise AssertionError("gave up waiting")


@pytest.fixture
def settings_of(tmp_path):
    def read(**flags):
        flags |= {"state_dir": str(tmp_path / "state"), "cache_dir": str(tmp_path / "cache")}
        flags |= {"bind_ip": "127.0.0.1", "bind_port": "0"}
        return merge(sources.ConfigFile(), sources.from_flags(flags), PLUGINS, {})

    return read


@pytest.fixture
def publisher(settings_of, relay, monkeypatch):
    """A real node that lists itself."""
    monkeypatch.setattr(publishing, "LOOK_SECONDS", 0.02)

    @asynccontextmanager
    async def run(name, state=None):
        settings = settings_of(name=name, publish=relay, publish_model="m")
        (service,) = publishing.publishers(settings, PLUGINS)
        async with (
            open_node(settings, PLUGINS, state or State()) as node,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(service.run, node)

            async def own():
                return [each for each in await listed(relay) if each.name == name]

            yield (await until(own))[0]
            tasks.cancel_scope.cancel()

    return run


@pytest.mark.anyio
async def test_only_a_listing_that_holds_is_found(relay, closed_port):
    new = partial(Owner, port=closed_port)
    good, other, now = new("good"), new("other"), int(time.time())
    await good.post(relay)
    for terms in (
        {"role": Role.OWNER},
        {"role": Role.WORKER},
        {"expires": None},
        {"expires": now - 1},
        {"ends": now - 1},
    ):
        owner = new(str(terms))
        await owner.post(relay, token=owner.token(**terms))
    for token in "", "mesh2-aaaa", Token(MeshSecret.new()).encode(), other.token():
        await new("has no invitation of its own").post(relay, token=token)
    for addresses in (), ("tcp://\x1b[2J:1",), good.state.node.addresses * 9:
        owner = new("addresses")
        token = replace(parse_token(owner.token()), addresses=addresses).encode()
        await owner.post(relay, token=token)
    await new("signs as another").post(relay, node=other.state.id, token=other.token())
    await new("x" * relay_module.EVENT_BYTES).post(relay)

    board, expired = Relay(relay), new("expired")
    board._expires = now + 600
    await board._replace(events.content_of(expired.listing(expires=1), expired.sign), expired.sign)
    altered = events.content_of(other.listing(), other.sign).replace("other", "altered")
    await board._replace(altered, other.sign)
    copied = events.content_of(other.listing(), other.sign)
    for content in copied, "", "{}", "[" * 5000, '{"listing": "1", "signature": ""}':
        await send(relay, content)

    assert [(each.id, each.name) for each in await listed(relay)] == [(good.state.id, "good")]


def test_a_listings_text_stays_text(relay, closed_port, mesh):
    owner = Owner("\x1b]0;x\x07\x9b[bold]a[/b]\n\u202e:smile:" + "n" * 5000, closed_port)
    token = owner.token(limits=Limits(parallel=3, models=("[red]m\x1b[2J\r",)))
    anyio.run(partial(owner.post, relay, token=token))
    (row,) = json.loads(mesh("discover", relay, "--json").out)
    assert (
        row["name"] == "\ufffd]0;x\ufffd\ufffd[bold]a[/b]\ufffd\ufffd:smile:".ljust(63, "n") + "…"
    )
    assert (row["models"], row["parallel"]) == (["[red]m\ufffd[2J\ufffd"], 3)
    shown = mesh("discover", relay).out
    assert row["name"] in shown
    assert row["models"][0] in shown
    assert all(line.isprintable() for line in shown.split("\n"))


@pytest.mark.anyio
async def test_no_more_than_so_many_events_are_read(relay, closed_port, monkeypatch):
    for name in "abcd":
        await Owner(name, closed_port).post(relay)
    monkeypatch.setattr(relay_module, "MOST_EVENTS", 3)
    monkeypatch.setattr(nostr.Filter, "limit", lambda self, _: self)  # as if the relay ignored it
    assert len(await listed(relay)) == 3


@pytest.mark.anyio
async def test_a_relay_that_fails_is_named_unless_another_answers(relay, closed_port, monkeypatch):
    await Owner("a", closed_port).post(relay)
    down = f"ws://127.0.0.1:{closed_port}"
    assert len(await find(open_boards([down, relay], PLUGINS))) == 1
    with pytest.raises(UsageError, match=f"{down}: .*refused"):
        await listed(down)
    monkeypatch.setattr(relay_module, "SECONDS", 0.1)
    silent = socket.create_server(("127.0.0.1", 0))
    with silent, pytest.raises(UsageError, match="no answer in"):
        await listed(f"ws://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.anyio
async def test_a_listing_is_renewed_in_place_and_withdrawn(publisher, relay, monkeypatch):
    monkeypatch.setattr(publishing, "RENEW_SECONDS", 0.1)
    async with publisher("study") as first:

        async def renewed():
            return [each for each in await listed(relay) if each.token != first.token]

        (second,) = await until(renewed)
        assert second.id == first.id
        assert len(await Relay(relay).read()) == 1
    assert await listed(relay) == []


@pytest.mark.anyio
async def test_those_that_are_dead_or_refuse_or_are_too_near_are_passed_over(
    publisher, relay, closed_port, settings_of, monkeypatch
):
    async def in_vain(attempt):
        with monkeypatch.context() as patch:
            patch.setattr(joining, "ANSWER_SECONDS", 0.3)
            return await attempt

    monkeypatch.setattr(joining, "HEAD_START", 0.05)
    monkeypatch.setattr(joining, "ANSWER_SECONDS", 60)
    state = State()
    async with publisher("live", state) as live:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            await Owner("dead", closed_port).post(relay)
            await Owner("hung", silent.getsockname()[1]).post(relay)
            await Owner("impostor", state.node.ports["tcp"]).post(relay)
            found = await listed(relay)
            assert [each.name for each in found] == ["dead", "hung", "impostor", "live"]
            visitor = joining.Visitor(settings_of(public=relay), PLUGINS)
            far = replace(live, reach=Reach.PUBLIC)
            assert await in_vain(visitor.first_to_answer([far])) is None
            assert len(state.roster.members) == 1
            assert await visitor.first_to_answer(found) == live

        def pick(named):
            return joining.Visitor(settings_of(public=relay, listing=named), PLUGINS).pick()

        await Owner(live.id[:8], closed_port).post(relay)
        assert (await pick(live.id[:8])).id == (await pick("live")).id == live.id
        with pytest.raises(UsageError, match=r"listed as 'dead' at .* answers"):
            await in_vain(pick("dead"))
        with pytest.raises(UsageError, match="No mesh is listed as 'none'"):
            await pick("none")


@pytest.mark.anyio
async def test_strangers_take_no_friends_seat(publisher, relay, settings_of, monkeypatch):
    monkeypatch.setattr(admission, "MOST_MEMBERS", 1)
    monkeypatch.setattr(joining, "ANSWER_SECONDS", 60)
    state = State()
    async with publisher("study", state) as found:
        friend = replace(found, token=parse_token(invite(state, Terms(role=Role.CLIENT))))
        for each in found, friend:
            visitor = joining.Visitor(settings_of(public=relay), PLUGINS)
            assert await visitor.first_to_answer([each])


def test_strangers_share_their_limits_but_no_cached_text():
    standing = partial(Standing, role=Role.CLIENT, limits=Limits(), listed=True)
    a, b = (caller_of(standing(node=each, name=each)) for each in "ab")
    assert a.account == b.account
    assert a.id != b.id


@pytest.mark.anyio
@pytest.mark.virtual_clock
async def test_a_visit_ends_with_its_invitation():
    mesh = SimpleNamespace(status=lambda: SimpleNamespace(peers=[SimpleNamespace(problem="")]))
    with anyio.move_on_after(10 * joining.LOST_SECONDS):
        await joining._watch(time.time() + 3600, mesh)
    with anyio.fail_after(2), pytest.raises(joining.MeshLostError, match="run out"):
        await joining._watch(time.time(), mesh)


@pytest.mark.anyio
async def test_only_an_owner_publishes(relay, closed_port, settings_of):
    token = Owner("owner", closed_port).token(role=Role.WORKER)
    settings = settings_of(publish=relay, publish_model="m", join=token)
    (service,) = publishing.publishers(settings, PLUGINS)
    async with open_node(settings, PLUGINS, State()) as node:
        with pytest.raises(UsageError, match="is a worker"):
            await service.run(node)


@pytest.mark.anyio
async def test_a_relay_that_was_down_gets_the_listing_later(publisher, monkeypatch):
    failures, post = [LinkError("down")] * 2, Relay.post

    async def flaky(*arguments):
        if failures:
            raise failures.pop()
        await post(*arguments)

    monkeypatch.setattr(Relay, "post", flaky)
    async with publisher("study") as found:
        assert (found.limits.models, failures) == (("m",), [])


@pytest.mark.anyio
async def test_a_public_relay_is_shown_no_private_address(settings_of):
    settings = settings_of(publish="wss://relay.example.org")
    state = State()
    async with open_node(settings, PLUGINS, state) as node:
        make = partial(publishing._listing, settings, ["tcp"], Reach.PUBLIC, node, ("m",))
        with pytest.raises(UsageError, match="--advertise"):
            make()
        places = "tcp://10.0.0.1:1", "tcp://mesh.example.org:1", "tcp://[fd00::1]:1"
        state.remember(addresses=places)
        assert parse_token(make().token).addresses == places[1:2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("discover http://127.0.0.1", "wss://"),
        ("discover ws://[", "wss://"),
        ("discover ws://127.0.0.1:99999", "not a relay's URL"),
        ("serve --publish relay.example.org", "wss://"),
        ("serve --publish-parallel 2", "without --publish"),
        ("client --listing study", "without --public"),
        ("client --public RELAY --join x", "--join is for your own"),
        ("client --public RELAY --transport quic", "tcp alone"),
        ("client --public RELAY", "No mesh is listed"),
    ],
)
def test_a_mistake_is_named(words, message, relay, mesh):
    ended = mesh(*words.replace("RELAY", relay).split())
    assert (ended.code, ended.err.count("\n")) == (2, 1)
    assert message in ended.err


@pytest.mark.parametrize("words", ["discover", "serve --publish", "client --public"])
def test_without_the_extra_the_error_names_it(words, relay, mesh, monkeypatch):
    monkeypatch.setitem(sys.modules, "nostr_sdk", None)
    monkeypatch.delitem(sys.modules, "stagemesh_nostr.relay")
    ended = mesh(*words.split(), relay)
    assert ended.code == 2
    assert "stagemesh[nostr]" in ended.err
