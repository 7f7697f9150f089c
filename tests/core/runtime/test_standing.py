"""Joining by invitation, and being removed."""

import shutil
from contextlib import suppress
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from core.runtime.test_membership import mesh, round_trip  # noqa: F401
from stagemesh import LinkError, RequestError, Role, UsageError
from stagemesh.runtime.peers import admission, inviting
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.contact import Greeting, Hello
from stagemesh.runtime.peers.grants import Invitation, Joined, Statement
from stagemesh.runtime.peers.state import State, read_state
from stagemesh.runtime.peers.token import MeshSecret, Token, parse_token
from stagemesh.testing.network import carrier
from stagemesh.testing.transport_suite import listen

# ruff: noqa: F811
pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]
RELEASED = Path(__file__).parents[2] / "released/a92cca6"


async def is_refused(mesh, name, token, cause, **flags):
    with pytest.raises(UsageError, match=f"Cannot join: .*{cause}"):
        async with mesh.open(name, join=token, **flags):
            await anyio.sleep(10)
    return True


def aimed(token, *hosts):
    addresses = tuple(f"memory://{host}:9338" for host in hosts)
    return replace(parse_token(token), addresses=addresses).encode()


def listed(mesh, name):
    return "".join(sorted(each.name for each in mesh.nodes[name].registry.members()))


async def test_an_invitation_expires_for_newcomers_and_not_for_those_who_came(mesh):
    await mesh.form("ab")
    await mesh.stop("b")
    token = aimed(mesh.token("a", role=Role.WORKER, expires=mesh.clock() + 5), "a", "b")
    await mesh.start("w", join=token)
    await anyio.sleep(6)
    assert await is_refused(mesh, "x", token, "has expired")
    for name in "aw":
        await mesh.stop(name)
    await mesh.start("b")  # which never saw it join
    await mesh.start("w", join=token)
    await mesh.until_whole("bw")


async def test_the_holder_of_an_expired_invitation_cannot_say_that_it_came_in_time(mesh):
    await mesh.start("a")
    token = mesh.token("a", expires=mesh.clock() + 1)
    late = mesh.states["x"] = State(b"x" * 32)
    late.clock = mesh.clock
    with inviting.following(token, late):
        late.roster = mesh.states["a"].roster.plus(
            [late.grant], [late.signed(Joined(late.grant.id, late.grant.node, "x"))]
        )
    await anyio.sleep(2)
    assert await is_refused(mesh, "x", token, "has expired")


async def test_uses_are_counted_with_the_inviter_down_and_across_a_partition(mesh):
    await mesh.form("abc")
    token = mesh.token("a", role=Role.CLIENT, uses=2)
    await mesh.stop("a")
    await mesh.start("x", join=token)
    await anyio.sleep(2)
    for pair in "bc", "yc", "zb":
        mesh.network.cut(*pair)
    for name in "yz":
        await mesh.start(name, join=token)
        await anyio.sleep(1)
    assert (listed(mesh, "b"), listed(mesh, "c")) == ("abcxy", "abcxz")
    mesh.network.heal("b", "c")
    await anyio.sleep(3)
    assert (listed(mesh, "b"), listed(mesh, "c"), mesh.seen_by("z")) == ("abcxy", "abcxy", "")
    assert await is_refused(mesh, "late", token, "used up")
    await mesh.stop("z")
    await mesh.start("z", join=mesh.token("c", role=Role.CLIENT, uses=1))
    await anyio.sleep(2)
    assert listed(mesh, "b") == "abcxyz"


async def test_a_client_whose_term_ends_is_dropped_and_forgotten(mesh, monkeypatch):
    monkeypatch.setattr(admission, "MOST_MEMBERS", 1)
    await mesh.start("a")
    before = mesh.states["a"].roster.records
    await mesh.start("c", join=mesh.token("a", role=Role.CLIENT, ends=mesh.clock() + 5))
    await anyio.sleep(1)
    await mesh.start("d", join=mesh.token("a", role=Role.CLIENT, ends=mesh.clock() + 14))
    for seconds, seen in (3, "c"), (8, "d"), (5, ""):
        await anyio.sleep(seconds)
        assert mesh.seen_by("a") == seen
    assert mesh.states["a"].roster.records == before


