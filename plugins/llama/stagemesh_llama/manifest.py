"""Describes GGUF files as hashed blobs. The files stay as they are: a blob is a range of one."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from stagemesh import Blob, Extent, Manifest, Model, Progress, StageOptions, UsageError
from stagemesh_llama.binding import checked, library, text
from stagemesh_llama.survey import HEADER, Survey, make_room, survey

BACKEND = "llama"


class Tensor(Struct, frozen=True):
    name: str
    path: str
    offset: int
    size: int


class Index(Struct, frozen=True):
    tensors: list[Tensor]
    survey: Survey


def read_index(paths: list[str], header: str) -> Index:
    """Write the files' merged header, and find what it says. Native code does the reading."""
    listed = checked(library().sm_index(msgspec.json.encode(paths), os.fsencode(header)))
    tensors = msgspec.json.decode(text(listed), type=list[Tensor])
    for path in paths:
        size = Path(path).stat().st_size
        end = max((t.offset + t.size for t in tensors if t.path == path), default=0)
        if size < end:
            raise UsageError(
                f"{path} is truncated: it has {size:,} of {end:,} bytes. Download it again."
            )
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfile(header, copy.name)
        make_room(Path(copy.name), [tensor.size for tensor in tensors])
        return Index(tensors, survey(Path(copy.name), StageOptions(context=256, slots=1, width=16)))


def describe(index: Index, header: Path, progress: Progress) -> Model:
    found = index.survey
    parts = [Tensor(HEADER, str(header), 0, header.stat().st_size), *index.tensors]
    hashes = _hashes(parts, progress)
    manifest = Manifest(
        backend=BACKEND,
        architecture=found.architecture,
        layers=found.layers,
        cuts=tuple(found.cuts),
        context=found.context,
        vocabulary=found.vocabulary,
        mtp=found.mtp,
        blobs=tuple(Blob(p.name, hashes[p.name], p.size, _readers(p.name, found)) for p in parts),
    )
    return Model(manifest, {hashes[part.name]: Extent(part.path, part.offset) for part in parts})


def _readers(name: str, found: Survey) -> tuple[int, ...]:
    last = found.layers - 1
    layers = set(found.weights.get(name, ()))
    if block := re.match(r"blk\.(\d+)\.", name):
        # One that the graph does not read may be an MTP head's, or be read while loading.
        layers = layers or {min(int(block[1]), last)}
    elif found.mtp and name.startswith("token_embd."):
        layers.add(last)
    return tuple(sorted(layers))


def _hashes(parts: Sequence[Tensor], progress: Progress) -> dict[str, str]:
    hashes = {}
    done, total = 0, sum(part.size for part in parts)
    for part in parts:
        digest = hashlib.sha256()
        with Path(part.path).open("rb") as file:
            file.seek(part.offset)
            for start in range(0, part.size, 1 << 22):
                digest.update(chunk := file.read(min(1 << 22, part.size - start)))
                done += len(chunk)
                progress("Hashing the weights", done, total)
        hashes[part.name] = digest.hexdigest()
    return hashes
