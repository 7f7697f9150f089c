"""What was written against the release 5a278b5, or by it, still works.

That release wrote every file in `5a278b5/` but the model, the config and the plugin, while two of
its nodes served one chat. Never change them. Their key and secret belong to no mesh that runs.
"""

import json
import shutil
from pathlib import Path

import pytest

from lab import install_plugin
from released.surface import surface
from stagemesh.runtime.answering.traces import read_trace
from stagemesh.runtime.peers.state import open_state
from stagemesh.runtime.peers.token import parse_token
from stagemesh.runtime.weights.store import ModelStore

RELEASE = Path(__file__).with_name("5a278b5")


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "released")


def breaks(then, now):
    for name, was in then.items():
        if name not in now:
            yield f"{name} has gone"
        elif isinstance(was, list):
            old, new = (
                {key: (at, *rest) for at, (key, *rest) in enumerate(s)} for s in (was, now[name])
            )
            for key, (at, positional, required) in old.items():
                if key not in new or new[key][2] > required:
                    yield f"{name} has lost {key}, or its default"
                elif positional and new[key][:2] != (at, True):
                    yield f"{name} has moved {key}"
            yield from (f"{name} now needs {key}" for key in new.keys() - old if new[key][2])
            if then.get(name.partition(".")[0]) == "protocol" and name[:6] != "Hooks.":
                yield from (f"plugins' {name} lacks {key}" for key in new.keys() - old)
    for name in now.keys() - then.keys():
        # A plugin implements these, unlike the hooks and what the node hands to it.
        owner = name.partition(".")[0]
        if then.get(owner) == "protocol" and owner not in ("Hooks", "Mesh", "Store", "LocalModel"):
            yield f"plugins lack {name}"


@pytest.mark.parametrize("release", ["5a278b5", "a92cca6"])
def test_every_export_argument_hook_flag_key_and_route_is_still_there(release):
    then = json.loads((RELEASE.with_name(release) / "surface.json").read_text())
    assert list(breaks(then, surface())) == []


def test_each_kind_of_break_is_noticed():
    then = {"gone": "value", "f": [["a", True, True], ["b", True, False]], "P": "protocol"}
    now = {"f": [["c", True, True], ["a", True, True]], "P": "protocol", "P.more": []}
    assert sorted(breaks(then, now)) == [
        "f has lost b, or its default",
        "f has moved a",
        "f now needs c",
        "gone has gone",
        "plugins lack P.more",
    ]


def test_a_state_folder_keeps_its_key_mesh_and_members_and_its_token_still_admits(files):
    token = parse_token((files / "token").read_text())
    with open_state(files / "state") as state:
        assert state.id == "18499222ffc468725bf052b9da8f2fa6946be0d8d75db4a3cc8c66d13ffdc0ff"
        assert list(state.node.members.values()) == [("tcp://127.0.0.1:30313",)]
        assert parse_token(state.token()) == token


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
