"""What the release a92cca6 stored still opens whole.

It wrote the files in `a92cca6/`, but for the config and the made-up checkpoint in the hub's cache.
Never change them. Their keys and secret belong to no mesh that runs. In /srv/lab, it did this:

- pulled `models/relative.gguf`, `/srv/lab/models/absolute.gguf`, a URL and `example/imported`;
- served one chat with `mesh.toml` on two nodes, each of which saved its prefix;
- served `models/unhashed.gguf`, with the size that is hashed at once set to 0;
- loaded `absolute` with settings, and gave the vector in `embedding.json`.

Every GGUF file but the imported one was a copy of `5a278b5/tiny.gguf`.
"""

import hashlib
import json
import os
import shutil
import socket
from pathlib import Path

import pytest

from stagemesh.cli.trial.node import free_port
from stagemesh.runtime.peers.state import open_state
from stagemesh.runtime.peers.token import parse_token
from stagemesh.runtime.replay.traces import read_trace

RELEASE = Path(__file__).with_name("a92cca6")
TINY = RELEASE.with_name("5a278b5") / "tiny.gguf"
WRITTEN_IN = b"/srv/lab"
OWN_FILES = {name: f"models/{name}.gguf" for name in ("relative", "absolute", "unhashed")}
OWN_FILES["tiny"] = "tiny.gguf"
GREEDY = " w26 w27 w28 w29"


@pytest.fixture
def files(tmp_path):
    """As if the release had run in this folder, which was then restored from a backup."""
    files = shutil.copytree(RELEASE, tmp_path / "released")
    (files / "models").mkdir()
    for name in OWN_FILES.values():
        shutil.copy(TINY, files / name)
    store = files / "head-store"
    for path in (*store.glob("files/*"), *store.glob("models/*"), files / "head-state/models.json"):
        if WRITTEN_IN in (content := path.read_bytes()):
            path.write_bytes(content := content.replace(WRITTEN_IN, bytes(files)))
            if path.parent.name == "files":
                seal = store / "seals" / path.name
                _, stamp = json.loads(seal.read_text())
                seal.write_text(json.dumps([hashlib.sha256(content).hexdigest(), stamp]))
    for record in store.glob("models/*"):
        for path, (_, written, _) in json.loads(record.read_text())["stamps"].items():
            os.utime(path, ns=(written, written))
    return files


@pytest.fixture
def start(lab, files):
    """Starts the `head` or the `worker` on its own folders, with nowhere to download from."""
    ports = {"head": free_port(), "worker": free_port()}
    for own, other in ("head", "worker"), ("worker", "head"):
        path = files / f"{own}-state/node.json"
        record = json.loads(path.read_text())
        record["members"] = {key: [f"tcp://127.0.0.1:{ports[other]}"] for key in record["members"]}
        path.write_text(json.dumps(record))

    def start(role, *flags):
        own = ("--state-dir", files / f"{role}-state", "--cache-dir", files / f"{role}-store")
        name = {"head": "a", "worker": "b"}[role]
        return lab.node(name, *own, "--bind-port", ports[role], *flags, env=offline)

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        offline = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(files / "hub-cache"),
            "http_proxy": f"http://127.0.0.1:{refusing.getsockname()[1]}",
            "no_proxy": "",
            "NO_PROXY": "",
        }
        yield start


def text(reply):
    return reply["choices"][0]["message"]["content"]


def test_state_folders_keep_their_keys_and_know_each_other_and_the_token_still_admits(files):
    token = parse_token((files / "token").read_text())
    with open_state(files / "head-state") as head, open_state(files / "worker-state") as worker:
        assert (list(head.node.members), list(worker.node.members)) == ([worker.id], [head.id])
        assert head.mesh == worker.mesh == token.mesh
        assert (head.node.invited, worker.node.invited) == (False, True)


