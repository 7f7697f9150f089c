import json
import socket

import pytest

from stagemesh.cli import flags
from stagemesh.placement.lock import parse_lock
from stagemesh.runtime.plugins import Plugins
from stagemesh.testing import FakeBackend
from stagemesh.testing.network import Network


@pytest.fixture
def nobody(monkeypatch, tmp_path):
    """Stands for the default URL, with no node there. The only backend is the fake."""
    transports = {"tcp": Network(name="tcp").spec("here")}
    plugins = Plugins(transports=transports, backends=[FakeBackend(tmp_path / "source")])
    monkeypatch.setattr(flags, "load_plugins", lambda tables: plugins)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        monkeypatch.setattr("stagemesh.cli.plan.DEFAULT_URL", url)
        monkeypatch.setenv("MESH_URL", url)
        yield url


def test_with_no_node_it_plans_for_this_machine(mesh, nobody):
    ended = mesh("plan", "fake", "--ctx-size", 100)
    assert "this machine alone" in ended.err
    assert "--ctx-size 100" in ended.out
    assert "0 to 7" in ended.out
    assert "stays on one node" in ended.out


def test_it_says_how_much_memory_is_missing(mesh, nobody, monkeypatch):
    monkeypatch.setenv("MESH_MAX_MEMORY", "4K")
    ended = mesh("plan", "fake")
    assert (ended.code, "5.4 KiB more memory" in ended.err) == (2, True)


def test_a_lock_needs_a_running_mesh(mesh, nobody):
    ended = mesh("plan", "fake", "--lock")
    assert (ended.code, ended.out, "No node answers" in ended.err) == (2, "", True)


def test_a_running_split_is_shown_and_can_be_locked(mesh, split, smol):
    shown = json.loads(mesh("plan", smol, "--url", split.url, "--json").out)
    lock = parse_lock(mesh("plan", smol, "--url", split.url, "--lock").out, "its output")
    (model,) = split.status()["models"]
    assert shown["running"]
    assert lock.manifest_sha256 == model["manifest_sha256"]
    assert [(s.node, s.layer_end) for s in lock.stages] == [
        (stage["node"], stage["layer_end"]) for stage in model["stages"]
    ]
    other = json.loads(mesh("plan", smol, "--url", split.url, "--json", "--ctx-size", 64).out)
    assert (other["running"], other["ctx_size"]) == (False, 64)


@pytest.fixture
def described(mesh, monkeypatch, tmp_path):
    """Plans a fake model that divides, and takes a machine 12 ms a token, for two of them."""
    plugins = Plugins(backends=[FakeBackend(tmp_path / "source", layer_bytes=1050, divides=True)])
    monkeypatch.setattr(flags, "load_plugins", lambda tables: plugins)

    def ask(links, *more, last=""):
        machine = '[[machines]]\nname = "{}"\nram = "1G"\nram_gb_s = 0.001\n'
        text = f"{links}\n{machine.format('a')}{machine.format('b')}{last}"
        (tmp_path / "machines.toml").write_text(text)
        return mesh("plan", "fake", "--machines", tmp_path / "machines.toml", *more)

    return ask


def test_described_machines_share_a_stage_across_a_cable(described):
    shown = json.loads(described("rtt_ms = 0.2", "--json").out)
    (stage,) = shown["stages"]
    assert (stage["node"], stage["nodes"], stage["shares"]) == ("a", ["a", "b"], [0.5, 0.5])
    assert shown["tokens_per_second"] == pytest.approx(1 / (0.006 + 10 * 0.000125), rel=0.001)
    text = described("rtt_ms = 0.2").out
    assert text.count("50%") == 2
    assert "12.0 ms on a alone" in text


@pytest.mark.parametrize(
    ("links", "last", "said"),
    [("", "", "of unknown speed"), ("rtt_ms = 0.2", "wifi = true", "is Wi-Fi")],
)
def test_no_stage_is_shared_across_a_doubtful_link_unless_asked(described, links, last, said):
    text = described(links, last=last).out
    assert "stays on one node" in text
    assert said in text
    assert "Cables of 2,500 Mbit and 0.2 ms would give about 137.9 tokens a second, on 2" in text
    assert described(links, "--split-mode", "tensor", last=last).out.count("50%") == 2
