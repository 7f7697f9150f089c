"""Describes a LoRA adapter's file as blobs, each of the layers that read it."""

from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Blob, Extent, Model, StageOptions, UsageError
from stagemesh_llama.stage.manifest import Tensor, list_tensors, stand_ins
from stagemesh_llama.stage.survey import HEADER, header_file, scratch_file, survey


class AdapterFile(Struct, frozen=True):
    blobs: Model
    unused: list[str]
    """Its tensors that llama.cpp's graph of this model does not read."""


def read_adapter(model: Model, path: str) -> AdapterFile:
    """Its header is the start of its file, so the store gets nothing."""
    with scratch_file() as copy:
        tensors = list_tensors([path], str(copy))
    with header_file(model) as header:
        found = survey(header, StageOptions(context=256, slots=1, width=16), adapters={"": path})
    read = found.weights
    used = [t for t in tensors if t.name in read and t.name.endswith((".lora_a", ".lora_b"))]
    if not used:
        raise UsageError(
            f"it changes no matrix of the {found.architecture} architecture that llama.cpp can "
            "adapt. Merge it into the model, and serve that"
        )
    if not found.cuts.keys() >= set(model.manifest.cuts):
        raise UsageError("the model could not be cut with it. Merge the two, and serve that")
    parts = [Tensor(HEADER, path, 0, min(tensor.offset for tensor in tensors)), *used]
    hashes = stand_ins(parts)
    blobs = tuple(Blob(p.name, hashes[p.name], p.size, read.get(p.name, ())) for p in parts)
    extents = {hashes[part.name]: Extent(part.path, part.offset) for part in parts}
    return AdapterFile(
        Model(replace(model.manifest, blobs=blobs, hashed=False), extents),
        sorted({tensor.name for tensor in tensors} - {tensor.name for tensor in used}),
    )
