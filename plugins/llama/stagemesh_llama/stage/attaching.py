"""Joins side files to a model: an attached drafter to its last layer, a projector to its first."""

import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Blob, Extent, Model, ProjectorNeeds, Store
from stagemesh_llama.binding import checked, library, text
from stagemesh_llama.stage.manifest import (
    Tensor,
    header_stand_in,
    keep_header,
    list_tensors,
    stand_ins,
)
from stagemesh_llama.stage.survey import ATTACHED, HEADER


class SideFile(Struct, frozen=True):
    kind: str
    """Empty if it is a whole model."""
    tensors: list[Tensor]


def read_side_file(paths: list[str], header: str, whole: bool = True) -> SideFile:
    tensors = list_tensors(paths, header, whole)
    return SideFile(text(checked(library().sm_attached_kind(os.fsencode(header)))), tensors)


def attach(model: Model, side: SideFile, header: bytes, store: Store) -> Model:
    """Every stage gets its header, which says what it reads. It may borrow the embeddings."""
    manifest, last = model.manifest, model.manifest.layers - 1
    kept: Path = keep_header(header, store)
    parts = [Tensor(HEADER, str(kept), 0, len(header)), *side.tensors]
    hashes = stand_ins(side.tensors) | {HEADER: header_stand_in(kept)}
    own = [
        replace(blob, layers=tuple(sorted({*blob.layers, last})))
        if blob.name.startswith("token_embd.")
        else blob
        for blob in manifest.blobs
    ]
    added = [
        Blob(
            ATTACHED + part.name,
            hashes[part.name],
            part.size,
            () if part.name == HEADER else (last,),
        )
        for part in parts
    ]
    return replace(
        model,
        manifest=replace(manifest, attached=side.kind, blobs=(*own, *added)),
        extents={**model.extents, **{hashes[p.name]: Extent(p.path, p.offset) for p in parts}},
    )


def attach_projector(model: Model, path: Path, needs: ProjectorNeeds) -> Model:
    """The whole file is one blob, as mtmd reads nothing less."""
    manifest, size = model.manifest, path.stat().st_size
    (sha256,) = stand_ins([Tensor(manifest.PROJECTOR, str(path), 0, size)]).values()
    blobs = (*manifest.blobs, Blob(manifest.PROJECTOR, sha256, size, (0,)))
    return replace(
        model,
        manifest=replace(manifest, projector=needs, blobs=blobs),
        extents={**model.extents, sha256: Extent(str(path))},
    )
