"""Random LoRA adapters for any GGUF model, laid out as llama.cpp's converter writes them."""

import json
import re

import gguf
import numpy as np

from stagemesh.runtime.weights.adapting import joined, keyed
from stagemesh_llama.binding import checked, library, text
from stagemesh_llama.stage.adapters import read_adapter

MATRICES = r"blk\.\d+\.(attn|ffn|ssm)_(?!conv|.*norm).*\.weight"


def adapter(path, model, seed=0, targets=MATRICES, rank=4, kind=np.float16, keys=None, more=None):
    """It changes the matrices whose names match `targets`, by about a third of their size.

    `keys` replace its metadata, and `more` its tensors. In either, None leaves one out.
    """
    reader, rng = gguf.GGUFReader(model), np.random.default_rng(seed)
    usual = {
        "general.architecture": reader.fields["general.architecture"].contents(),
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 2.0 * rank,
    }
    tensors = {}
    for tensor in reader.tensors:
        *experts, rows, columns = map(int, [*tensor.shape, 1][: max(len(tensor.shape), 2)][::-1])
        if re.fullmatch(targets, tensor.name) and rows > 1:
            a = rng.standard_normal((*experts, rank, columns)) / columns**0.5
            b = rng.standard_normal((*experts, rows, rank)) / rank**0.5 / 6
            if tensor.name == "token_embd.weight":
                a, b = b, a.T * columns**0.5
            tensors |= {f"{tensor.name}.lora_a": a, f"{tensor.name}.lora_b": b}

    keys = usual | (keys or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    adders = {str: writer.add_string, float: writer.add_float32, list: writer.add_array}
    for key, value in keys.items():
        if value is not None:
            adders[type(value)](key, value)
    for name, values in (tensors | (more or {})).items():
        if values is not None:
            writer.add_tensor(name, np.ascontiguousarray(values, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def adapted(model, *paths):
    """The model with them, and their keys."""
    read = [keyed("", read_adapter(model, str(path)).blobs, lambda *_: None) for path in paths]
    return joined(model, read), [each.id for each in read]


def upstream_logits(model, adapters, tokens):
    """After the last token, with llama.cpp's own loader. `adapters` are files with their scales."""
    files = [(str(file), scale) for file, scale in adapters]
    asked = json.dumps({"model": str(model), "adapters": files, "tokens": tokens})
    given = checked(library().sm_upstream_logits(asked.encode()))
    return np.array(json.loads(text(given)), np.float32)
