"""Turns a Llama-architecture safetensors checkpoint into one GGUF file, without torch."""

from pathlib import Path

from stagemesh import Progress, Store, UsageError
from stagemesh_llama.importer.checkpoint import Checkpoint, Folder

__all__ = ["Folder", "import_checkpoint"]

QUANTS = ("Q8_0", "F16")
"""The first is the default."""
REVISION = 1
"""Raise it when the same checkpoint would give another file."""


def import_checkpoint(
    checkpoint: Checkpoint, quant: str | None, store: Store, progress: Progress
) -> Path:
    quant = quant or QUANTS[0]
    if quant not in QUANTS:
        raise UsageError(
            f"{checkpoint.label} has no GGUF files, and is imported as {', '.join(QUANTS)}, "
            f"not {quant}. Name one of those, or a GGUF repository."
        )
    key = f"import {REVISION} {checkpoint.version} {checkpoint.label}-{quant}.gguf"
    if not store.find(key):
        from stagemesh_llama.importer.conversion import convert

        with store.make(key) as path:
            if not store.find(key):
                convert(checkpoint, quant, path, progress)
    return store.find(key) or path
