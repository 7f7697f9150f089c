"""A stage hands out nothing that it has computed since a file of its weights was written to."""

import mmap
import os
import threading
from pathlib import Path

import pytest

from harness import tiny_models
from plugins.llama.chains import Chain, resolve, window
from stagemesh import Extent, Load, Model
from stagemesh_llama.binding import NativeError

WRITTEN = "was written to while it was in use"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return resolve(tiny_models.dense(folder / "model.gguf"), folder)


@pytest.fixture
def blobs(whole, tmp_path):
    """The model as a worker has it, in a file for each blob, and one tensor's file."""
    extents = {}
    for blob in whole.manifest.blobs:
        extent = whole.extents[blob.sha256]
        data = Path(extent.path).read_bytes()[extent.offset : extent.offset + blob.size]
        (path := tmp_path / blob.name).write_bytes(data)
        os.utime(path, (1, 2))
        extents[blob.sha256] = Extent(str(path))
    return Model(whole.manifest, extents), tmp_path / "blk.1.ffn_up.weight"


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(64))


def overwrite_and_set_the_time_back(path):
    overwrite(path)
    os.utime(path, (1, 2))


def overwrite_and_touch(path):
    overwrite(path)
    path.touch()


def move_and_overwrite(path):
    overwrite(path.rename(path.with_name("moved")))


def write_through_a_mapping(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:64] = bytes(64)
    path.chmod(0o600)


@pytest.mark.parametrize(
    "change",
    [
        overwrite,
        overwrite_and_set_the_time_back,
        overwrite_and_touch,
        move_and_overwrite,
        write_through_a_mapping,
        lambda path: os.truncate(path, 0),
    ],
)
def test_no_frame_follows_a_write(blobs, change):
    model, path = blobs
    chain = Chain(model)
    chain.run(window(0, 4))
    change(path)
    for _ in range(2):
        with pytest.raises(NativeError, match=f"{path.name} {WRITTEN}"):
            chain.run(window(4, 5))


def test_a_writer_that_was_there_before_the_stage_is_noticed(blobs):
    model, path = blobs
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        chain = Chain(model)
        chain.run(window(0, 4))
        mapped[:64] = bytes(64)
        with pytest.raises(NativeError, match=WRITTEN):
            chain.run(window(4, 5))


def test_a_write_during_a_frame_fails_that_frame(blobs, tmp_path):
    """The frame waits in its middle, for a saved prefix that comes through a pipe."""
    model, path = blobs
    os.mkfifo(pipe := tmp_path / "pipe")

    def meanwhile():
        with pipe.open("wb"):
            overwrite(path)

    (stage,) = Chain(model).stages
    (writer := threading.Thread(target=meanwhile)).start()
    with pytest.raises(NativeError, match=WRITTEN):
        stage.move(Load(0, 0, 4, str(pipe)))
    writer.join()


def replace_it(path):
    path.with_name("new").write_bytes(b"other weights")
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    "change", [Path.touch, lambda path: path.chmod(0o400), Path.read_bytes, Path.unlink, replace_it]
)
def test_what_leaves_the_bytes_alone_leaves_the_answer_alone(blobs, change):
    model, path = blobs
    chain = Chain(model)
    right = chain.logits(window(0, 4))
    change(path)
    assert chain.logits(window(0, 4)) == right


def test_a_frame_looks_only_at_files_that_somebody_has_opened(blobs):
    model, path = blobs
    chain = Chain(model)
    before = chain.stages[0].report().looks_at_files
    for position in range(20):
        chain.run(window(position, position + 1))
        if position == 10:
            path.read_bytes()
    assert chain.stages[0].report().looks_at_files == before + 1
