import json
import socket
from types import SimpleNamespace

import pytest

from stagemesh.cli import doctor
from stagemesh.cli.trial.node import free_port
from stagemesh.runtime.models import drafters
from stagemesh.runtime.peers.state import open_state
from stagemesh.runtime.peers.token import MeshSecret, Token, parse_token
from stagemesh.runtime.weights.records import Record
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.testing import FakeBackend


@pytest.fixture
def examine(mesh):
    def examine(*flags, port=0, bind_port=0):
        ports = "--port", port, "--bind-port", bind_port
        ended = mesh("doctor", "--json", "--bind-ip", "127.0.0.1", *ports, *flags)
        findings = {(each["topic"], each["state"]): each["text"] for each in json.loads(ended.out)}
        return ended.code, findings

    return examine


def test_it_shows_the_machine_and_warns_of_what_would_be_slow(examine, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "GPU_DRIVERS", {str(tmp_path): "cuda"})
    code, findings = examine("--max-memory", "900T")
    assert code == 0
    assert "CPU" in findings["device", "ok"]
    assert "STAGEMESH_BACKEND=cuda" in findings["device", "warning"]
    assert "--max-memory" in findings["memory", "warning"]
    assert "--advertise" in findings["address", "warning"]


def test_each_problem_is_reported_with_its_fix(examine, tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = "--device", "CUDA7", "--cache-dir", tmp_path / "file"
        code, findings = examine(
            *flags, "--peer", f"127.0.0.1:{free_port()}", port=busy.getsockname()[1]
        )
    assert code == 1
    assert "CUDA7" in findings["devices", "problem"]
    assert "--cache-dir" in findings["store", "problem"]
    assert "--port" in findings["API port", "problem"]
    assert "firewall" in findings["peers", "problem"]


def test_it_checks_the_peer_port_that_a_node_would_take(examine, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        monkeypatch.setattr(doctor, "DEFAULT_PORT", port)
        assert "--bind-port" in examine(bind_port=port)[1]["peer port", "problem"]
        assert "Some port is free" in examine(bind_port=0)[1]["peer port", "ok"]


def test_binding_every_interface_tells_peers_their_addresses(mesh, monkeypatch):
    own = {socket.AF_INET: "192.0.2.7", socket.AF_INET6: "2001:db8::7"}
    found = [SimpleNamespace(family=family, address=address) for family, address in own.items()]
    monkeypatch.setattr(doctor.psutil, "net_if_addrs", lambda: {"eth0": found})
    ended = mesh("doctor", "--bind-ip", "0.0.0.0", "--port", 0, "--bind-port", 0, "--json")
    assert "Peers are told 192.0.2.7" in [each["text"] for each in json.loads(ended.out)]


def test_it_tells_a_good_token_from_another_meshs(examine, split):
    token = parse_token(split.token())
    assert "is of this mesh" in examine("--join", token.encode())[1]["peers", "ok"]
    code, findings = examine("--join", Token(MeshSecret.new(), (), token.addresses).encode())
    assert code == 1
    assert "another secret" in findings["peers", "warning"]


def test_a_node_that_was_shut_out_is_told_so(examine, tmp_path):
    with open_state(tmp_path / "removed") as state:
        state.remember(shut_out=True)
    assert "no longer admits" in examine("--state-dir", state.folder)[1]["peers", "problem"]


def test_the_ports_of_ones_own_node_are_no_problem(examine, lab, fake):
    node = lab.serve("fake", env=fake)
    code, findings = examine(
        "--state-dir", node.state_dir, port=node.port, bind_port=node.bind_port
    )
    assert code == 0
    assert "node is running" in findings["API port", "ok"]


def test_it_says_what_would_draft_for_each_stored_model(examine, monkeypatch, tmp_path):
    def store(name, layer_bytes):
        backend = FakeBackend(tmp_path, layer_bytes=layer_bytes)
        ModelStore(tmp_path / "cache").records.put(Record(name, name, backend.model()))

    monkeypatch.setattr(drafters, "WORTH_ADVICE", 10_000)
    store("large", 4000)
    assert "large: A draft model would speed up" in examine()[1]["drafts", "warning"]
    store("small", 200)
    assert examine()[1]["drafts", "ok"] == "large can draft with small"
