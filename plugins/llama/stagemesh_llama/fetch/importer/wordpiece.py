"""BERT's tokenizer as GGUF metadata, for `native/text/wordpiece.cpp`."""

import gguf
from gguf import TokenType
from msgspec import Struct

from stagemesh import Progress, UsageError
from stagemesh_llama.fetch.importer.checkpoint import Checkpoint, Count, read_json, unsupported
from stagemesh_llama.fetch.importer.vocabulary import Added, check_added

_PAIR = [("[CLS]", 0), ("A", 0), ("[SEP]", 0), ("B", 1), ("[SEP]", 1)]
"""The parts of a reranker's input, and the token type of each."""


class _Normalizer(Struct):
    type: str
    clean_text: bool = True
    handle_chinese_chars: bool = True
    lowercase: bool = True
    strip_accents: bool | None = None


class _Part(Struct):
    id: str
    type_id: int


class _Step(Struct, frozen=True):
    type: str
    pair: list[dict[str, _Part]] = []


class _Model(Struct):
    vocab: dict[str, int] | list[object]
    continuing_subword_prefix: str | None = None
    max_input_chars_per_word: Count = 100


class _Tokenizer(Struct):
    model: _Model
    normalizer: _Normalizer | None = None
    pre_tokenizer: _Step | None = _Step("BertPreTokenizer")
    post_processor: _Step | None = None
    added_tokens: list[Added] = []


def write_word_pieces(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, size: int, ranks: bool, progress: Progress
) -> None:
    tokenizer = read_json(checkpoint, "tokenizer.json", _Tokenizer, progress)
    model, normalizer = tokenizer.model, tokenizer.normalizer
    pieces = model.vocab if model.continuing_subword_prefix == "##" else None
    steps = [step and step.type for step in (normalizer, tokenizer.pre_tokenizer)]
    if not (isinstance(pieces, dict) and normalizer) or steps != [
        "BertNormalizer",
        "BertPreTokenizer",
    ]:
        raise unsupported(checkpoint, "its tokenizer is not BERT's WordPiece")
    pair = tokenizer.post_processor.pair if tokenizer.post_processor and ranks else []
    if [(part.id, part.type_id) for each in pair for part in each.values()] not in ([], _PAIR):
        raise unsupported(checkpoint, "its tokenizer joins a query and a document unlike BERT's")
    check_added(checkpoint, tokenizer.added_tokens)
    # A GGUF marks a word's start, where BERT marks its continuation.
    table = {
        number: (
            text[2:] if text.startswith("##") and text != "##" else f"\u2581{text}",
            TokenType.NORMAL,
        )
        for text, number in pieces.items()
    }
    for added in tokenizer.added_tokens:
        # On an added token, the mark says that it is looked for once the text is normalized.
        mark = "\u2581" * (added.normalized and not added.special)
        kind = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        table[added.id] = mark + added.content, kind
    marks = [pieces.get(mark) for mark in ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")]
    if None in marks or max(table) >= size:
        raise UsageError(
            f"The tokenizer of {checkpoint.label} lacks one of BERT's special tokens, or does not "
            f"fit its config.json, whose vocab_size is {size}."
        )
    rows = [table.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(size)]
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
    writer.add_bool("tokenizer.ggml.normalizer.clean_text", normalizer.clean_text)
    writer.add_bool(
        "tokenizer.ggml.normalizer.handle_chinese_chars", normalizer.handle_chinese_chars
    )
    writer.add_uint32("tokenizer.ggml.max_input_chars_per_word", model.max_input_chars_per_word)
