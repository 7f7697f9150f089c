import json
import os
import shutil
from pathlib import Path

import pytest

from core.mesh.test_integrity import zero
from core.runtime.test_store import keep
from harness.architectures import HEADERS, write_model
from stagemesh.runtime.weights.store import ModelStore
from stand_in_hub import StandInHub


@pytest.fixture
def tiny(tmp_path):
    return write_model(HEADERS["llama"], tmp_path / "tiny.gguf")


def damaged(mesh):
    ended = mesh("models", "verify", "--json")
    found = [each["path"] for each in json.loads(ended.out)["damaged"]]
    assert ended.code == bool(found)
    return found


def test_a_peers_blob_is_checked_whatever_its_stamp_says(mesh, tmp_path):
    store = ModelStore(tmp_path / "cache")
    path = Path(store.locate(keep(store, b"weights" * 9)).path)
    assert damaged(mesh) == []
    zero(path)
    assert damaged(mesh) == [str(path)]
    assert not store.seals.holds(path)


def test_a_users_own_file_is_named_with_its_tensor_and_left_alone(mesh, tiny):
    mesh("models", "pull", tiny)
    assert damaged(mesh) == []
    zero(tiny, tiny.stat().st_size // 2)
    ended = mesh("models", "verify")
    assert ended.code == 1
    assert f"{tiny}, of tiny, is damaged: the SHA-256 of blk." in ended.out
    mesh("models", "pull", tiny)
    assert damaged(mesh) == []
    tiny.unlink()
    assert f"{tiny} has been moved or deleted" in mesh("models", "verify").out


@pytest.mark.parametrize("sealed", [True, False])
def test_a_damaged_download_is_fetched_again(mesh, tiny, tmp_path, sealed):
    with StandInHub() as hub:
        hub.publish("acme/tiny", {"tiny.gguf": tiny})
        pull = ("models", "pull", f"{hub.url}/acme/tiny/resolve/main/tiny.gguf", "--json")
        path = Path(max(json.loads(mesh(*pull).out)["files"], key=os.path.getsize))
        zero(path, path.stat().st_size // 2)
        if sealed:
            assert damaged(mesh) == [str(path)]
        else:
            shutil.rmtree(tmp_path / "cache/seals")
        mesh(*pull)
    assert path.read_bytes() == tiny.read_bytes()
    assert damaged(mesh) == []
