"""A stage in this process. It blocks, and llama.cpp may abort it: see `child.py`."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from stagemesh import Device, Hardware, Model, Opening, Outcome, StageOptions, StageOutput, Window
from stagemesh_llama.binding import checked, ffi, library, text
from stagemesh_llama.devices import offload
from stagemesh_llama.survey import HEADER, header_file, survey

_outcomes = msgspec.json.Decoder(list[Outcome])


class Report(Struct, frozen=True):
    graphs_reused: int
    weight_bytes: dict[str, int]
    cache_bytes: dict[str, int]


class NativeStage:
    def __init__(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        gpus: Sequence[Device] = (),
    ) -> None:
        self._vocabulary = model.manifest.vocabulary
        with header_file(model) as header:
            found = survey(header, options)
            settings = {
                "header": str(header),
                "extents": {
                    blob.name: msgspec.structs.astuple(model.extents[blob.sha256])
                    for blob in model.manifest.needed(layers)
                    if blob.name != HEADER
                },
                "options": options,
                "start": layers.start,
                "end": layers.stop,
                "layers": found.layers,
                "inputs": found.cuts[layers.start] if layers.start else [],
                "outputs": found.cuts[layers.stop] if layers.stop < found.layers else [],
                "pooled": found.pooled,
                "repack": not (options.exact or found.window_kernels),
                "threads": hardware.threads,
                "cpu_moe": hardware.cpu_moe,
                **msgspec.structs.asdict(offload(model, found, layers, hardware, gpus)),
            }
            opened = checked(library().sm_stage_open(msgspec.json.encode(settings)))
        self._stage = ffi.gc(opened, library().sm_stage_close)
        self.row_bytes = found.row_bytes(layers.start)
        self._out_bytes = found.row_bytes(layers.stop)

    def run(self, windows: Sequence[Window], activations: bytes) -> StageOutput:
        tokens = [token for window in windows for token in window.tokens]
        openings = [_opening(w.opening) if w.opening else ffi.NULL for w in windows]
        described = [
            (
                w.slot,
                w.position,
                len(w.tokens),
                w.outputs,
                -1 if w.checkpoint is None else w.checkpoint,
                w.embed,
                opening,
            )
            for w, opening in zip(windows, openings, strict=True)
        ]
        out = bytearray(len(tokens) * self._out_bytes)
        rows = ffi.from_buffer("float[]", activations), ffi.from_buffer("float[]", out)
        outcomes = library().sm_stage_run(self._stage, described, len(windows), tokens, *rows)
        return StageOutput(bytes(out), _outcomes.decode(text(checked(outcomes))))

    def logits(self, index: int) -> memoryview:
        """After the last frame's token number `index`, which must have been an output."""
        pointer = checked(library().sm_stage_logits(self._stage, index))
        return memoryview(ffi.buffer(pointer, 4 * self._vocabulary)[:])

    def report(self) -> Report:
        return msgspec.json.decode(text(library().sm_stage_report(self._stage)), type=Report)

    def close(self) -> None:
        ffi.release(self._stage)


def _opening(opening: Opening) -> Any:
    sampling = msgspec.structs.replace(opening.sampling, seed=(opening.sampling.seed or 0) % 2**64)
    fields = {
        "sampling": sampling,
        "constraint": opening.constraint.decode(),
        "answer": opening.answer,
    }
    return ffi.new("char[]", msgspec.json.encode(fields))