async def test_a_removal_ends_links_and_wires_and_reaches_those_who_were_away(mesh):
    a, b, _ = await mesh.form("abc")
    token = mesh.token("a", role=Role.WORKER)
    for name in "vw":
        w = await mesh.start(name, join=token)
    unused = mesh.token("a", role=Role.WORKER)
    await mesh.until_whole("abcvw")
    link, wire = await round_trip(w, b), await w.wire(await w.connect(b.id, "wire"))
    await mesh.stop("c")
    await a.registry.remove("w")
    for each in link, carrier(wire):
        with pytest.raises(LinkError), anyio.fail_after(0.02):
            await each.receive()
    for name in "ab":
        await mesh.stop(name)
    await mesh.start("c")  # only a worker is there to tell it
    await anyio.sleep(5)
    assert (mesh.seen_by("c"), mesh.seen_by("w")) == ("v", "")
    assert not any(w.id in mesh.states[name].node.members for name in "abcv")
    assert await is_refused(mesh, "x", aimed(token, "c"), "void")
    await mesh.start("y", join=aimed(unused, "c"))
    await mesh.until_whole("cvy")


async def test_a_removed_owner_comes_back_with_nothing_and_those_it_invited_stay(mesh):
    founding = Token(MeshSecret.new(), addresses=("memory://m:9338",)).encode()
    for name in "ma":
        await mesh.start(name, join=founding)
    await mesh.start("b", join=(used := mesh.token("m", uses=2)))
    await mesh.until_whole("abm")
    await mesh.start("c", join=mesh.token("b", role=Role.WORKER))
    await mesh.until_whole("abcm")
    thief = mesh.states["m"]
    await mesh.nodes["m"].registry.state_that(Statement("key", "early", b""), "")
    kept = [founding, used, mesh.token("a"), mesh.token("m")]
    for name in "bc":
        await mesh.stop(name)

    await mesh.nodes["a"].registry.remove("m")
    await mesh.nodes["m"].registry.state_that(Statement("key", "late", b""), "")
    kept.append(mesh.token("m"))
    ticket = parse_token(kept[-1]).ticket
    offer = replace(ticket.invitation.offer, after=tuple(mesh.states["a"].roster.removals))
    kept.append(
        Token(replace(ticket, invitation=Invitation.signed(thief.node.key, offer))).encode()
    )
    for number, token in enumerate(kept):
        assert await is_refused(mesh, f"x{number}", aimed(token, "a"), "void")

    # A member that has not heard yet lets in a new key, and takes the removed owner's records.
    mesh.network.cut("a", "b")
    await mesh.start("b", join=used)
    await mesh.start("s", join=aimed(kept[3], "m"))
    await mesh.until_whole("bms")
    mesh.network.heal("a", "b")
    await mesh.start("c")
    await mesh.start("n", join=aimed(mesh.token("a"), "s", "a"))
    await anyio.sleep(8)
    await mesh.until_whole("abcn", seconds=0)
    for name in "abn":
        facts = mesh.states[name].roster.facts("key")
        assert (listed(mesh, name), list(facts), facts["early"].orphaned) == (
            "abcn",
            ["early"],
            True,
        )


async def test_what_a_removed_owner_signs_is_not_taken_from_a_client(mesh):
    a, _, m = await mesh.form("abm")
    await mesh.start("c", join=mesh.token("a", role=Role.CLIENT))
    await anyio.sleep(1)
    await mesh.stop("c")
    await a.registry.remove("m")
    await m.registry.remove("b")
    mesh.states["c"].roster = mesh.states["m"].roster.plus(records=a._state.roster.records.values())
    await mesh.start("c")
    await anyio.sleep(3)
    assert mesh.seen_by("a") == "bc"


