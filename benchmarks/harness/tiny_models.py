"""Tiny random models of kinds that cannot be downloaded: sliding-window, recurrent and with MTP.

Each token has a favourite successor, from which sampling strays now and then. So answers repeat
themselves enough for drafts to be right, and depend on the cache enough to show when it is wrong.
"""

import gguf
import numpy as np

WIDTH, HEADS, LAYERS, WORDS = 64, 2, 4, 40
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
FIRST_WORD = len(TOKENS)
TOKENS += [f"▁w{number}" for number in range(WORDS)]
WINDOW = 16


def _attention(gated):
    head = WIDTH // HEADS
    shapes = {f"attn_{part}.weight": (WIDTH, WIDTH) for part in ("k", "v", "output")}
    norms = {"attn_q_norm.weight": (head,), "attn_k_norm.weight": (head,)}
    return shapes | norms | {"attn_q.weight": (WIDTH * (1 + gated), WIDTH)}


_BLOCK = {f"ffn_{part}.weight": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
_BLOCK |= {"attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,)}
_DELTA_NET = {
    "attn_qkv.weight": (3 * WIDTH, WIDTH),
    "attn_gate.weight": (WIDTH, WIDTH),
    "ssm_conv1d.weight": (3 * WIDTH, 4),
    "ssm_dt.bias": (HEADS,),
    "ssm_a": (HEADS,),
    "ssm_beta.weight": (HEADS, WIDTH),
    "ssm_alpha.weight": (HEADS, WIDTH),
    "ssm_norm.weight": (WIDTH // HEADS,),
    "ssm_out.weight": (WIDTH, WIDTH),
}


def sliding(path):
    block = _BLOCK | _attention(False) | {"ffn_norm.weight": (WIDTH,)}
    block |= {"post_ffw_norm.weight": (WIDTH,)}
    keys = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
    return _write(path, "gemma3", keys, [block] * LAYERS, embedding_scale=WIDTH**-0.5)


def dense(path, keys=None, architecture="qwen3", **more):
    block = _attention(False) | {name: _BLOCK[name] for name in _BLOCK if "post" not in name}
    return _write(
        path, architecture, keys or {}, [block | {"ffn_norm.weight": (WIDTH,)}] * LAYERS, **more
    )


def experts(path, count=4, **more):
    """A token uses them all, so that no rounding can route it differently."""
    block = _attention(False) | {f"{name}_norm.weight": (WIDTH,) for name in ("attn", "ffn")}
    block |= {f"ffn_{name}_exps.weight": (count, WIDTH, WIDTH) for name in ("gate", "up", "down")}
    block |= {"ffn_gate_inp.weight": (count, WIDTH)}
    keys = {"expert_count": count, "expert_used_count": count, "expert_feed_forward_length": WIDTH}
    return _write(path, "qwen3moe", keys, [block] * LAYERS, **more)


def quantised(path):
    """Attention and experts in Q4_0."""
    return experts(path, matrices=gguf.GGMLQuantizationType.Q4_0)


def decoder_reranker(path):
    keys = {"pooling_type": int(gguf.PoolingType.RANK), "classifier.output_labels": ["yes", "no"]}
    templates = [{"name": "rerank", "template": "<s>{w1} {query}</s>{document}</s> w2"}]
    return dense(path, keys, own={"cls.output.weight": (2, WIDTH)}, templates=templates)


ENCODERS = "nomic-bert", "jina-bert-v2", "modern-bert", "gemma-embedding", "llama-embed"


def encoder(path, architecture):
    """Of those that attend both ways. Jina's and ModernBERT are rerankers."""
    row, square = (WIDTH,), (WIDTH, WIDTH)
    keys = {"attention.causal": False, "attention.layer_norm_epsilon": 1e-6}
    own = {"output.weight": None, "token_embd_norm.weight": row}
    block = {f"attn_{part}.weight": square for part in ("q", "k", "v", "output")}
    block |= {name: square for name in _BLOCK if name.startswith("ffn_")}
    norms = {"attn_norm.weight": row, "ffn_norm.weight": row}
    if architecture in ("nomic-bert", "jina-bert-v2"):
        own |= {"output_norm.weight": None, "token_embd_norm.bias": row}
        for name in ("attn_output_norm", "layer_output_norm"):
            block |= {f"{name}.weight": row, f"{name}.bias": row}
    if architecture == "jina-bert-v2":
        own |= {"token_types.weight": (1, WIDTH), "cls.weight": (1, WIDTH)}
        block |= {"attn_output.bias": row, "ffn_down.bias": row}
    elif architecture == "modern-bert":
        keys |= {"attention.sliding_window": 8, "classifier.pooling_type": 1}
        own |= {"cls.weight": square, "cls.output.weight": (1, WIDTH)}
        block = dict.fromkeys(("attn_output.weight", "ffn_down.weight"), square) | norms
        block |= {"attn_qkv.weight": (3 * WIDTH, WIDTH), "ffn_up.weight": (2 * WIDTH, WIDTH)}
    else:
        keys |= {"pooling_type": int(gguf.PoolingType.MEAN)}
    if architecture == "gemma-embedding":
        keys |= {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2}
        keys |= {f"dense_{n}_feat_{side}": WIDTH for n in (2, 3) for side in ("in", "out")}
        own = {"output.weight": None, "dense_2.weight": square, "dense_3.weight": square}
        block |= _attention(False) | _BLOCK | norms | {"post_ffw_norm.weight": row}
    elif architecture == "llama-embed":
        own, block = {}, block | norms
    return _write(path, architecture, keys, [block] * LAYERS, own=own)


def side_file(path, kind, layers=(0, 1, 3)):
    """A drafter for any of these models. It borrows their embeddings and output layer."""
    block = _attention(False) | {name: _BLOCK[name] for name in _BLOCK if "post" not in name}
    block |= {"ffn_norm.weight": (WIDTH,)}
    keys = {"target_layers": list(layers), "target_hidden_size": WIDTH, "block_size": 6}
    own = {
        "fc.weight": (WIDTH, len(layers) * WIDTH),
        "token_embd.weight": None,
        "output.weight": None,
    }
    if kind == "eagle3":
        block = {
            name: shape for name, shape in block.items() if name[5:-7] not in ("q_norm", "k_norm")
        }
        block |= {f"attn_{part}.weight": (WIDTH, 2 * WIDTH) for part in "qkv"}
        return _write(path, kind, keys, [block | {"attn_norm_2.weight": (WIDTH,)}], own=own)
    own |= {"enc.output_norm.weight": (WIDTH,)}
    if kind == "dspark":
        own |= {f"markov_w{n}.weight": (len(TOKENS), 32) for n in (1, 2)}
    return _write(path, "dflash", keys, [block] * 2, own=own)


def hybrid_with_mtp(path, keep=lambda layer: True):
    """`keep` picks the layers to write, for a model and its MTP head as two files."""
    head = {f"nextn.{name}.weight": (WIDTH,) for name in ("enorm", "hnorm")}
    head |= {"nextn.eh_proj.weight": (WIDTH, 2 * WIDTH)}
    attention = _BLOCK | _attention(True)
    keys = {
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "rope.dimension_sections": [4, 4, 4, 4],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": WIDTH,
        "ssm.state_size": WIDTH // HEADS,
        "ssm.time_step_rank": HEADS,
        "ssm.group_count": HEADS,
    }
    blocks = [_BLOCK | _DELTA_NET, attention] * 2 + [attention | head]
    return _write(path, "qwen35", keys, [b if keep(n) else {} for n, b in enumerate(blocks)])


def _write(
    path,
    architecture,
    keys,
    blocks,
    embedding_scale=1.0,
    own=None,
    templates=None,
    words=(),
    matrices=None,
):
    """`own` has the shapes of more tensors, and None for those to leave out. `words` take the
    place of the last few. `matrices` is the type of the layers' square ones, if not floats."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, architecture)
    keys = {
        "block_count": len(blocks),
        "context_length": 2048,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS,
        **keys,
    }
    for key, value in keys.items():
        kinds = {list: writer.add_array, bool: writer.add_bool, float: writer.add_float32}
        add = kinds.get(type(value), writer.add_uint32)
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*TOKENS[: len(TOKENS) - len(words)], *words])
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_mask_token_id(0)
    writer.add_token_type_count(1)
    if templates:
        writer.add_chat_template(templates)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * WORDS])

    embeddings = rng.standard_normal((len(TOKENS), WIDTH))
    output = np.zeros_like(embeddings)
    output[FIRST_WORD:] = np.roll(embeddings[FIRST_WORD:], 1, axis=0) / 3.5
    tensors = {
        "token_embd.weight": embeddings * embedding_scale,
        "output.weight": output,
        "output_norm.weight": np.ones(WIDTH),
    }
    for layer, block in enumerate(blocks):
        for name, shape in block.items():
            values = rng.standard_normal(shape) / shape[-1] ** 0.5
            if "norm" in name:
                values = np.full(shape, 0.6 if name.startswith("post_") else 1.0)
            elif name == "ssm_a":
                values = np.full(shape, -0.1)
            elif name == "nextn.eh_proj.weight":
                values = np.eye(*shape) + 0.3 * values
            tensors[f"blk.{layer}.{name}"] = values
    for name, shape in (own or {}).items():
        if shape:
            tensors[name] = rng.standard_normal(shape) / shape[-1] ** 0.5 + ("norm" in name)
        else:
            del tensors[name]
    for name, values in tensors.items():
        if matrices and values.shape[-2:] == (WIDTH, WIDTH):
            writer.add_tensor(name, gguf.quantize(values, matrices), raw_dtype=matrices)
        else:
            writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
