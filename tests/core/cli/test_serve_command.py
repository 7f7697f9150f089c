"""What `mesh serve` decides before a node runs."""

import math
import socket

import pytest

from stagemesh.config.settings import DEFAULT_MODEL
from stagemesh.runtime.http.server import listen
from stagemesh.runtime.peers.inviting import following
from stagemesh.runtime.peers.state import open_state
from stagemesh.runtime.peers.token import MeshSecret, Token


@pytest.fixture
def settings_of(mesh, monkeypatch):
    def serve(*flags):
        ran = []
        monkeypatch.setattr("stagemesh.cli.serve._run", lambda settings, _: ran.append(settings))
        ended = mesh("serve", *flags)
        return ran[0] if ran else ended.err

    return serve


def test_a_node_that_has_joined_once_serves_nothing_of_its_own(settings_of, tmp_path):
    with open_state(tmp_path / "state") as state:
        assert [each.model for each in settings_of().models] == [DEFAULT_MODEL]
        with following(Token(MeshSecret.new(), ("tcp",), ()).encode(), state):
            pass
    assert settings_of().models == ()


def test_a_service_link_gives_way_to_the_flag_or_is_named(settings_of, mesh, monkeypatch):
    monkeypatch.setenv("MESH_PORT", "tcp://10.0.0.5:9337")
    assert settings_of("--port", 1234).port == 1234
    assert "Kubernetes" in settings_of()
    assert mesh("models", "list").code == 0


def test_every_ipv6_address_means_every_ipv4_one_too(settings_of):
    with listen(settings_of("--host", "::", "--port", 0, "--no-auth")) as sock:
        socket.create_connection(("127.0.0.1", sock.getsockname()[1])).close()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0", 0), ("1H 30m", 5400), ("1.5h", 5400), ("-1", math.inf), ("Never", math.inf)],
)
def test_a_keep_alive_is_read_as_people_write_it(settings_of, text, seconds):
    assert settings_of(f"--keep-alive={text}").keep_alive == seconds
    assert "a time such as" in settings_of("--keep-alive", f"about {text}")


def test_an_alias_is_for_one_model_and_not_for_those_loaded_later(settings_of):
    settings = settings_of("--model", "a.gguf", "--alias", "x", "--alias", "*")
    assert (settings.models[0].alias, settings.defaults.alias) == (("x", "*"), ())
    assert "--alias is for one" in settings_of("--model", "a/a", "--model", "b/b", "--alias", "x")
