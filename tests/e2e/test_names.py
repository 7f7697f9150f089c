"""A name means one set of weights, in any working folder."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

TINY = Path(__file__).parents[1] / "released/5a278b5/tiny.gguf"


@pytest.fixture
def two(tmp_path, monkeypatch):
    """`a/model.gguf` and `b/model.gguf`, of one size, which differ in their last tensor."""
    content = TINY.read_bytes()
    for folder, data in ("a", content), ("b", content[:-64] + bytes(64)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.gguf").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def stored(mesh):
    listed = json.loads(mesh("models", "list", "--json").out)["models"]
    return {each["id"]: each["ref"] for each in listed}


def test_a_pull_replaces_no_other_model(mesh, two):
    assert mesh("pull", "a/model.gguf").code == 0
    refused = mesh("pull", "b/model.gguf")
    assert (refused.code, "--name" in refused.err) == (2, True)
    assert mesh("pull", "b/model.gguf", "--name", "other").code == 0
    assert stored(mesh) == {"model": f"{two}/a/model.gguf", "other": f"{two}/b/model.gguf"}
    assert mesh("models", "remove", "b/model.gguf").code == 0
    assert list(stored(mesh)) == ["model"]


def test_the_same_weights_may_be_pulled_from_where_they_have_moved(mesh, two):
    mesh("pull", "a/model.gguf")
    shutil.move(two / "a", two / "moved")
    assert mesh("pull", "b/model.gguf").code == 2
    assert mesh("pull", "moved/model.gguf").code == 0
    assert stored(mesh) == {"model": f"{two}/moved/model.gguf"}


def test_a_node_in_another_folder_serves_what_was_pulled(mesh, lab, two, monkeypatch):
    monkeypatch.chdir(two / "a")
    hashes = {}
    for name, ref in ("model", "model.gguf"), ("other", "../b/model.gguf"):
        mesh("pull", ref, "--name", name)
        hashes[name] = json.loads(mesh("models", "show", name, "--json").out)["manifest_sha256"]
    monkeypatch.chdir(two / "b")
    member = lab.node("first", "--no-default-model")
    token = member.token()
    node = lab.node("a", "--model", "other", "--cache-dir", two / "cache", "--join", token).wait()
    assert node.chat(" w1", model="model", max_tokens=2)["model"] == "model"
    assert {m["id"]: m["manifest_sha256"] for m in node.status()["models"]} == hashes
    assert token not in psutil.Process(node.process.pid).cmdline()

    refused = node.http("POST", "/api/models", json={"model": str(two / "b/model.gguf")})
    assert "Another model is served as model" in refused.text
    before = stored(mesh)
    shutil.copy(TINY, two / "planned.gguf")
    node.http("POST", "/api/plan", json={"model": str(two / "planned.gguf")}).raise_for_status()
    node.http("DELETE", "/api/models/model").raise_for_status()
    assert stored(mesh) == before
    node.http("POST", "/api/models", json={"model": str(two / "b/model.gguf")}).raise_for_status()
    assert stored(mesh) == before, "serving by a REF takes no stored model's name"


def test_under_a_limit_on_addresses_the_context_is_smaller(lab, smol):
    node = lab.serve(smol, prefix=("prlimit", f"--as={1_500_000 << 10}"))
    assert node.chat("Hello")["usage"]["completion_tokens"]
    (model,) = node.status()["models"]
    assert 2048 <= model["ctx_size"] * model["parallel"] < 8192 * 4
