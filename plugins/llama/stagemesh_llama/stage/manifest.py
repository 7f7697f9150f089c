"""Describes GGUF files as blobs. The files stay as they are: a blob is a range of one."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from stagemesh import Blob, Extent, Manifest, Model, StageOptions, Store, UsageError
from stagemesh_llama.binding import checked, library, text
from stagemesh_llama.stage.survey import HEADER, Survey, make_room, scratch_file, survey

BACKEND = "llama"

_VERSION = 4
"""Raise it when a survey would find something else. Stored manifests are then made again."""


class Tensor(Struct, frozen=True):
    name: str
    path: str
    offset: int
    size: int


class Index(Struct, frozen=True):
    tensors: list[Tensor]
    survey: Survey


def list_tensors(paths: list[str], header: str, whole: bool = True) -> list[Tensor]:
    listed = checked(library().sm_index(msgspec.json.encode(paths), os.fsencode(header)))
    tensors = msgspec.json.decode(text(listed), type=list[Tensor])
    for path in paths:
        size = Path(path).stat().st_size
        end = max((t.offset + t.size for t in tensors if t.path == path), default=0)
        if whole and size < end:
            raise UsageError(
                f"{path} is truncated: it has {size:,} of {end:,} bytes. Download it again."
            )
    return tensors


def read_index(paths: list[str], header: str, whole: bool = True) -> Index:
    """Write the files' merged header, and find what it says. Native code does the reading."""
    tensors = list_tensors(paths, header, whole)
    with scratch_file() as copy:
        shutil.copyfile(header, copy)
        make_room(copy, [tensor.size for tensor in tensors])
        found = survey(copy, StageOptions(context=256, slots=1, width=16))
    return Index(tensors, msgspec.structs.replace(found, dividing=None))


class _Kept(Struct, frozen=True):
    versions: list[str]
    header: str
    """Its key in the store."""
    index: Index


def recall_model(paths: list[str], store: Store) -> Model | None:
    """Unless one of its files may have changed since it was kept."""
    if stored := store.find(_key(paths)):
        with suppress(msgspec.DecodeError):
            kept = msgspec.json.decode(stored.read_bytes(), type=_Kept)
            if kept.versions == versions(paths) and (header := store.find(kept.header)):
                return describe(kept.index, header)
    return None


def kept_files(paths: list[str], store: Store) -> list[Path]:
    """What `keep_model` made for these files."""
    if not (stored := store.find(_key(paths))):
        return []
    with suppress(msgspec.DecodeError):
        if header := store.find(msgspec.json.decode(stored.read_bytes(), type=_Kept).header):
            return [stored, header]
    return [stored]


def keep_model(
    paths: list[str], before: list[str], index: Index, header: bytes, store: Store
) -> Model:
    """`before` is the files' versions when the index was begun."""
    if versions(paths) != before:
        raise UsageError(f"{paths[0]} is still being written. Try again once it is whole.")
    stored = keep_header(header, store)
    with store.make(_key(paths)) as kept:
        kept.write_bytes(msgspec.json.encode(_Kept(before, _header_key(header), index)))
    return describe(index, stored)


def keep_header(header: bytes, store: Store) -> Path:
    with store.make(key := _header_key(header)) as path:
        if not store.find(key):
            path.write_bytes(header)
    return store.find(key) or path


def _header_key(header: bytes) -> str:
    return f"{hashlib.sha256(header).hexdigest()}.header"


def versions(paths: list[str]) -> list[str]:
    """For each file, a text that changes whenever the file may have."""
    try:
        stats = [Path(path).stat() for path in paths]
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}.") from error
    return [f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" for stat in stats]


def stand_ins(tensors: list[Tensor]) -> dict[str, str]:
    """By name, what takes the place of each one's hash until the core has need of that."""
    paths = sorted({tensor.path for tensor in tensors})
    version = dict(zip(paths, versions(paths), strict=True))
    return {
        tensor.name: hashlib.sha256(msgspec.json.encode([tensor, version[tensor.path]])).hexdigest()
        for tensor in tensors
    }


def header_stand_in(header: Path) -> str:
    """By its content alone, as each store has a copy of its own. It is not that content's hash."""
    with header.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(b"a stand-in for ")).hexdigest()


def _key(paths: list[str]) -> str:
    return f"{_VERSION} {paths} index.json"


def describe(index: Index, header: Path) -> Model:
    found = index.survey
    parts = [Tensor(HEADER, str(header), 0, header.stat().st_size), *index.tensors]
    hashes = stand_ins(index.tensors) | {HEADER: header_stand_in(header)}
    manifest = Manifest(
        backend=BACKEND,
        architecture=found.architecture,
        layers=found.layers,
        cuts=tuple(found.cuts),
        context=found.context,
        vocabulary=found.vocabulary,
        purpose=found.purpose,
        causal=found.causal,
        # A file whose MTP head is published apart may still count its layers.
        attached="mtp" * (found.mtp and any(".nextn." in each.name for each in index.tensors)),
        blobs=tuple(Blob(p.name, hashes[p.name], p.size, _readers(p.name, found)) for p in parts),
        hashed=False,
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
    elif found.purpose != "generate" and name.startswith("output."):
        layers = layers or {last}
    return tuple(sorted(layers))
