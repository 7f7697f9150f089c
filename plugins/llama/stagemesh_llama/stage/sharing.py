"""A stage that several nodes compute: how a model divides, and one node's share in native terms."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct

from stagemesh import (
    CHECKPOINTS,
    SILENT_SECONDS,
    Blob,
    DividedLayer,
    Division,
    Manifest,
    Model,
    Share,
    Slicing,
    StageOptions,
)
from stagemesh_llama.calls import Hands


class Origin(Struct, frozen=True):
    """See `native/stage/sharing/pattern.h`."""

    cuts: tuple[int, ...]
    units: int


class Scheme(Struct, frozen=True):
    weights: dict[str, Origin]
    caches: dict[str, Origin]
    tables: tuple[str, ...]


class Layer(Struct, frozen=True):
    work_bytes: dict[int, int]
    cache_units: int
    """0 if every node has its caches whole."""
    exchanges: int
    row_bytes: int
    float_row_bytes: int


class Dividing(Struct, frozen=True):
    """What the survey has found."""

    scheme: Scheme
    matrices: dict[str, int]
    layers: tuple[Layer, ...]
    output_bytes: int
    undivided: tuple[str, ...]


class Slice(Struct, frozen=True):
    """One node's rows of a matrix."""

    rows: int
    path: str
    runs: list[tuple[int, int]]
    """The offsets and lengths of its bytes."""
    fits: bool


def divide(
    found: Dividing, manifest: Manifest, options: StageOptions, cache_bytes: Sequence[int]
) -> Division | None:
    sizes = {blob.name: blob.size for blob in manifest.blobs}
    sliced = {}
    for name, origin in found.scheme.weights.items():
        row = sizes[name] // found.matrices[name] // origin.cuts[-1]
        parts = tuple(row * (end - start) for start, end in pairwise(origin.cuts))
        sliced[name] = Slicing(origin.units, parts, found.matrices[name])
    if not sliced:
        return None

    led = {*found.scheme.tables, *(b.name for b in manifest.blobs if _is_beside(b, manifest))}
    if options.attached_tokens:  # a drafter multiplies by the whole output layer
        led |= {name for name in sliced if not name.startswith("blk.")}
    layers = tuple(
        DividedLayer(
            layer.work_bytes,
            {layer.cache_units: cached} if layer.cache_units else {},
            layer.exchanges,
            layer.row_bytes,
            layer.float_row_bytes,
        )
        for layer, cached in zip(found.layers, cache_bytes, strict=True)
    )
    return Division(
        layers=layers,
        sliced=sliced,
        led=frozenset(led),
        output_bytes=found.output_bytes,
        undivided=found.undivided,
    )


def _is_beside(blob: Blob, manifest: Manifest) -> bool:
    """Whether it is a drafter's weights, or a projector. Every node needs a drafter's header."""
    if block := re.match(r"blk\.(\d+)\.", blob.name):
        return int(block[1]) >= manifest.layers
    return bool(blob.layers) and blob.name.startswith((manifest.ATTACHED, manifest.PROJECTOR))


def slice_of(
    blob: Blob, origin: Origin, slicing: Slicing, model: Model, share: Share, fits: bool
) -> Slice:
    rows = origin.cuts[-1] // origin.units * len(share.of(origin.units))
    if own := model.slices.get(blob.name):
        return Slice(rows, own.path, [(own.offset, slicing.size(share))], fits)
    whole = model.extents[blob.sha256]
    runs = [(whole.offset + run.start, len(run)) for run in slicing.ranges(share)]
    return Slice(rows, whole.path, runs, fits)


def crew_settings(hands: Hands, found: Dividing) -> Mapping[str, Any]:
    scheme, share = found.scheme, hands.share
    units = {origin.units for origin in (*scheme.weights.values(), *scheme.caches.values())}
    return {
        "rank": share.rank,
        "alike": share.alike,
        "wires": [wire and (wire[0], list(wire[1]), list(wire[2])) for wire in hands.wires],
        "patience": SILENT_SECONDS,
        "checkpoints": CHECKPOINTS,
        "scheme": scheme,
        "edges": {count: share.edges(count) for count in units},
        "cache_layers": [n for n, layer in enumerate(found.layers) if layer.cache_units],
        **_cipher(),
    }


def _cipher() -> dict[str, int]:
    """The addresses of libsodium's functions, which native code calls with no Python between."""
    from nacl.bindings.crypto_aead import ffi, lib  # type: ignore[attr-defined]

    names = {"seal": "crypto_aead_aegis256_encrypt", "open": "crypto_aead_aegis256_decrypt"}
    return {
        key: int(ffi.cast("uintptr_t", ffi.addressof(lib, name))) for key, name in names.items()
    }
