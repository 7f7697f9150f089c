import pytest

from stagemesh import Limits, UsageError
from stagemesh.runtime.peers.inviting import following, invite
from stagemesh.runtime.peers.roster import Bar
from stagemesh.runtime.peers.state import State, open_state, read_state
from stagemesh.runtime.peers.token import parse_token


@pytest.fixture
def running(tmp_path):
    with open_state(tmp_path / "state") as state:
        other = parse_token(invite(state)).ticket.grant(b"b" * 32)
        state.roster = state.roster.plus([other])
        state.keep_roster()
        state.remember(
            ports={"tcp": 1, "quic": 1},
            addresses=("tcp://a:1", "quic://aa@a:1"),
            members={other.node.hex(): ("tcp://b:1",), "cc": ("tcp://no-owner:1",)},
        )
        yield state


def test_the_token_is_alone_on_standard_output_and_names_other_owners(mesh, running):
    code, out, err = mesh("invite")
    assert (code, out.count("\n"), err, parse_token(out).mesh) == (0, 1, "", running.mesh)
    assert parse_token(out).addresses == ("tcp://a:1", "quic://aa@a:1", "tcp://b:1")
    assert parse_token(out).ticket.invitation.offer.terms.role == "owner"


def test_a_token_has_its_terms_and_its_holder_cannot_invite(mesh, running):
    flags = (
        "--role client --expires 2h --uses 3 --parallel 2 --tokens-per-day 9 --model x --model y"
    )
    token = mesh("invite", *flags.split()).out
    offer = parse_token(token).ticket.invitation.offer
    assert (offer.terms.role, offer.terms.uses) == ("client", 3)
    assert offer.terms.expires - offer.at == pytest.approx(7200, abs=60)
    assert offer.terms.limits == Limits(parallel=2, tokens_per_day=9, models=("x", "y"))
    with following(token, client := State()), pytest.raises(UsageError, match="is a client"):
        invite(client)


def test_a_token_can_be_narrowed_to_one_transport(mesh, running):
    token = parse_token(mesh("invite", "--transport", "quic").out)
    assert (token.transports, token.addresses) == (("quic",), ("quic://aa@a:1",))


def test_rotate_voids_older_tokens_and_keeps_the_members(mesh, running):
    tokens = [mesh("invite", *flags).out for flags in ([], ["--rotate"], ["--rotate"], [])]
    grants = [parse_token(token).ticket.grant(b"n" * 32) for token in tokens]
    roster = read_state(running.folder).roster
    assert roster.members == running.roster.members
    assert list(map(roster.plus(grants).bar, grants)) == [Bar.VOID, Bar.VOID, None, None]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--role king", "king"),
        ("--uses 0", "--uses is 0"),
        ("--expires 0", "above 0"),
        ("--expires=-5m", "above 0"),
        ("--expires soon", "such as 90s"),
        ("--role worker --parallel 1 --rotate", "Only a client has limits"),
        ("--role client --model " + "x" * 257, "out of range"),
        ("--new --role client", "first owners"),
    ],
)
def test_terms_that_cannot_hold_are_refused(mesh, running, flags, cause):
    code, out, err = mesh("invite", *flags.split())
    assert (code, out, cause in err) == (2, "", True)
    assert not read_state(running.folder).roster.removals


def test_a_node_that_is_still_starting_gives_no_token_that_leads_nowhere(mesh, tmp_path):
    with open_state(tmp_path / "state"):
        code, out, err = mesh("invite")
    assert (code, out) == (2, "")
    assert "not listening yet" in err


def test_new_needs_no_node_and_writes_nothing(mesh, tmp_path):
    first, second = (parse_token(mesh("invite", "--new", "--transport", "quic").out) for _ in "12")
    assert (first.transports, first.addresses) == (("quic",), ())
    assert first.admits.secret != second.admits.secret
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [((), "No node has run"), (["--rotate"], "No node has run"), (["--new", "--rotate"], "one")],
)
def test_a_mistake_exits_2(mesh, flags, cause):
    code, out, err = mesh("invite", *flags)
    assert (code, out) == (2, "")
    assert cause in err