def test_a_store_lists_every_model_with_its_files_and_finds_none_damaged(mesh, files):
    store = ("--cache-dir", files / "head-store", "--json")
    listed = {each["id"]: each for each in json.loads(mesh("models", "list", *store).out)["models"]}
    assert listed.keys() == {*OWN_FILES, "downloaded", "example/imported"}
    assert all(each["present"] for each in listed.values())
    for model, name in OWN_FILES.items():
        assert str(files / name) in listed[model]["files"]

    # Nothing can vouch for a restored file that was never hashed.
    verdict = json.loads(mesh("models", "verify", *store).out)
    assert {each["model"] for each in verdict["damaged"]} <= {"unhashed"}
    assert verdict["missing"] == []
    assert verdict["checked_bytes"] > 3 * TINY.stat().st_size

    worker = mesh("models", "verify", "--cache-dir", files / "worker-store", "--json")
    held = sum(path.stat().st_size for path in (RELEASE / "worker-store/peers").iterdir())
    assert (worker.code, json.loads(worker.out)["checked_bytes"]) == (0, held)


def test_a_load_comes_back_with_its_settings_and_every_stored_model_answers(
    start, files, monkeypatch, tmp_path
):
    (tmp_path / "models").mkdir()
    (tmp_path / OWN_FILES["relative"]).write_text("another folder's file of that name")
    monkeypatch.chdir(tmp_path)
    head = start("head", "--no-default-model").wait()
    (loaded,) = head.status()["models"]
    assert (loaded["id"], loaded["aliases"]) == ("absolute", ["small"])
    assert (loaded["ctx_size"], loaded["parallel"]) == (192, 3)
    assert loaded["speculative_strategy"] == "cache"
    for _ in range(2):  # its top_k is 1, and it has no prefix cache
        reply = head.chat(" w1", model="small", temperature=50, max_tokens=4)
        assert (text(reply), reply["timings"]["cache_n"]) == (GREEDY, 0)

    for model in ("relative", "unhashed", "downloaded"):
        reply = head.chat(" w1", model=model, max_tokens=4)
        assert (reply["model"], text(reply)) == (model, GREEDY)
    then = json.loads((files / "embedding.json").read_text())
    body = {"model": "example/imported", "input": then["input"]}
    (now,) = head.http("POST", "/v1/embeddings", json=body).raise_for_status().json()["data"]
    assert now["embedding"] == pytest.approx(then["embedding"], abs=0.01)
    assert "damaged" not in head.log()
    assert "have changed" not in head.log()


def test_a_relative_path_whose_file_has_gone_is_not_taken_for_another(
    lab, files, monkeypatch, tmp_path
):
    (tmp_path / "models").mkdir()
    (files / OWN_FILES["relative"]).rename(tmp_path / OWN_FILES["relative"])
    monkeypatch.chdir(tmp_path)
    head = lab.node("a", "--no-default-model", "--cache-dir", files / "head-store")
    refused = head.http("POST", "/v1/completions", json={"model": "relative", "prompt": " w1"})
    assert (refused.status_code, "moved or deleted" in refused.text) == (404, True)
    loaded = head.http("POST", "/api/models", json={"model": "relative"})
    assert f"{files / OWN_FILES['relative']} does not exist" in loaded.text


def test_its_config_lock_states_and_stores_give_the_answer_in_its_trace(start, files):
    """Its saved prefix is used if it fits this release and this processor, and is else ignored."""
    ((_, recorded),) = read_trace(files / "trace.jsonl")
    question, answer = (message.content for message in recorded.chat.messages)
    sampling = recorded.sampling
    assert (sampling.temperature, sampling.seed, recorded.prediction) == (0.5, 7, " w26 w27 w28")
    assert [token for token, _ in sampling.logit_bias] == [5]
    blobs = {path: path.stat().st_ino for path in (files / "worker-store/peers").iterdir()}
    (files / "head-state/models.json").unlink()  # no other model loads under a lock

    # Neither is given a token: each remembers the other.
    lock = ("--split-topology-lock", files / "lock.json")
    head = start("head", "--config", files / "mesh.toml", *lock)
    worker = start("worker", "--prefix-cache-disk", "1M")
    fields = {"model": "first", "temperature": 0.5, "seed": 7, "logit_bias": {"5": False}}
    reply = head.wait().chat(question, max_tokens=12, **fields)
    assert text(reply) == answer
    assert reply["usage"]["prompt_tokens"] == 127

    (model,) = head.status()["models"]
    assert (model["id"], model["ctx_size"], model["parallel"]) == ("tiny", 256, 2)
    assert [stage["node"] for stage in model["stages"]] == ["a", "b"]
    assert {path: path.stat().st_ino for path in blobs} == blobs
    assert "Fetching" not in worker.log()
