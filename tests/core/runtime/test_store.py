import errno
import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stagemesh import Blob, Extent, LinkError, Manifest, MeshError, Model, StandIn, UsageError
from stagemesh.runtime.weights.records import Record
from stagemesh.runtime.weights.store import ModelStore


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "store", peer_limit=300)


def blob_of(data):
    return Blob("weights", hashlib.sha256(data).hexdigest(), len(data), ())


def keep(store, data, used_at=None):
    with store.receive(blob := blob_of(data)) as receiver:
        receiver.write(data)
    if used_at:
        os.utime(store.folder / "seals" / blob.sha256, (used_at, used_at))
    return blob


def unfinished(store):
    return list((store.folder / "unfinished").iterdir())


def test_a_file_is_found_only_once_it_is_whole(store):
    with store.make("../a key") as path:
        path.write_text("whole")
        assert ModelStore(store.folder).find("../a key") is None
    assert store.find("../a key").read_text() == "whole"
    assert store.find("../a key").is_relative_to(store.folder)


def test_makers_of_one_key_take_turns(store):
    def make(_):
        with ModelStore(store.folder).make("key") as path:
            return store.find("key") is None and path.write_text("once")

    with ThreadPoolExecutor(8) as pool:
        assert sum(map(bool, pool.map(make, range(32)))) == 1
    assert store.find("key").read_text() == "once"


