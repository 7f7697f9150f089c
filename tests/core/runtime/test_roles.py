"""What each role may send. The node that sends runs with its own checks taken out."""

import math
from contextlib import suppress
from itertools import product

import anyio
import msgspec
import pytest
from msgspec.structs import replace

from core.runtime.test_membership import mesh  # noqa: F401
from stagemesh import LinkError, Role, UsageError
from stagemesh.runtime.peers import allowance, grants, linker, roles, view
from stagemesh.runtime.peers.admission import Proof
from stagemesh.runtime.peers.adverts import Advert, Entry, Lease, Why
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.contact import Beat, Greeting
from stagemesh.runtime.peers.grants import Bundle, Invitation, Offer, Statement, Terms
from stagemesh.runtime.peers.token import Ticket, Token, parse_token
from stagemesh.signatures import public_key
from stagemesh.testing.transport_suite import listen

# ruff: noqa: F811
pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

ROLES = {"o": Role.OWNER, "w": Role.WORKER, "c": Role.CLIENT}
COMPUTING = {"oo", "ow", "wo", "ww"}
ALLOWED = {
    "call": {"oo", "co"},
    "presets": {"oo", "co"},
    "usage": {"oo"},
    "stage": {"oo", "ow"},
    "measure": {"oo", "ow"},
    "manage": {"oo", "ow"},
    "ring": COMPUTING,
    "weights": COMPUTING,
    "gauge": COMPUTING,
    "watch": COMPUTING,
}
"""By the first letters of the opener's role and the taker's."""
PURPOSES = set(roles.LINKS)


async def one_of_each(mesh, names="owc"):
    """Each is named for its role. `a` is the first owner."""
    await mesh.start("a")
    for name in names:
        await mesh.start(name, join=mesh.token("a", role=ROLES[name[0]]))
    await anyio.sleep(2)
    return [mesh.nodes[name] for name in ("a", *names)]


async def test_each_role_opens_only_its_own_links_whoever_dials(mesh):
    assert ALLOWED.keys() == PURPOSES
    await one_of_each(mesh, ["o", "w", "w2", "c"])
    await mesh.start("c2", join=mesh.token("a", role=Role.CLIENT), peer=("w:9338", "c:9338"))
    await mesh.start("o2", join=mesh.token("a"), peer=("c:9338",))
    await anyio.sleep(2)
    served, met = set(), set()

    def note(taker, purpose):
        async def handler(link):
            served.add((purpose, link.peer, taker))

        return handler

    for name, node in mesh.nodes.items():
        node._linker._handlers = {each: note(name, each) for each in (*ALLOWED, "unlisted")}
    pairs = [(n, c) for n, node in mesh.nodes.items() for c in node._contacts.values()]
    for (name, contact), purpose in product(pairs, (*ALLOWED, "unlisted")):
        node, taker = mesh.nodes[name], contact.hello.name
        kind = (name[0] + taker[0]).replace("a", "o")
        allowed = kind in ALLOWED.get(purpose, ())
        met.add(kind)
        if not allowed:
            with pytest.raises(LinkError, match="may open"):
                await node.connect(contact.id, purpose)
        with anyio.move_on_after(0.1), suppress(LinkError):
            if contact.address:
                link = await node._linker._dial(contact, contact.address, Greeting(purpose))
            else:
                link = await node._linker._call(contact, purpose)
            await link.receive()
        assert ((purpose, node.id, taker) in served) == allowed, (name, taker, purpose)
    assert met == COMPUTING | {"co", "oc"}


async def test_a_purpose_that_the_table_lacks_stops_the_node_from_starting(mesh):
    del roles.LINKS["echo"]
    with pytest.raises(ValueError, match=r"roles\.LINKS.*echo"):
        await mesh.open("a").__aenter__()


async def test_a_client_is_told_of_owners_alone_and_nobody_is_told_of_it(mesh):
    a, o, w, c, other = await one_of_each(mesh, ["o", "w", "c", "c2"])
    await a.registry.state_that(Statement("key", "1", b"digest"), "")
    await anyio.sleep(2)
    known = {name: set(state.roster.members) for name, state in mesh.states.items()}
    assert (known["c"], known["w"]) == ({a.id, o.id, c.id}, {a.id, o.id, w.id})
    assert known["o"] == {a.id, o.id, w.id, c.id, other.id}
    assert [bool(mesh.states[name].roster.facts("key")) for name in "owc"] == [True, False, False]
    assert set(c.discovery._members) == set(c.peers()) == {a.id, o.id}
    assert not any(peer.rtts or peer.rates or peer.rate for peer in c.peers().values())
    for name in "aow":
        assert c.id not in {*mesh.nodes[name].discovery._members, *mesh.states[name].node.members}


@pytest.mark.parametrize("name", "wc")
async def test_only_an_owner_s_word_on_others_is_taken(mesh, name):
    a, o, node = await one_of_each(mesh, "o" + name)
    state, before = mesh.states[name], dict(a.discovery._members)
    lies = {o.id: ("memory://trap:1",), "ff": ("memory://trap:2",), node.id: state.node.addresses}
    channel = node._contacts[a.id]._channel
    await channel.send(Beat(b"models", {o.id: 1.0}, lies, route="memory://trap:3"))
    await anyio.sleep(0.011)
    assert a.discovery._members == before
    heard = a.peers()[node.id]
    assert (heard.advert, heard.rtts) == ((b"", {}) if name == "c" else (b"models", {o.id: 1.0}))

    roster = mesh.states["a"].roster
    for says in roster.removal_of(bytes.fromhex(o.id)), Statement("key", "1", b"mine"):
        await anyio.sleep(2)
        await node._contacts[a.id]._channel.send(Beat(news=Bundle(records=(state.signed(says),))))
    await anyio.sleep(2)
    assert mesh.states["a"].roster is roster
    with pytest.raises(UsageError, match="cannot remove"):
        await node.registry.remove("o")
    with pytest.raises(UsageError, match="cannot add a key"):
        await node.registry.state_that(Statement("key", "1", b""), "add a key")


