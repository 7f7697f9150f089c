"""Llama's parameters and tensors as llama.cpp expects them, written a few rows at a time."""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from stagemesh import Progress
from stagemesh_llama.fetch.importer import bert, vision
from stagemesh_llama.fetch.importer.checkpoint import (
    BERTS,
    ELEMENTS,
    SEEING,
    Checkpoint,
    Config,
    Generation,
    Rope,
    Tensor,
    read_architecture,
    read_config,
    read_generation,
    read_tensors,
    unsupported,
)
from stagemesh_llama.fetch.importer.vocabulary import write_vocabulary
from stagemesh_llama.fetch.importer.weights import Weight, pair

CHUNK_ELEMENTS = 1 << 20


def convert(
    checkpoint: Checkpoint, quant: str, path: Path, progress: Progress, projector: bool = False
) -> None:
    # Whatever can be refused from the small files is refused before the weights are downloaded.
    architecture = read_architecture(checkpoint, progress)
    is_bert = architecture in BERTS
    writer = gguf.GGUFWriter(path, "clip" if projector else "bert" if is_bert else "llama")
    # Nothing here names the checkpoint's place, so every machine makes the same bytes.
    writer.add_type(gguf.GGUFType.MMPROJ if projector else gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if projector or is_bert:
        pairs = (vision.describe if projector else bert.describe)(writer, checkpoint, progress)
        rope_factors, head_size = np.empty(0, np.float32), 1
    else:
        config = read_config(checkpoint, progress)
        _write_parameters(writer, config)
        _write_sampling(writer, read_generation(checkpoint, progress))
        rope_factors, head_size = _write_rope(writer, checkpoint, config), config.head_size
        write_vocabulary(writer, checkpoint, config, progress)
        tensors = read_tensors(checkpoint, progress)
        tensors = vision.of_the_text(tensors) if architecture == SEEING else tensors
        pairs = pair(checkpoint, _expected(config), tensors, "Llama")

    if rope_factors.size:
        shape = rope_factors.shape
        writer.add_tensor_info("rope_freqs.weight", shape, rope_factors.dtype, rope_factors.nbytes)
    total = 0
    for weight, _ in pairs:
        kind = weight.stored_as(quant)
        size = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, kind))
        writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), size, kind)
        total += size
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    what, done = f"Importing {Path(checkpoint.label).name} as {quant}", 0
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        file.write(rope_factors.tobytes())
        for weight, tensor in pairs:
            writer.write_padding(file, file.tell())
            for rows in _rows(tensor, head_size, weight.rotary):
                done += file.write(gguf.quantize(rows, weight.stored_as(quant)).tobytes())
                progress(what, done, total)
        writer.write_padding(file, file.tell())


def _write_parameters(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config.num_hidden_layers)
    # llama.cpp's Llama attends to everything, which equals a sliding window only up to its length.
    writer.add_context_length(min(config.max_position_embeddings, config.sliding_window or 2**31))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_vocab_size(config.vocab_size)


def _write_sampling(writer: gguf.GGUFWriter, given: Generation) -> None:
    numbers = {
        "temp": given.temperature,
        "top_p": given.top_p,
        "min_p": given.min_p,
        "penalty_repeat": given.repetition_penalty,
    }
    for key, value in numbers.items():
        if value is not None:
            writer.add_float32(f"general.sampling.{key}", value)
    if given.top_k is not None:
        writer.add_int32("general.sampling.top_k", max(given.top_k, 0))


def _write_rope(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, config: Config
) -> NDArray[np.float32]:
    """Returns a divisor for each frequency, if the scaling needs them."""
    rope = config.rope_parameters or config.rope_scaling or Rope()
    base = rope.rope_theta or config.rope_theta
    trained = rope.original_max_position_embeddings or config.max_position_embeddings
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(base)
    match kind := (rope.rope_type or rope.type).lower():
        case "default":
            pass
        case "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope.factor)
        case "yarn" if rope.truncate:
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(rope.factor)
            writer.add_rope_scaling_orig_ctx_len(trained)
            sharpening = rope.attention_factor
            if sharpening is None and rope.mscale and rope.mscale_all_dim:
                growth = 0.1 * math.log(max(rope.factor, 1))
                sharpening = (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
            given = {
                "attn_factor": sharpening,
                "beta_fast": rope.beta_fast,
                "beta_slow": rope.beta_slow,
            }
            for name, value in given.items():
                if value:
                    writer.add_float32(f"llama.rope.scaling.yarn_{name}", value)
        case "llama3" if rope.high_freq_factor > rope.low_freq_factor:
            # Fast frequencies stay, slow ones are divided by the factor, and the rest are blended.
            exponents = np.arange(0, config.head_size, 2) / config.head_size
            turns = trained / (2 * np.pi * base**exponents)
            blend = np.interp(turns, (rope.low_freq_factor, rope.high_freq_factor), (0, 1))
            return np.asarray(1 / ((1 - blend) / rope.factor + blend), np.float32)
        case _:
            raise unsupported(checkpoint, f"its rope scaling, {kind}, has no equal in llama.cpp")
    return np.empty(0, np.float32)


def _expected(config: Config) -> Iterator[tuple[str, Weight]]:
    """Each tensor that this configuration implies, by its name in the checkpoint."""
    width, inner = config.hidden_size, config.intermediate_size
    q, kv = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    table = (config.vocab_size, width)
    yield "model.embed_tokens.weight", Weight("token_embd.weight", table)
    for layer in range(config.num_hidden_layers):
        for theirs, ours, shape in (
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (q, width)),
            ("self_attn.k_proj", "attn_k", (kv, width)),
            ("self_attn.v_proj", "attn_v", (kv, width)),
            ("self_attn.o_proj", "attn_output", (width, q)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("mlp.gate_proj", "ffn_gate", (inner, width)),
            ("mlp.up_proj", "ffn_up", (inner, width)),
            ("mlp.down_proj", "ffn_down", (width, inner)),
        ):
            source, name = f"model.layers.{layer}.{theirs}", f"blk.{layer}.{ours}"
            rotary = ours in ("attn_q", "attn_k")
            yield f"{source}.weight", Weight(f"{name}.weight", shape, rotary)
            if len(shape) == 2:
                yield f"{source}.bias", Weight(f"{name}.bias", shape[:1], rotary, optional=True)
    yield "model.norm.weight", Weight("output_norm.weight", (width,))
    yield "lm_head.weight", Weight("output.weight", table, optional=config.tie_word_embeddings)


def _rows(tensor: Tensor, head_size: int, rotary: bool) -> Iterator[NDArray[np.float32]]:
    """Reads rather than maps, so that the checkpoint never counts as this process's memory."""
    count, width = tensor.shape[0], math.prod(tensor.shape[1:])
    step = head_size * max(1, CHUNK_ELEMENTS // (width * head_size))
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, count, step):
            values = np.fromfile(file, ELEMENTS[tensor.dtype], min(step, count - start) * width)
            if tensor.dtype == "BF16":
                values = (values.astype(np.uint32) << 16).view(np.float32)
            if rotary:
                # The checkpoint pairs a head's rows i and i + half; llama.cpp pairs neighbours.
                values = values.reshape(-1, 2, head_size // 2, width).swapaxes(1, 2)
            yield values.astype(np.float32, copy=False).reshape(-1, width)
