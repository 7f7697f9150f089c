import pytest

from stagemesh.runtime.peers.state import open_state
from stagemesh.runtime.peers.token import parse_token


@pytest.fixture
def running(tmp_path):
    with open_state(tmp_path / "state") as state:
        state.remember(
            ports={"tcp": 1, "quic": 1},
            addresses=("tcp://a:1", "quic://aa@a:1"),
            members={"b": ("tcp://b:1",)},
        )
        yield state


def test_the_token_is_alone_on_standard_output_and_names_other_members(mesh, running):
    assert mesh("invite") == (0, running.token() + "\n", "")
    assert parse_token(running.token()).addresses == ("tcp://a:1", "quic://aa@a:1", "tcp://b:1")


def test_a_token_can_be_narrowed_to_one_transport(mesh, running):
    token = parse_token(mesh("invite", "--transport", "quic").out)
    assert (token.transports, token.addresses) == (("quic",), ("quic://aa@a:1",))


def test_rotate_changes_the_running_node_s_secret(mesh, running):
    old = running.mesh
    new = parse_token(mesh("invite", "--rotate").out).mesh
    assert running.mesh == new
    assert (new.id, new.serial) == (old.id, 1)
    assert new.secret != old.secret


def test_a_node_that_is_still_starting_gives_no_token_that_leads_nowhere(mesh, tmp_path):
    with open_state(tmp_path / "state"):
        code, out, err = mesh("invite")
    assert (code, out) == (2, "")
    assert "not listening yet" in err


def test_new_needs_no_node_and_writes_nothing(mesh, tmp_path):
    first, second = (parse_token(mesh("invite", "--new", "--transport", "quic").out) for _ in "12")
    assert (first.transports, first.addresses) == (("quic",), ())
    assert first.mesh.secret != second.mesh.secret
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [((), "No node has run"), (["--rotate"], "No node has run"), (["--new", "--rotate"], "one")],
)
def test_a_mistake_exits_2(mesh, flags, cause):
    code, out, err = mesh("invite", *flags)
    assert (code, out) == (2, "")
    assert cause in err