@pytest.mark.parametrize("name", "wc")
async def test_no_other_role_can_sign_an_invitation_or_change_its_own(mesh, name):
    a, _ = await one_of_each(mesh, name)
    state, ticket = mesh.states[name], parse_token(mesh.token("a", role=ROLES[name])).ticket
    offer = replace(ticket.invitation.offer, terms=Terms())
    forged = [
        Invitation.signed(state.node.key, replace(offer, issuer=state.grant.id)),
        replace(ticket.invitation, text=msgspec.msgpack.encode(offer)),
        Invitation.signed(ticket.seed, Offer(public_key(ticket.seed))),
    ]
    for number, invitation in enumerate(forged):
        await mesh.start(f"x{number}", join=Token(ticket).encode(), peer=())
        mesh.states[f"x{number}"].grant = Ticket(ticket.mesh, invitation, ticket.seed).grant(
            mesh.states[f"x{number}"].node.key
        )
        mesh.nodes[f"x{number}"].discovery._seek(["memory://a:9338"])
    await mesh.start("thief", join=Token(ticket).encode())
    mesh.states["thief"].grant = mesh.states["a"].grant
    mesh.nodes["thief"].discovery._seek(["memory://a:9338"])
    await anyio.sleep(3)
    assert mesh.seen_by("a") == name
    assert len(a.registry.members()) == 2


def test_a_worker_s_advert_claims_no_model_name_or_impossible_figure():
    lent = {"own": Lease("m", True, 1, ()), "given": Lease("m", False, 1, ())}
    advert = Advert(name="boss", ram=9, speed=2, lent=lent, models={"m": Entry(Why.CONFIGURED)})

    def read(role, **changes):
        return view._decoded(msgspec.msgpack.encode(replace(advert, **changes)), role, "w")

    assert read(Role.OWNER) == advert
    assert read(Role.WORKER) == Advert(name="w", ram=9, speed=2, lent={"given": lent["given"]})
    assert read(Role.CLIENT) is None
    assert set(Advert.__struct_fields__) - roles.WORKER_ADVERT == {
        "name",
        "models",
        "presets",
        "asks_for_disks",
    }
    for figure in math.nan, math.inf, -1.0, 1e-300:
        assert read(Role.WORKER, speed=figure) is None


async def test_a_client_cannot_make_a_node_check_signatures_without_end(mesh, monkeypatch):
    await mesh.start("a")
    ticket, checked = parse_token(mesh.token("a", role=Role.CLIENT)).ticket, []
    own, *others = (ticket.grant(bytes([number]) * 32) for number in range(20))
    monkeypatch.setattr(grants, "is_signed", lambda *signed: not checked.append(signed))
    async with listen(mesh.network.spec("x"), lambda: ticket.mesh.door, key=bytes(32)) as x:
        channel = Channel(await x.connect("memory://a:9338"), Proof)
        for message in Greeting(), Proof(own, Bundle(tuple(others))):
            await channel.send(message)
        await channel.receive()
    assert len(checked) == 2


async def test_a_client_has_only_so_many_links_and_bytes_and_they_come_back(mesh, monkeypatch):
    monkeypatch.setattr(linker, "MOST_LINKS", 5)
    monkeypatch.setattr(allowance, "CLIENT_BYTES", 3 * allowance.LONGEST)
    a, c = await one_of_each(mesh, "c")

    async def passes(message):
        links.append(link := await c.connect(a.id, "call"))
        with suppress(LinkError):
            await link.send(message)
            return await link.receive() is message

    long, too_long = bytes(allowance.LONGEST), bytes(allowance.LONGEST + 1)
    for _ in range(2):
        links, messages = [], (too_long, long, long, long, long, b"", b"", b"")
        assert [bool(await passes(each)) for each in messages] == [0, 1, 1, 1, 0, 1, 1, 0]
        for link in links:
            await link.aclose()
        await anyio.sleep(0.1)
    await c._contacts[a.id]._channel.send(Beat(bytes(20_000)))
    with anyio.fail_after(0.1):
        await a.lost(c.id)


async def test_those_who_have_only_the_transports_secret_get_nothing_and_hold_little(
    mesh, monkeypatch
):
    monkeypatch.setattr(allowance, "MOST_STRANGERS", 2)
    a, _ = await mesh.form("ab")
    await anyio.sleep(2)
    async with listen(mesh.network.spec("x"), mesh.states["a"].secret) as x:
        for message in *map(Greeting, PURPOSES), Greeting(answers=0):
            await Channel(link := await x.connect("memory://a:9338"), Greeting).send(message)
            with pytest.raises(LinkError):
                await link.receive()
        assert not a.allowance.has_room(link.other, allowance.STRANGER_BYTES + 1)
        for _ in range(9):
            await x.connect("memory://a:9338")
        await anyio.sleep(0.1)
        assert len(a.allowance._waiting) == 2
        await mesh.start("c", join=mesh.token("b"))
        await mesh.until_whole("abc")