def test_a_killed_maker_leaves_nothing(store):
    script = (
        "import os, pathlib, sys; from stagemesh.runtime.weights.store import ModelStore\n"
        "with ModelStore(pathlib.Path(sys.argv[1])).make('key') as path:\n"
        "    path.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, store.folder]).returncode == -9
    assert unfinished(store)
    assert ModelStore(store.folder).find("key") is None
    assert not unfinished(store)


@pytest.mark.parametrize("resume", [False, True])
def test_a_full_disk_is_named_and_leaves_nothing(store, resume):
    def fill():
        with store.make("key", resume=resume) as path:
            path.write_text("half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(UsageError, match=r"No space left.*--cache-dir"):
        fill()
    assert store.find("key") is None
    assert not unfinished(store)


def test_a_newer_layout_is_refused(store):
    (store.folder / "version").write_text("2\n")
    with pytest.raises(UsageError, match=r"layout 2.*Upgrade"):
        ModelStore(store.folder)


def test_a_file_is_no_place_for_a_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Not a directory"):
        ModelStore(tmp_path / "file")


def test_an_interrupted_transfer_goes_on(store):
    blob = blob_of(b"abcdef")

    def interrupt():
        with store.receive(blob) as receiver:
            receiver.write(b"abcd")
            raise LinkError

    with pytest.raises(LinkError):
        interrupt()
    assert store.locate(blob) is None
    with ModelStore(store.folder).receive(blob) as receiver:
        assert receiver.offset == 4
        receiver.write(b"ef")
    assert Path(store.locate(blob).path).read_bytes() == b"abcdef"


def test_two_receivers_of_one_blob_do_not_wait_for_each_other(store):
    blob = blob_of(b"abcdef")
    with store.receive(blob) as first:
        first.write(b"abc")
        keep(store, b"abcdef")
        first.write(b"def")
    assert Path(store.locate(blob).path).read_bytes() == b"abcdef"


@pytest.mark.parametrize("data", [b"abc", b"abcdeX", b"abcdefg"])
def test_a_damaged_blob_is_discarded(store, data):
    blob = blob_of(b"abcdef")
    with pytest.raises(MeshError, match="weights"), store.receive(blob) as receiver:
        receiver.write(data)
    assert store.locate(blob) is None
    assert store.peer_bytes() == 0


def test_a_peers_hash_is_never_a_path(store):
    with pytest.raises(MeshError, match="not a SHA-256"):
        store.locate(Blob("weights", "../version", 2, ()))


def test_the_least_recently_used_blob_that_is_not_in_use_is_evicted(store):
    in_use, old, recent = (keep(store, bytes([n]) * 100, used_at=n) for n in (1, 2, 3))
    store.make_room([blob_of(b"x" * 100)], keep={in_use.sha256})
    assert [bool(store.locate(blob)) for blob in (in_use, old, recent)] == [True, False, True]


def test_with_no_limit_only_idle_blobs_are_bounded(store, monkeypatch):
    monkeypatch.setattr("stagemesh.runtime.weights.store.IDLE_PEER_BYTES", 100)
    old, recent = (keep(store, bytes([n]) * 100, used_at=n) for n in (1, 2))
    ModelStore(store.folder).make_room([blob_of(b"x" * 1000)], keep=())
    assert [bool(store.locate(blob)) for blob in (old, recent)] == [False, True]


def test_nothing_is_evicted_for_blobs_that_cannot_fit(store):
    old = keep(store, b"o" * 100)
    with pytest.raises(MeshError, match="--max-peer-cache"):
        store.make_room([blob_of(b"x" * 301)], keep=())
    with pytest.raises(MeshError, match="short"):
        store.make_room([Blob("big", "0" * 64, 2 * shutil.disk_usage(store.folder).total, ())], ())
    assert store.locate(old)


def test_forgetting_a_model_deletes_only_what_is_the_stores_and_unshared(store, tmp_path):
    for key in ("own", "shared"):
        with store.make(key) as path:
            path.write_text(key)
    (users := tmp_path / "users.bin").touch()

    def model(*paths):
        manifest = Manifest(
            backend="b", architecture="a", layers=1, cuts=(), context=1, vocabulary=1, blobs=()
        )
        return Model(manifest, {str(n): Extent(str(path)) for n, path in enumerate(paths)})

    first = store.records.put(
        Record("org/a", "a", model(store.find("own"), store.find("shared"), users))
    )
    store.records.put(Record("org/b", "b", model(store.find("shared"))))
    assert store.forget(first) == [users]
    assert [record.id for record in store.records] == ["org/b"]
    assert store.find("own") is None
    assert store.find("shared")
    assert users.exists()


def test_a_users_files_in_folders_of_the_stores_names_are_left(tmp_path):
    theirs = [tmp_path / folder / "model.gguf" for folder in ("files", "peers", "unfinished")]
    for path in theirs:
        path.parent.mkdir()
        path.write_text("weights")
    store = ModelStore(tmp_path, peer_limit=5)
    store.make_room([blob_of(b"12345")], keep=())
    manifest = Manifest(
        backend="b", architecture="a", layers=1, cuts=(), context=1, vocabulary=1, blobs=()
    )
    record = Record("a", "a", Model(manifest, {"": Extent(str(theirs[0]))}))
    assert store.forget(store.keep(record)) == theirs[:1]
    assert all(path.exists() for path in theirs)


def test_a_stand_in_never_equals_a_hash():
    fields = {"backend": "b", "architecture": "a", "layers": 1, "cuts": (), "context": 1}
    real = Manifest(**fields, vocabulary=1, blobs=(blob_of(b"a"),))
    stand_in = Manifest(**fields, vocabulary=1, blobs=real.blobs, hashed=False)
    assert stand_in.sha256 == StandIn(real.sha256) != real.sha256


@pytest.mark.parametrize(
    ("written", "attached"),
    [
        ('"mtp":false,"drafter":""', ""),
        ('"mtp":true', "mtp"),
        ('"mtp":true,"drafter":""', "mtp"),
        ('"mtp":true,"drafter":"eagle3"', "eagle3"),
    ],
)
def test_a_manifest_of_version_0_1_keeps_its_attached_drafter(store, written, attached):
    (path,) = (Path(__file__).parents[2] / "released/5a278b5/head-store/models").iterdir()
    assert '"mtp":false' in path.read_text()
    (store.records.folder / path.name).write_text(path.read_text().replace('"mtp":false', written))
    assert store.records.get("tiny").model.manifest.attached == attached
