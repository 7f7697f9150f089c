"""What a dry run of a model's graph shows, and what follows from it for the core."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from stagemesh import (
    CHECKPOINTS,
    Division,
    Manifest,
    Model,
    Purpose,
    StageOptions,
    Traits,
    UsageError,
    memory_file,
)
from stagemesh_llama.binding import checked, library, text
from stagemesh_llama.stage.disks import disk_needs
from stagemesh_llama.stage.sharing import Dividing, divide

HEADER = "header"
"""The blob that holds a model's metadata and its tensors' shapes. Every other is one tensor."""

ATTACHED = Manifest.ATTACHED

_ALIGNMENT = 32
_ROW_BLOCKS = {"f32": (1, 4), "bf16": (1, 2), "q8": (32, 34)}
"""For each type of activations, how many floats a block holds, and in how many bytes."""
_UNPACKING = {"q2_K": 0.35, "q3_K": 0.4, "iq3_xxs": 1, "iq3_s": 1.15} | dict.fromkeys(
    ("iq2_xxs", "iq2_xs", "iq2_s", "iq1_s", "iq1_m"), 1.9
)
"""A byte's time, over that of the type that `lean_speed` is probed with, on a Zen 5. IQ2_XS stands
for the types below it."""
_EXPERTS = re.compile(r"(?:adapter/\w+/)?blk\.(\d+)\.ffn_(up|down|gate|gate_up)_(ch)?exps")


class Crossing(Struct, frozen=True):
    inner: int
    outer: int


class Survey(Struct, frozen=True):
    architecture: str
    layers: int
    mtp_layers: int
    """Those that follow the last, in llama.cpp's count."""
    context: int
    vocabulary: int
    mtp: bool
    cuts: dict[int, list[Crossing]]
    weights: dict[str, tuple[int, ...]]
    """The layers that read each weight."""
    work_bytes: tuple[int, ...]
    work_by_type: dict[str, int]
    cache_bytes: tuple[int, ...]
    scratch_bytes: int
    checkpoint_bytes: tuple[int, ...]
    """For each layer, of one slot."""
    rewind: int
    slides: bool
    """Whether some layers forget cells within the context."""
    journaled: bool
    """Whether it has recurrent state, all of which a journal can take back."""
    indexed: bool
    """Whether it attends to a chosen few positions."""
    opaque: bool
    """Whether it has any other state, which only llama.cpp can take back, if at all."""
    pooled: bool
    """Whether the slots share one cache."""
    listed: bool
    """Whether attention reads cells in the order of their positions, wherever they lie."""
    flash_attention: bool
    window_kernels: bool
    """Whether they cover every matrix."""
    taps: tuple[int, ...] = ()
    """The layers whose inputs an attached drafter reads. They cross every later cut."""
    purpose: Purpose = "generate"
    causal: bool = True
    packs: int = 0
    averages: bool = False
    """Whether llama.cpp's graph takes the mean of an input's tokens."""
    attached_bytes: int = 0
    """Of the last layer's `cache_bytes`, those that are an attached drafter's."""
    dividing: Dividing | None = None

    def row_bytes(self, layer: int, activation_type: str) -> int:
        floats = sum(tensor.inner * tensor.outer for tensor in self.cuts.get(layer, ()))
        block, size = _ROW_BLOCKS[activation_type]
        return -(-floats // block) * size


@contextmanager
def header_file(model: Model, name: str = HEADER) -> Iterator[Path]:
    """The header as a GGUF file, with a hole where llama.cpp's size check expects the weights."""
    blobs = model.manifest.blobs
    header = next(blob for blob in blobs if blob.name == name)
    extent = model.extents[header.sha256]
    with Path(extent.path).open("rb") as source, scratch_file() as file:
        source.seek(extent.offset)
        file.write_bytes(source.read(header.size))
        make_room(file, [blob.size for blob in blobs])
        yield file


def attached_file(model: Model, options: StageOptions) -> AbstractContextManager[Path | None]:
    """The header of its side file, if it has one and is to draft with it."""
    used = model.manifest.has_side_file and options.attached_tokens
    return header_file(model, ATTACHED + HEADER) if used else nullcontext()


def adapter_headers(model: Model) -> dict[str, str]:
    """By key, a file that starts with each one's header: its own, or a peer's copy of that blob."""
    hashes = {blob.name: blob.sha256 for blob in model.manifest.blobs}
    return {
        key: model.extents[hashes[f"{Manifest.ADAPTERS}{key}/{HEADER}"]].path
        for key in model.manifest.adapters
    }


@contextmanager
def scratch_file() -> Iterator[Path]:
    """One that child processes can open too. It is in memory, as the disk may be full."""
    if sys.platform == "linux":
        descriptor, path = memory_file("header")
        with os.fdopen(descriptor):
            yield path
    else:
        with tempfile.NamedTemporaryFile() as file:
            yield Path(file.name)


def make_room(header: Path, sizes: list[int]) -> None:
    os.truncate(header, header.stat().st_size + sum(size + _ALIGNMENT for size in sizes))


def survey(
    header: Path,
    options: StageOptions,
    attached: Path | None = None,
    adapters: Mapping[str, str] = {},
) -> Survey:
    """With `adapters`, it is of a request that takes the widest of them for each matrix."""
    given = msgspec.structs.asdict(options) | ({"attached": str(attached)} if attached else {})
    given["adapters"] = adapters
    found = checked(library().sm_survey(os.fsencode(header), msgspec.json.encode(given)))
    return msgspec.json.decode(text(found), type=Survey)


def recall(
    header: Path, options: StageOptions, attached: Path | None, adapters: Mapping[str, str]
) -> Survey:
    """The head's survey, if it has sent one."""
    if options.notes:
        with suppress(msgspec.DecodeError):  # another version's
            return msgspec.msgpack.decode(options.notes, type=Survey)
    return survey(header, options, attached, adapters)


def _lookup_tables(names: list[str]) -> tuple[str, ...]:
    """llama.cpp keeps these in RAM. Embeddings that are the output layer too are copied."""
    tables = {"per_layer_token_embd.weight", "position_embd.weight"}
    if "output.weight" in names:
        tables.add("token_embd.weight")
    return tuple(name for name in names if name in tables)


def checkpoint_bytes(found: Survey, options: StageOptions) -> tuple[int, ...]:
    """For each layer. They are kept in RAM, wherever the layer is."""
    return tuple(CHECKPOINTS * options.slots * size for size in found.checkpoint_bytes)


def _cache_bytes(found: Survey, options: StageOptions) -> tuple[int, ...]:
    return tuple(map(sum, zip(found.cache_bytes, checkpoint_bytes(found, options), strict=True)))


def division_of(found: Survey, manifest: Manifest, options: StageOptions) -> Division | None:
    *earlier, last = _cache_bytes(found, options)
    own = [*earlier, last - found.attached_bytes]
    return divide(found.dividing, manifest, options, own) if found.dividing else None


def assess(model: Model, options: StageOptions) -> Traits:
    with header_file(model) as header, attached_file(model, options) as attached:
        found = survey(header, options, attached, adapter_headers(model))

    inexact = _why_inexact(found)
    # The core takes a rewind as long as the context to be a free one.
    rewind = min(found.rewind, options.context - found.journaled)
    names = [blob.name for blob in model.manifest.blobs]
    if not found.causal and "position_embd.weight" in names and options.context > found.context:
        raise UsageError(f"it has {found.context} positions, so --ctx-size cannot be more")
    side = (b for b in model.manifest.blobs if b.name.startswith(ATTACHED) and "embd" not in b.name)
    drafting = sum(blob.size for blob in side if blob.layers and attached)
    return Traits(
        cache_bytes=_cache_bytes(found, options),
        ram_bytes=checkpoint_bytes(found, options),
        division=division_of(found, model.manifest, options),
        work_bytes=(*found.work_bytes[:-1], found.work_bytes[-1] + drafting),
        lean_parts=tuple(
            (size / sum(found.work_bytes), _UNPACKING[kind])
            for kind, size in found.work_by_type.items()
            if kind in _UNPACKING
        ),
        scratch_bytes=found.scratch_bytes,
        rewind=rewind,
        pipelined=rewind > 0 and not found.opaque,
        drafts_only=found.journaled,
        copies=found.purpose == "generate",
        packs=found.packs,
        ram_blobs=_lookup_tables(names),
        expert_blobs=tuple(
            name for name in names if (own := _EXPERTS.match(name)) and int(own[1]) < found.layers
        ),
        disk=disk_needs(model.manifest) if found.window_kernels else None,
        row_bytes=max(
            (found.row_bytes(cut, options.activation_type) for cut in found.cuts), default=0
        ),
        activation_types=tuple(_ROW_BLOCKS),
        inexact=inexact,
        notes=msgspec.msgpack.encode(msgspec.structs.replace(found, weights={})),
        # Without a list, a window's cells stay in order only if the whole context is kept.
        exact_is_free=not inexact and found.window_kernels and (found.listed or not found.slides),
    )


def _why_inexact(found: Survey) -> str:
    if found.opaque:
        return "its state is summed in one order for a token, and in another for a window"
    if not found.flash_attention:
        return "that needs flash attention on an x86-64 CPU with AVX2"
    if found.averages:
        return "its mean is summed in an order that depends on the other inputs"
    if found.pooled and not found.listed:
        return "its attention sums cells in an order that depends on the other slots"
    return ""
