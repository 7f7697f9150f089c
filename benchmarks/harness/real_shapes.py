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
    architecture: str = "llama"
    cached_heads: int = 8
    experts: int = 0
    used_experts: int = 4
    attention: Type = Type.Q4_K
    forward: Type = Type.Q4_K
    finer: Type = Type.Q6_K
    """Of the `down` matrices in every other layer, and of `v` where it is like the rest."""


LLAMA_8B = Shape(32, 4096, 14336, 32, 128, 128256)
LLAMA_70B = Shape(80, 8192, 28672, 64, 128, 128256)
QWEN3_30B = Shape(48, 2048, 768, 32, 128, 151936, "qwen3moe", 4, 128, 8)
"""These three at Q4_K_M."""
QWEN35_35B = Shape(
    40, 2048, 512, 16, 256, 248320, "qwen35moe", 2, 256, 8, Type.Q8_0, Type.Q4_K, Type.Q5_K
)
GPT_OSS_20B = Shape(
    24, 2880, 2880, 64, 64, 201088, "gpt-oss", 8, 32, 4, Type.Q8_0, Type.MXFP4, Type.MXFP4
)
GPT_OSS_120B = GPT_OSS_20B._replace(layers=36, experts=128)

_STATE, _STATE_HEADS, _KEY_HEADS = 128, 32, 16  # of Qwen3.5's recurrent layers
_KEYS = {
    "gpt-oss": {"attention.sliding_window": 128},
    "qwen35moe": {
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.state_size": _STATE,
        "ssm.inner_size": _STATE * _STATE_HEADS,
        "ssm.time_step_rank": _STATE_HEADS,
        "ssm.group_count": _KEY_HEADS,
    },
}
_FIRST_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁w"]
_SMALL_SCALES = {
    Type.Q8_0: (0, np.float16([1e-5]).tobytes()),
    Type.Q3_K: (108, np.float16([1e-5]).tobytes()),
    Type.Q4_K: (0, np.float16([4e-6, 3e-5]).tobytes()),
    Type.Q5_K: (0, np.float16([2e-6, 3e-5]).tobytes()),
    Type.Q6_K: (208, np.float16([1e-6]).tobytes()),
    Type.IQ3_XXS: (0, np.float16([4e-6]).tobytes()),
    Type.IQ4_XS: (0, np.float16([1e-6]).tobytes()),
    Type.MXFP4: (0, bytes([115])),
}
"""Where a block of each type keeps its scales, and some with which a layer changes little."""


def _attention(shape, finer):
    queries, cached = shape.heads * shape.head_size, shape.cached_heads * shape.head_size
    gates = queries * (shape.architecture == "qwen35moe")
    kind, width = shape.attention, shape.width
    yield "attn_q.weight", kind, (queries + gates, width)
    yield "attn_k.weight", kind, (cached, width)
    yield "attn_v.weight", finer if kind == shape.forward else kind, (cached, width)
    yield "attn_output.weight", kind, (width, queries)
    if shape.architecture.startswith("qwen"):
        yield from ((f"attn_{part}_norm.weight", Type.F32, (shape.head_size,)) for part in "qk")


def _delta_net(shape):
    values = _STATE * _STATE_HEADS
    mixed = values + 2 * _STATE * _KEY_HEADS
    inputs = {"attn_qkv": mixed, "attn_gate": values}
    for name, rows in (inputs | dict.fromkeys(("ssm_alpha", "ssm_beta"), _STATE_HEADS)).items():
        yield f"{name}.weight", shape.attention, (rows, shape.width)
    yield "ssm_out.weight", shape.attention, (shape.width, values)
    yield "ssm_conv1d.weight", Type.F32, (mixed, 4)
    yield "ssm_norm.weight", Type.F32, (_STATE,)
    yield from ((name, Type.F32, (_STATE_HEADS,)) for name in ("ssm_a", "ssm_dt.bias"))


def _forward(shape, suffix, kind, down, *experts):
    yield f"ffn_gate{suffix}.weight", kind, (*experts, shape.inner, shape.width)
    yield f"ffn_up{suffix}.weight", kind, (*experts, shape.inner, shape.width)
    yield f"ffn_down{suffix}.weight", down, (*experts, shape.width, shape.inner)


def _layer(shape, number):
    hybrid, oss = shape.architecture == "qwen35moe", shape.architecture == "gpt-oss"
    finer, row = shape.finer if number % 2 else shape.forward, (shape.width,)
    tensors = [*(_delta_net(shape) if hybrid and number % 4 < 3 else _attention(shape, finer))]
    if shape.experts:
        tensors += _forward(shape, "_exps", shape.forward, finer, shape.experts)
        tensors.append(("ffn_gate_inp.weight", Type.F32, (shape.experts, shape.width)))
    else:
        tensors += _forward(shape, "", shape.forward, finer)
    if hybrid:
        tensors += _forward(shape, "_shexp", shape.attention, shape.attention)
        tensors.append(("ffn_gate_inp_shexp.weight", Type.F32, row))
    if oss:
        tensors += [(n.replace("weight", "bias"), Type.F32, size[:-1]) for n, _, size in tensors]
        tensors.append(("attn_sinks.weight", Type.F32, (shape.heads,)))
    norms = "attn", "post_attention" if hybrid or oss else "ffn"
    return [*((f"{name}_norm.weight", Type.F32, row) for name in norms), *tensors]


def _write_header(path, shape, ends):
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.cached_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.used_experts)
        writer.add_expert_feed_forward_length(shape.inner)
    for key, value in _KEYS.get(shape.architecture, {}).items():
        writer.add_uint32(f"{shape.architecture}.{key}", value)
    if shape.architecture == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(shape.inner)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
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
    ends = (Type.Q8_0, Type.Q8_0) if shape.attention == Type.Q8_0 else (Type.Q4_K, Type.Q6_K)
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
            values -= name.endswith("ssm_a")  # a state must decay
            writer.write_tensor_data(values.astype(np.float32))
        else:
            writer.write_tensor_data(blocks(kind, size, _SMALL_SCALES[kind][1]))
    writer.close()
    return path


def words(numbers):
    return " ".join(f"w{number}" for number in numbers)
