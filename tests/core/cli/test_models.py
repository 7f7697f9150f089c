import json
from pathlib import Path

import pytest

from harness import tiny_projectors
from harness.architectures import HEADERS, write_model
from stagemesh.runtime.serving.projecting import KEPT_BYTES
from stand_in_hub import StandInHub


@pytest.fixture
def tiny(tmp_path):
    return lambda name: write_model(HEADERS[name], tmp_path / f"{name} à moi.gguf")


def test_a_pulled_model_is_listed_until_it_is_removed(mesh, tiny, tmp_path):
    with StandInHub() as hub:
        hub.publish("acme/tiny", {"tiny.gguf": tiny("llama")})
        pulled = mesh("models", "pull", f"{hub.url}/acme/tiny/resolve/main/tiny.gguf")
    assert pulled.out.startswith("tiny is ready")
    (model,) = json.loads(mesh("models", "list", "--json").out)["models"]
    assert (model["id"], model["architecture"], model["layers"]) == ("tiny", "llama", 6)

    misspelt = mesh("models", "remove", "tinny")
    assert misspelt.code == 2
    assert "tiny" in misspelt.err
    assert mesh("models", "remove", "tiny").out == "Removed tiny.\n"
    assert not any(Path(file).exists() for file in model["files"])
    assert "No models yet" in mesh("models", "list").out


def test_show_gives_cuts_rewinds_and_the_memory_for_a_context(mesh, tiny):
    shown = mesh("models", "show", tiny("llama"), "--ctx-size", 512, "--parallel", 2, "--json")
    model = json.loads(shown.out)
    layers, keys_and_values, width, f16 = 6, 2, 256, 2
    assert model["cache_bytes"] == layers * keys_and_values * width * f16 * 512 * 2
    assert model["memory_bytes"] > model["cache_bytes"] + model["weight_bytes"]
    assert (model["cuts"], model["pipelined"], model["mtp"]) == ([1, 2, 3, 4, 5], True, False)
    assert "before layers 1-5" in mesh("models", "show", "llama à moi").out


def test_show_counts_what_a_projector_takes_beside_its_weights(mesh, tmp_path):
    path, _ = tiny_projectors.tiled(tmp_path)
    model = json.loads(mesh("models", "show", path, "--ctx-size", 64, "--json").out)
    assert model["memory_bytes"] > model["cache_bytes"] + model["weight_bytes"] + KEPT_BYTES


def test_a_users_own_file_is_never_deleted(mesh, tiny):
    mesh("models", "pull", path := tiny("mamba"))
    assert f"Left {path}" in mesh("models", "remove", path).out
    assert path.exists()


@pytest.mark.parametrize(("size", "cause"), [(-1000, "is truncated"), (500, "cut short")])
def test_a_truncated_file_is_named(mesh, tiny, size, cause):
    path = tiny("llama")
    path.write_bytes(path.read_bytes()[:size])
    ended = mesh("models", "pull", path)
    assert ended.code == 2
    assert str(path) in ended.err
    assert cause in ended.err
