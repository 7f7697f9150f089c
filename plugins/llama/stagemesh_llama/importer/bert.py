"""BERT as llama.cpp expects it: an embedding model with its pooling, or a reranker."""

from collections.abc import Iterator

import gguf
from gguf import PoolingType, TokenType
from msgspec import Struct

from stagemesh import Progress, UsageError
from stagemesh_llama.importer.checkpoint import (
    Checkpoint,
    Count,
    Tensor,
    read_json,
    read_tensors,
    unsupported,
)
from stagemesh_llama.importer.weights import Weight, pair

ARCHITECTURES = ("BertModel", "BertForMaskedLM", "BertForSequenceClassification")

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
    id2label: dict[str, str] = {}

    @property
    def ranks(self) -> bool:
        return self.architectures[0] == "BertForSequenceClassification"


class _Module(Struct):
    """One of sentence-transformers' steps, in modules.json."""

    type: str
    path: str = ""


class _Added(Struct):
    id: int
    content: str
    special: bool = False


class _Normalizer(Struct):
    type: str
    lowercase: bool = True
    strip_accents: bool | None = None


class _Model(Struct):
    vocab: dict[str, int] | list[object]
    continuing_subword_prefix: str | None = None


class _Tokenizer(Struct):
    model: _Model
    normalizer: _Normalizer | None = None
    added_tokens: list[_Added] = []


def describe(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, progress: Progress
) -> list[tuple[Weight, Tensor]]:
    """Gives the writer all but the tensors, which it returns."""
    config = read_json(checkpoint, "config.json", _Config, progress)
    if not config.hidden_act.startswith("gelu"):
        raise unsupported(checkpoint, f"its activation is {config.hidden_act}, not gelu")
    if (positions := config.position_embedding_type) != "absolute":
        raise unsupported(checkpoint, f"its positions are {positions}, not absolute")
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
    _write_vocabulary(writer, checkpoint, config, progress)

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


def _write_vocabulary(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, config: _Config, progress: Progress
) -> None:
    tokenizer = read_json(checkpoint, "tokenizer.json", _Tokenizer, progress)
    model, normalizer = tokenizer.model, tokenizer.normalizer
    pieces = model.vocab if model.continuing_subword_prefix == "##" else None
    if not (isinstance(pieces, dict) and normalizer and normalizer.type == "BertNormalizer"):
        raise unsupported(checkpoint, "its tokenizer is not BERT's WordPiece")
    # llama.cpp marks a word's start, where BERT marks its continuation.
    table = {
        number: (text[2:] if text.startswith("##") else f"\u2581{text}", TokenType.NORMAL)
        for text, number in pieces.items()
    }
    for added in tokenizer.added_tokens:
        kind = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        table[added.id] = added.content, kind
    marks = [pieces.get(mark) for mark in ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")]
    if None in marks or max(table) >= config.vocab_size:
        raise UsageError(
            f"The tokenizer of {checkpoint.label} lacks one of BERT's special tokens, or does not "
            f"fit its config.json, whose vocab_size is {config.vocab_size}."
        )
    rows = [table.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(config.vocab_size)]
    writer.add_tokenizer_model("bert")
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_bos_token_id(pieces["[CLS]"])
    writer.add_eos_token_id(pieces["[SEP]"])
    writer.add_sep_token_id(pieces["[SEP]"])
    writer.add_unk_token_id(pieces["[UNK]"])
    writer.add_pad_token_id(pieces["[PAD]"])
    writer.add_mask_token_id(pieces["[MASK]"])
    # A pair is then [CLS] query [SEP] document [SEP].
    for mark, wanted in (("bos", True), ("eos", True), ("sep", False)):
        writer.add_bool(f"tokenizer.ggml.add_{mark}_token", wanted)
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", normalizer.lowercase)
    if normalizer.strip_accents is not None:
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", normalizer.strip_accents)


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
