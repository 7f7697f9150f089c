"""BERT as llama.cpp expects it: an embedding model with its pooling, or a reranker."""

from collections.abc import Iterator

import gguf
from gguf import PoolingType
from msgspec import Struct

from stagemesh import Progress
from stagemesh_llama.fetch.importer.checkpoint import (
    Checkpoint,
    Count,
    Tensor,
    read_json,
    read_tensors,
    unsupported,
)
from stagemesh_llama.fetch.importer.weights import Weight, pair
from stagemesh_llama.fetch.importer.wordpiece import write_word_pieces

_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
_UNUSED = ("pooler.", "cls.")
"""Heads that served only to train it."""


class _Config(Struct, frozen=True):
    architectures: list[str]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Count
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    id2label: dict[str, str] = {}

    @property
    def ranks(self) -> bool:
        return self.architectures[0] == "BertForSequenceClassification"


class _Module(Struct):
    """One of sentence-transformers' steps, in modules.json."""

    type: str
    path: str = ""


def describe(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, progress: Progress
) -> list[tuple[Weight, Tensor]]:
    """Gives the writer all but the tensors, which it returns."""
    config = read_json(checkpoint, "config.json", _Config, progress)
    if not config.hidden_act.startswith("gelu"):
        raise unsupported(checkpoint, f"its activation is {config.hidden_act}, not gelu")
    if (positions := config.position_embedding_type) != "absolute":
        raise unsupported(checkpoint, f"its positions are {positions}, not absolute")
    if config.is_decoder:
        raise unsupported(checkpoint, "it is a decoder, where BERT attends both ways")
    if config.ranks and len(config.id2label) != 1:
        raise unsupported(checkpoint, "it sorts texts into classes, where a reranker has one score")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(PoolingType.RANK if config.ranks else _pooling(checkpoint, progress))
    writer.add_token_type_count(config.type_vocab_size)
    write_word_pieces(writer, checkpoint, config.vocab_size, config.ranks, progress)

    tensors = {}
    for name, tensor in read_tensors(checkpoint, progress).items():
        own = name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
        if config.ranks or not own.startswith(_UNUSED):
            tensors[own] = tensor
    return pair(checkpoint, _expected(config), tensors, "BERT")


def _pooling(checkpoint: Checkpoint, progress: Progress) -> PoolingType:
    """The mean, unless sentence-transformers' files name another."""
    chosen = ["mean"]
    listed = "modules.json" in checkpoint.names
    for module in read_json(checkpoint, "modules.json", list[_Module], progress) if listed else ():
        if (kind := module.type.rpartition(".")[2]) == "Pooling":
            given = read_json(checkpoint, f"{module.path}/config.json", dict[str, object], progress)
            modes = {key: on for key, on in given.items() if key.startswith("pooling_mode") and on}
            chosen = [key[len("pooling_mode_") :] or str(on) for key, on in modes.items()]
        elif kind not in ("Transformer", "Normalize"):
            raise unsupported(checkpoint, f"its vectors pass through a {kind} module")
    if len(chosen) != 1 or chosen[0] not in _POOLINGS:
        raise unsupported(checkpoint, f"it pools by {' and '.join(chosen) or 'nothing'}")
    return _POOLINGS[chosen[0]]


def _expected(config: _Config) -> Iterator[tuple[str, Weight]]:
    width, inner = config.hidden_size, config.intermediate_size
    for theirs, ours, rows in (
        ("word", "token_embd", config.vocab_size),
        ("position", "position_embd", config.max_position_embeddings),
        ("token_type", "token_types", config.type_vocab_size),
    ):
        table = Weight(f"{ours}.weight", (rows, width), unrounded=theirs != "word")
        yield f"embeddings.{theirs}_embeddings.weight", table
    parts: list[tuple[str, str, tuple[int, ...]]]
    parts = [("embeddings.LayerNorm", "token_embd_norm", (width,))]
    for layer in range(config.num_hidden_layers):
        parts += [
            (f"encoder.layer.{layer}.{theirs}", f"blk.{layer}.{ours}", shape)
            for theirs, ours, shape in (
                ("attention.self.query", "attn_q", (width, width)),
                ("attention.self.key", "attn_k", (width, width)),
                ("attention.self.value", "attn_v", (width, width)),
                ("attention.output.dense", "attn_output", (width, width)),
                ("attention.output.LayerNorm", "attn_output_norm", (width,)),
                ("intermediate.dense", "ffn_up", (inner, width)),
                ("output.dense", "ffn_down", (width, inner)),
                ("output.LayerNorm", "layer_output_norm", (width,)),
            )
        ]
    if config.ranks:
        parts += [("pooler.dense", "cls", (width, width)), ("classifier", "cls.output", (1, width))]
    for theirs, ours, shape in parts:
        yield f"{theirs}.weight", Weight(f"{ours}.weight", shape, unrounded=ours.startswith("cls"))
        yield f"{theirs}.bias", Weight(f"{ours}.bias", shape[:1])
