"""Other programs' models, and one terminal for a node's store."""

import json
import os

import gguf
import pytest

from harness import tiny_projectors
from harness.parrot import Parrot, serving
from stand_in_registry import shelve


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return tiny_projectors.tiled(tmp_path_factory.mktemp("seeing"))


def stamps(folder):
    return {path: (path.stat().st_size, path.stat().st_ctime_ns) for path in folder.rglob("*")}


def hollow(path, architecture, kind="model"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_a_library_is_imported_in_place_and_removed_name_by_name(mesh, seeing, tmp_path):
    weights, projector = seeing
    store, common = tmp_path / "ollama", {"model": weights, "projector": projector}
    shelve(store, "see:1b", **common, params={"num_ctx": 64, "top_k": 3})
    shelve(store, "anna:latest", **common, system="Be Anna.")
    shelve(store, "own:1b", model=hollow(tmp_path / "own", "ollamas-own"))
    (store / "manifests/registry.ollama.ai/library/see" / os.fsdecode(b"\xff")).write_text("{}")
    before, said = stamps(store), mesh("models", "import", store).out
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert "anna Ollama as see:1b projector, system prompt" in lines
    assert any(line.startswith("see:1b: num_ctx is not used") for line in lines)
    assert any(line.startswith("Skipped own:1b") and "layout of its own" in line for line in lines)

    assert any(line.startswith("Skipped see:?") for line in lines)

    held = json.loads(mesh("models", "list", "--json").out)
    (model,) = held["models"]
    assert model["outside_bytes"] == weights.stat().st_size + projector.stat().st_size
    assert held["disk_bytes"] < weights.stat().st_size / 10
    presets = {each["name"]: (each["system"], each["parameters"]) for each in held["presets"]}
    assert presets == {"anna": ("Be Anna.", {}), "see:1b": ("", {"top_k": 3})}

    assert "These presets need see:1b: anna" in mesh("models", "remove", "see:1b").err
    assert "a preset of see:1b" in mesh("models", "remove", "anna:latest").out
    assert f"Left {store / 'blobs'} (2 files, " in mesh("models", "remove", "see:1b").out
    assert (json.loads(mesh("models", "list", "--json").out)["disk_bytes"], stamps(store)) == (
        0,
        before,
    )


def test_a_pull_goes_to_the_node_that_the_variable_names(mesh, lab, fake, tmp_path, monkeypatch):
    monkeypatch.setenv("MESH_URL", url := lab.node("a", "--no-default-model", env=fake).url)
    assert f"kept is ready on {url}" in mesh("pull", "fake:kept").out
    assert "No models yet" in mesh("models", "list", "--cache-dir", tmp_path / "cache").out


@pytest.mark.anyio
async def test_only_the_operator_manages(tmp_path):
    (tmp_path / "admin").write_text("root")
    async with serving(Parrot(), admin_key_file=tmp_path / "admin") as http:
        for path in ("/api/manage", "/api/manage/b"):
            assert (await http.post(path, json={"command": "list"})).status_code == 403
        admin = {"Authorization": "Bearer root"}
        odd = await http.post("/api/manage", json={"command": "list", "all": 1}, headers=admin)
    assert (odd.status_code, "unknown field" in odd.text) == (400, True)


def test_what_an_ollama_user_types_is_told_where_to_go(mesh, seeing, tmp_path):
    adapter = hollow(tmp_path / "tuned.gguf", "llama", "adapter")
    for words, advice in {
        ("list",): "`mesh models list`",
        ("pull", "llama3.2"): "as in llama3.2:latest",
        ("pull", adapter): "is a LoRA adapter, not a model. Give it as --lora",
        ("pull", seeing[1]): "is a projector",
        ("models", "import", adapter): "is not a folder",
        ("models", "list", "--node", "b", "--cache-dir", tmp_path): "Leave out --cache-dir",
    }.items():
        ended = mesh(*words)
        assert (ended.code, advice in ended.err) == (2, True), ended.err
