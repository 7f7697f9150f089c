"""A tiny random BERT as a checkpoint's files, and what it should compute, in numpy."""

import json
import struct

import numpy as np

WIDTH, INNER, HEADS, LAYERS, POSITIONS = 64, 96, 2, 3, 600
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *(f"w{n}" for n in range(58))]
CLS, SEP = 2, 3

_LAYER = {f"attention.self.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")} | {
    "attention.output.dense": (WIDTH, WIDTH),
    "attention.output.LayerNorm": (WIDTH,),
    "intermediate.dense": (INNER, WIDTH),
    "output.dense": (WIDTH, INNER),
    "output.LayerNorm": (WIDTH,),
}
_PARTS = {f"encoder.layer.{n}.{name}": _LAYER[name] for n in range(LAYERS) for name in _LAYER}
_PARTS |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
_PARTS |= {"classifier": (1, WIDTH)}
_SHAPES = {f"{name}.weight": shape for name, shape in _PARTS.items()}
_SHAPES |= {f"{name}.bias": shape[:1] for name, shape in _PARTS.items()}
for _table, _rows in (("word", len(WORDS)), ("position", POSITIONS), ("token_type", 2)):
    _SHAPES[f"embeddings.{_table}_embeddings.weight"] = (_rows, WIDTH)
_rng = np.random.default_rng(0)
# Rounded to halves, so that importing as F16 changes none.
WEIGHTS = {
    name: (_rng.standard_normal(shape) / 8 + ("Norm.weight" in name)).astype("f2").astype("f4")
    for name, shape in _SHAPES.items()
}


def write(folder, kind, changes=None, **config):
    """`kind` is `rerank`, or a pooling mode of sentence-transformers'."""
    ranks = kind == "rerank"
    header, body = {}, b""
    for name, values in WEIGHTS.items():
        if ranks or "classifier" not in name:
            offsets = [len(body), len(body := body + values.tobytes())]
            prefix = "bert." * (ranks and "classifier" not in name)
            header[prefix + name] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
    files = {
        "config.json": {
            "architectures": ["BertForSequenceClassification" if ranks else "BertModel"],
            "hidden_size": WIDTH,
            "intermediate_size": INNER,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "vocab_size": len(WORDS),
            "max_position_embeddings": POSITIONS,
            "id2label": {"0": "LABEL_0"},
        }
        | config,
        "tokenizer.json": {
            "model": {
                "vocab": {word: number for number, word in enumerate(WORDS)},
                "continuing_subword_prefix": "##",
            },
            "normalizer": {"type": "BertNormalizer"},
            "added_tokens": [{"id": n, "content": WORDS[n], "special": True} for n in range(5)],
        },
        "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}],
        "1_Pooling/config.json": {f"pooling_mode_{kind}": True, "pooling_mode_other": False},
    }
    (folder / "1_Pooling").mkdir(parents=True)
    for name, content in (files | (changes or {})).items():
        (folder / name).write_text(json.dumps(content))
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)
    return folder


def _linear(x, name):
    return x @ WEIGHTS[f"{name}.weight"].T + WEIGHTS[f"{name}.bias"]


def _norm(x, name):
    x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    return x * WEIGHTS[f"{name}.LayerNorm.weight"] + WEIGHTS[f"{name}.LayerNorm.bias"]


def states(tokens, types=0):
    word, position, kind = (
        WEIGHTS[f"embeddings.{table}_embeddings.weight"].astype("f8")
        for table in ("word", "position", "token_type")
    )
    x = _norm(word[list(tokens)] + position[: len(tokens)] + kind[types], "embeddings")
    for at in (f"encoder.layer.{layer}" for layer in range(LAYERS)):
        q, k, v = (
            _linear(x, f"{at}.attention.self.{part}").reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        odds = np.exp(q @ k.swapaxes(1, 2) / (WIDTH / HEADS) ** 0.5)
        seen = (odds / odds.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = _norm(x + _linear(seen, f"{at}.attention.output.dense"), f"{at}.attention.output")
        up = _linear(x, f"{at}.intermediate.dense")
        up *= (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3))) / 2
        x = _norm(x + _linear(up, f"{at}.output.dense"), f"{at}.output")
    return x


def score(tokens, types=None):
    if types is None:
        types = [int(SEP in tokens[:n]) for n in range(len(tokens))]
    return _linear(np.tanh(_linear(states(tokens, types)[0], "pooler.dense")), "classifier")[0]
