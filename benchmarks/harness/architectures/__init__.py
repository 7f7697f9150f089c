"""Tiny models of unlike architectures, with random weights and no tokenizer.

Each `.xz` file here is a GGUF header alone, copied from what benchmarks/architectures generates.
"""

import lzma
import math
import os
from pathlib import Path

import gguf
import numpy as np

HEADERS = {path.name.split(".")[0]: path for path in sorted(Path(__file__).parent.glob("*.xz"))}


def write_model(header, path):
    """Its weights are as large as training leaves them, so every layer shows in the logits."""
    path.write_bytes(lzma.decompress(header.read_bytes()))
    os.truncate(path, 1 << 30)
    reader = gguf.GGUFReader(path, "r+")
    tensors = reader.tensors
    for key, field in reader.fields.items():
        if key.endswith("indexer.top_k"):
            field.parts[-1][0] = 16  # so that short prompts have positions to leave out
    random = np.random.default_rng(0)
    pool = random.standard_normal(65521, np.float32)
    for tensor in tensors:
        name = tensor.name
        values = np.resize(np.roll(pool, random.integers(pool.size)), tensor.data.shape)
        if "ssm_a" in name:
            values = -np.abs(values) / 10
        elif name.endswith("bias"):
            values /= 10
        elif values.size == values.shape[-1] or "norm" in name or name.endswith("scale"):
            values = 1 + values / 10
        else:
            values /= math.sqrt(values.shape[-1])
        tensor.data[...] = values
    os.truncate(path, max(tensor.data_offset + tensor.n_bytes for tensor in tensors))
    return path
