"""What was written against the release 5a278b5, or by it, still works.

That release wrote every file in `5a278b5/` but the model, the config and the plugin, while two of
its nodes served one chat. Never change them. Their key and secret belong to no mesh that runs.
"""

import json
import shutil
from pathlib import Path

import pytest

from harness.lab import install_plugin
from stagemesh.runtime.peers.inviting import invite
from stagemesh.runtime.peers.state import open_state
from stagemesh.runtime.peers.token import parse_token
from stagemesh.runtime.replay.traces import read_trace
from stagemesh.runtime.weights.store import ModelStore

RELEASE = Path(__file__).with_name("5a278b5")


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "released")


def test_a_state_folder_keeps_its_key_mesh_and_members_and_its_token_still_admits(files):
    token = parse_token((files / "token").read_text())
    with open_state(files / "state") as state:
        assert state.id == "18499222ffc468725bf052b9da8f2fa6946be0d8d75db4a3cc8c66d13ffdc0ff"
        assert list(state.node.members.values()) == [("tcp://127.0.0.1:30313",)]
        assert (state.mesh, state.role) == (token.mesh, "owner")
        assert state.roster.members.keys() == {state.id, *state.node.members}
        assert parse_token(invite(state)).addresses == token.addresses


def test_a_store_keeps_its_models_and_what_backends_made(files):
    store = ModelStore(files / "head-store")
    assert store.find("https://example.org/made-by-a-backend").read_text() == "kept\n"
    (record,) = store.records
    locked = json.loads((files / "lock.json").read_text())["manifest_sha256"]
    assert (record.id, record.model.manifest.sha256) == ("tiny", locked)


def test_its_config_lock_stores_and_plugin_give_the_answer_in_its_trace(lab, files):
    ((_, recorded),) = read_trace(files / "trace.jsonl")
    question, answer = (message.content for message in recorded.chat.messages)
    plugin = (files / "stagemesh_example.py").read_text()
    install_plugin(files, "stagemesh_example", plugin, "example = stagemesh_example")
    blobs = {path: path.stat().st_ino for path in (files / "worker-store/peers").iterdir()}

    flags = ("--config", files / "mesh.toml", "--split-topology-lock", files / "lock.json")
    env = {"PYTHONPATH": str(files)}
    head = lab.node("a", *flags, "--cache-dir", files / "head-store", env=env)
    lab.node("b", "--join", head.token(), "--cache-dir", files / "worker-store")
    reply = head.wait().chat(question, max_tokens=100)
    assert reply["choices"][0]["message"]["content"].startswith(answer)
    assert reply["timings"]["speculative_strategy"] == "example"
    assert reply["timings"]["draft_n_accepted"]
    assert {path: path.stat().st_ino for path in blobs} == blobs
    assert "Fetching" not in lab.nodes[1].log()
