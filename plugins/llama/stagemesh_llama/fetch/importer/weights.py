"""The tensors that a configuration implies, matched with those of its checkpoint."""

from collections.abc import Iterable

import gguf
from gguf import GGMLQuantizationType as Type
from msgspec import Struct

from stagemesh import UsageError
from stagemesh_llama.fetch.importer.checkpoint import Checkpoint, Tensor, unsupported


class Weight(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    rotary: bool = False
    optional: bool = False
    unrounded: bool = False

    def stored_as(self, quant: str) -> Type:
        if len(self.shape) == 1 or self.unrounded:
            return Type.F32
        fits_blocks = self.shape[1] % gguf.GGML_QUANT_SIZES[Type[quant]][0] == 0
        return Type[quant] if fits_blocks else Type.F16


def pair(
    checkpoint: Checkpoint,
    expected: Iterable[tuple[str, Weight]],
    tensors: dict[str, Tensor],
    family: str,
) -> list[tuple[Weight, Tensor]]:
    pairs = []
    for name, weight in expected:
        if tensor := tensors.pop(name, None):
            if tensor.shape != weight.shape:
                raise UsageError(
                    f"{tensor.path} does not match config.json: {name} has the shape "
                    f"{tensor.shape}, not {weight.shape}."
                )
            pairs.append((weight, tensor))
        elif not weight.optional:
            raise UsageError(f"{checkpoint.label} lacks {name}, which its config.json implies.")
    for name in tensors:
        if not name.endswith("rotary_emb.inv_freq"):
            raise unsupported(checkpoint, f"{family} has no place for its tensor {name}")
    return pairs