async def test_two_owners_that_remove_each_other_are_both_out_until_invited_again(mesh):
    a, b, *_ = await mesh.form("abcd")
    pairs = "ab", "ad", "cb", "cd"
    for pair in pairs:
        mesh.network.cut(*pair)
    await anyio.sleep(8)
    await a.registry.remove("b")
    await b.registry.remove("a")
    for pair in pairs:
        mesh.network.heal(*pair)
    await anyio.sleep(8)
    assert [mesh.seen_by(name) for name in "abcd"] == ["", "", "d", "c"]
    await mesh.stop("a")
    await mesh.start("a", join=mesh.token("d"))
    await mesh.until_whole("acd")
    assert mesh.nodes["a"].id != a.id


async def test_two_removals_of_one_owner_spare_whoever_was_invited_after_either(mesh):
    a, b, _ = await mesh.form("abm")
    for pair in "ab", "nb":
        mesh.network.cut(*pair)
    await anyio.sleep(8)
    for node in a, b:
        await node.registry.remove("m")
    await mesh.start("n", join=mesh.token("a"))
    await mesh.until_whole("an")
    for pair in "ab", "nb":
        mesh.network.heal(*pair)
    await mesh.until_whole("abn")


async def test_a_withdrawn_fact_stays_withdrawn_in_any_order(mesh):
    a, b = await mesh.form("ab")
    await a.registry.state_that(Statement("key", "1", None), "")
    for subject in "12":
        await b.registry.state_that(Statement("key", subject, b"digest"), "")
    assert [list(state.roster.facts("key")) for state in mesh.states.values()] == [["2"], ["2"]]


async def test_a_name_must_mean_one_other_member(mesh):
    a, b = await mesh.form("ab")
    mesh.states["first b"] = mesh.states.pop("b")
    mesh.states["b"] = State()
    await mesh.start("b", host="elsewhere", join=mesh.token("a", role=Role.CLIENT))
    await anyio.sleep(1)
    for name, cause in ("b", "2 members answer"), ("a", "is this node"), (b.id[:7], "No member"):
        with pytest.raises((UsageError, RequestError), match=cause):
            await a.registry.remove(name)
    assert (await a.registry.remove(b.id[:8].upper())).id == b.id


async def test_a_later_token_changes_a_role_and_an_earlier_or_spent_one_does_not(mesh):
    await mesh.start("a")
    first = mesh.token("a", role=Role.WORKER)
    await anyio.sleep(1)
    later = mesh.token("a")
    for token, role in (first, "worker"), (later, "owner"), (first, "owner"):
        await mesh.start("b", join=token)
        await mesh.until_whole("ab")
        assert mesh.nodes["a"].standing(mesh.states["b"].id).role == role
        await mesh.stop("b")
    spent = mesh.token("a", role=Role.WORKER, expires=mesh.clock())
    assert await is_refused(mesh, "b", spent, "expired")
    assert mesh.states["b"].role == "owner"


async def test_a_released_mesh_is_upgraded_one_node_at_a_time(mesh, tmp_path):
    """The older node is played by hand. `.ci/long upgrade` runs the real one."""
    token = parse_token((RELEASED / "token").read_text())
    token = replace(token, transports=(), addresses=("memory://b:9338",))
    for name, folder in ("a", "head-state"), ("b", "worker-state"):
        state = read_state(shutil.copytree(RELEASED / folder, tmp_path / name))
        members = dict.fromkeys(state.node.members, ("memory://b:9338",))
        state.node, state.folder = replace(state.node, ports={}, members=members), None
        mesh.states[name] = state
    key, spec = mesh.states["b"].node.key, mesh.network.spec("b")
    async with listen(spec, lambda: token.admits.secret, key=key, bind_port=9338) as older:
        a = await mesh.start("a")
        link = await older.accept()
        await Channel(link, Greeting).receive()
        with suppress(LinkError):
            await Channel(link, Hello).send(Hello("b", "0.2.0", 3, b""))
        assert (await Channel(link, Hello).receive()).protocol > 3
        await anyio.sleep(1)
        assert a.refused()[mesh.states["b"].id].hello.problem.endswith("Upgrade b.")

    await mesh.start("m", join=aimed(token.encode(), "a"))
    await mesh.until_whole("am")
    await a.registry.remove("m")
    await mesh.start("b", join=token.encode())
    await mesh.until_whole("ab")
    assert await is_refused(mesh, "x", token.encode(), "void")
    assert [each.role for each in a.registry.members()] == ["owner", "owner"]
