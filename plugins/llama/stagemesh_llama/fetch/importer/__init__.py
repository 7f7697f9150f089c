"""Turns a Llama, SmolVLM or BERT safetensors checkpoint into GGUF, without torch."""

from collections.abc import Callable
from pathlib import Path

from stagemesh import Progress, Store, UsageError
from stagemesh_llama.fetch.importer.checkpoint import (
    BERTS,
    SEEING,
    Checkpoint,
    Folder,
    read_architecture,
)

__all__ = ["PROJECTOR", "Folder", "has_projector", "import_checkpoint"]

DIRECT = ("Q8_0", "F16")
THROUGH_F16 = ("Q4_K_M",)
PROJECTOR = "MMPROJ"
"""In place of a quant, it names the checkpoint's projector."""
REVISION = 2
"""Raise it when files that were imported earlier are wrong. Each is then imported again."""


def has_projector(checkpoint: Checkpoint) -> bool:
    return read_architecture(checkpoint, lambda what, done, total: None) == SEEING


def import_checkpoint(
    checkpoint: Checkpoint, quant: str | None, store: Store, progress: Progress
) -> Path:
    # Encoders are small, and eight bits change the order of documents.
    quant = quant or ("F16" if read_architecture(checkpoint, progress) in BERTS else "Q8_0")
    projector = quant == PROJECTOR and has_projector(checkpoint)
    if quant not in (known := DIRECT + THROUGH_F16) and not projector:
        raise UsageError(
            f"{checkpoint.label} has no GGUF files, and is imported as {', '.join(known)}, "
            f"not {quant}. Name one of those, or a GGUF repository."
        )
    key = f"import {REVISION} {checkpoint.version} {checkpoint.label}-{quant}.gguf"

    def write(path: Path) -> None:
        # numpy and gguf are slow to import, and a model that is already imported needs neither.
        from stagemesh_llama.fetch.importer.conversion import convert
        from stagemesh_llama.fetch.importer.quantizer import quantize

        if quant not in THROUGH_F16:
            convert(checkpoint, "F16" if projector else quant, path, progress, projector)
            return
        half = _made(store, f"{key}.f16", lambda to: convert(checkpoint, "F16", to, progress))
        try:
            quantize(half, quant, path, progress)
        finally:
            half.unlink()

    return _made(store, key, write)


def _made(store: Store, key: str, write: Callable[[Path], None]) -> Path:
    if found := store.find(key):
        return found
    with store.make(key) as path:
        # Another process may have made it while this one waited for its turn.
        if not store.find(key):
            write(path)
    return store.find(key) or path
