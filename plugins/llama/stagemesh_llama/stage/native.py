"""A stage in this process. It blocks, and llama.cpp may abort it: see `child.py`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import (
    AnyWindow,
    Device,
    Hardware,
    Model,
    Move,
    Share,
    StageOptions,
    StageOutput,
    available_memory,
)
from stagemesh_llama.binding import checked, failure, ffi, library, text
from stagemesh_llama.calls import Hands, decode_outcomes
from stagemesh_llama.stage.devices import offload
from stagemesh_llama.stage.disks import disk_blobs
from stagemesh_llama.stage.sharing import Slice, crew_settings, slice_of
from stagemesh_llama.stage.survey import (
    ATTACHED,
    HEADER,
    Survey,
    adapter_headers,
    attached_file,
    division_of,
    header_file,
    recall,
)


class Report(Struct, frozen=True):
    graphs_reused: int
    looks_at_files: int
    pooled: bool
    weight_bytes: dict[str, int]
    cache_bytes: dict[str, int]
    expert_bytes: dict[str, int]
    """Of those on disk: the bytes that were `wanted`, `missed`, and `read` with wrong guesses."""


class NativeStage:
    def __init__(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        gpus: Sequence[Device] = (),
        hands: Hands | None = None,
    ) -> None:
        self._vocabulary = model.manifest.vocabulary
        with stage_settings(model, layers, options, hardware, gpus, hands) as (settings, found):
            opened = checked(library().sm_stage_open(msgspec.json.encode(settings)))
        self._stage = ffi.gc(opened, library().sm_stage_close)
        self.row_bytes = found.row_bytes(layers.start, options.activation_type)

    def run(self, windows: Sequence[AnyWindow], activations: bytes) -> StageOutput:
        output = self._give(windows, activations)
        rows = ffi.buffer(output.activations, output.activation_bytes)[:]
        return StageOutput(rows, *decode_outcomes(ffi.string(output.outcomes)))

    def move(self, move: Move) -> str:
        return msgspec.json.decode(ffi.string(self._give(move, b"").outcomes), type=str)

    def _give(self, message: object, activations: bytes) -> Any:
        encoded = msgspec.msgpack.encode(message)
        frame = encoded, len(encoded), activations, len(activations)
        return self._checked(library().sm_stage_run(self._stage, *frame))

    def follow(self) -> None:
        """Compute this node's share of the leader's next pass."""
        self._checked(library().sm_stage_follow(self._stage))

    def _checked(self, result: Any) -> Any:
        if not result:
            raise failure(library().sm_stage_failure(self._stage), text(library().sm_error()))
        return result

    def serve(self, socket: int, alarm: int) -> None:
        """Answer frames until the socket ends."""
        library().sm_stage_serve(self._stage, socket, alarm)

    def logits(self, index: int) -> memoryview:
        """After the last frame's token number `index`, which must have been an output."""
        pointer = checked(library().sm_stage_logits(self._stage, index))
        return memoryview(ffi.buffer(pointer, 4 * self._vocabulary)[:])

    def report(self) -> Report:
        return msgspec.json.decode(text(library().sm_stage_report(self._stage)), type=Report)

    def close(self) -> None:
        ffi.release(self._stage)


@contextmanager
def stage_settings(
    model: Model,
    layers: range,
    options: StageOptions,
    hardware: Hardware,
    gpus: Sequence[Device],
    hands: Hands | None,
) -> Iterator[tuple[dict[str, Any], Survey]]:
    """For `sm_stage_open`. They name files that last as long as the block."""
    share = hands.share if hands else Share()
    with header_file(model) as header, attached_file(model, options) as attached:
        found = recall(header, options, attached, adapters := adapter_headers(model))
        extents, slices = _sources(model, layers, found, options, share)
        own = {n.removeprefix(ATTACHED): e for n, e in extents.items() if n.startswith(ATTACHED)}
        settings = {
            "header": str(header),
            "extents": extents,
            "files": sorted({e[0] for e in extents.values()} | {s.path for s in slices.values()}),
            "slices": slices,
            "crew": hands and found.dividing and crew_settings(hands, found.dividing),
            "attached": {"header": str(attached), "extents": own} if attached and own else None,
            "adapters": adapters,
            "taps": found.taps if attached else (),
            "options": replace(options, attached_tokens=0) if share.rank else options,
            "start": layers.start,
            "end": layers.stop,
            "layers": found.layers,
            "inputs": found.cuts[layers.start] if layers.start else [],
            "outputs": found.cuts[layers.stop] if layers.stop < found.layers else [],
            "pooled": found.pooled,
            "packs": found.packs,
            "journaled": found.journaled,
            "repack": not (options.exact or found.window_kernels or hands),
            "threads": hardware.threads,
            "on_disk": hardware.on_disk,
            "experts": list(disk_blobs(model.manifest)),
            **msgspec.structs.asdict(offload(found, layers, hardware, gpus)),
        }
        yield settings, found


def _sources(
    model: Model, layers: range, found: Survey, options: StageOptions, share: Share
) -> tuple[dict[str, tuple[str, int, bool]], dict[str, Slice]]:
    """Tensors are read ahead of the first frame as far as memory allows, and experts last."""
    division = division_of(found, model.manifest, options) if len(share.weights) > 1 else None
    extents, slices, room = {}, {}, available_memory()
    for blob in sorted(model.manifest.needed(layers), key=lambda blob: "_exps." in blob.name):
        name = blob.name
        if name.removeprefix(ATTACHED) in (HEADER, model.manifest.PROJECTOR):
            continue
        if not division or division.needs_whole(name, share):
            extent, room = model.extents[blob.sha256], room - blob.size
            extents[name] = extent.path, extent.offset, room >= 0
        slicing = division and division.sliced.get(name)
        if found.dividing and slicing and (size := slicing.size(share)):
            origin, room = found.dividing.scheme.weights[name], room - size
            slices[name] = slice_of(blob, origin, slicing, model, share, room >= 0)
    return extents, slices
