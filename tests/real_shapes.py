"""GGUF files with the shapes and weight types of large models, which are too big to download.

`outline` writes the header and a hole, which is enough to plan with. `reciter` writes random layers
that cost what real ones do, and an output layer that follows each word ` wN` with ` wN+1`.
"""

import os
from math import prod
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    head_size: int
    vocabulary: int
    experts: int = 0


LLAMA_8B = Shape(32, 4096, 14336, 32, 128, 128256)
LLAMA_70B = Shape(80, 8192, 28672, 64, 128, 128256)
"""Both at Q4_K_M."""
GPT_OSS_20B = Shape(24, 2880, 2880, 64, 64, 201088, experts=32)
GPT_OSS_120B = GPT_OSS_20B._replace(layers=36, experts=128)

CACHED_HEADS = 8
_FIRST_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁w"]
_SMALL_SCALES = {
    Type.Q8_0: (0, np.float16([1e-5]).tobytes()),
    Type.Q4_K: (0, np.float16([4e-6, 3e-5]).tobytes()),
    Type.Q6_K: (208, np.float16([1e-6]).tobytes()),
    Type.MXFP4: (0, bytes([115])),
}
"""Where a block of each type keeps its scales, and some with which a layer changes little."""


def _layer(shape, number):
    width, inner, experts = shape.width, shape.inner, shape.experts
    queries, cached = shape.heads * shape.head_size, CACHED_HEADS * shape.head_size
    attention = {"q": (queries, width), "k": (cached, width), "v": (cached, width)}
    attention["output"] = (width, queries)
    forward = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    yield "attn_norm.weight", Type.F32, (width,)
    if not experts:
        yield "ffn_norm.weight", Type.F32, (width,)
        for block, matrices in ("attn", attention), ("ffn", forward):
            for part, size in matrices.items():
                finer = part in ("v", "down") and number % 2
                yield f"{block}_{part}.weight", Type.Q6_K if finer else Type.Q4_K, size
        return
    yield "post_attention_norm.weight", Type.F32, (width,)
    yield "attn_sinks.weight", Type.F32, (shape.heads,)
    matrices = [(f"attn_{part}", Type.Q8_0, size) for part, size in attention.items()]
    matrices += [(f"ffn_{p}_exps", Type.MXFP4, (experts, *size)) for p, size in forward.items()]
    for name, kind, size in [*matrices, ("ffn_gate_inp", Type.F32, (experts, width))]:
        yield f"{name}.weight", kind, size
        yield f"{name}.bias", Type.F32, size[:-1]


def _write_header(path, shape, ends):
    writer = gguf.GGUFWriter(path, "gpt-oss" if shape.experts else "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(CACHED_HEADS)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(4)
        writer.add_expert_feed_forward_length(shape.inner)
        writer.add_sliding_window(128)
    words = shape.vocabulary - len(_FIRST_TOKENS)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_FIRST_TOKENS, *(f"▁w{number}" for number in range(words))])
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (words + 1)])
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")

    table = (shape.vocabulary, shape.width)
    tensors = [("token_embd.weight", ends[0], table), ("output.weight", ends[1], table)]
    tensors.append(("output_norm.weight", Type.F32, (shape.width,)))
    for number in range(shape.layers):
        tensors += [(f"blk.{number}.{name}", *rest) for name, *rest in _layer(shape, number)]
    for name, kind, size in tensors:
        packed = gguf.quant_shape_to_byte_shape(size, kind)
        writer.add_tensor_info(name, packed, np.dtype(np.uint8), prod(packed), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer, tensors


def outline(path, shape):
    ends = (Type.Q8_0, Type.Q8_0) if shape.experts else (Type.Q4_K, Type.Q6_K)
    writer, _ = _write_header(path, shape, ends)
    weights = sum(tensor.nbytes + 32 for tensor in writer.tensors[0].values())
    writer.close()
    os.truncate(path, path.stat().st_size + weights)
    return path


def reciter(path, shape):
    rng = np.random.default_rng(0)

    def blocks(kind, size, scales):
        """A long run of random ones, repeated."""
        count, length = gguf.GGML_QUANT_SIZES[kind]
        run = rng.integers(256, size=(min(prod(size) // count, 1_000_003), length), dtype=np.uint8)
        at = _SMALL_SCALES[kind][0]
        run[:, at : at + len(scales)] = list(scales)
        return np.resize(run, (*size[:-1], size[-1] // count * length))

    writer, tensors = _write_header(path, shape, (Type.Q8_0, Type.Q8_0))
    codes = blocks(Type.Q8_0, (shape.vocabulary, shape.width), np.float16([0.01]).tobytes())
    writer.write_tensor_data(codes)
    writer.write_tensor_data(np.roll(codes, 1, axis=0))
    for name, kind, size in tensors[2:]:
        if kind == Type.F32:
            values = np.ones(size) if "norm" in name else rng.normal(0, 0.01, size)
            writer.write_tensor_data(values.astype(np.float32))
        else:
            writer.write_tensor_data(blocks(kind, size, _SMALL_SCALES[kind][1]))
    writer.close()
    return path


def words(numbers):
    return " ".join(f"w{number}" for number in numbers)
