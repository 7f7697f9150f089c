"""A checkpoint's tokenizer as GGUF metadata: byte-level BPE, or SentencePiece."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import gguf
from gguf import TokenType
from msgspec import Struct, field
from msgspec.structs import replace

from stagemesh import Progress, UsageError
from stagemesh_llama.fetch.importer.checkpoint import Checkpoint, Config, read_json, unsupported
from stagemesh_llama.fetch.importer.sentencepiece import Piece, read_pieces

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PRE_TOKENIZERS = {
    (False, _WORDS): "gpt-2",
    (False, r"\p{N}", _WORDS): "smollm",
    (True, _LLAMA3): "llama-bpe",
    (False, _LLAMA3): "smaug-bpe",
}
"""llama.cpp knows pre-tokenizers by name. For each, whether a word that is a token is taken
without merging, and the patterns that it splits by."""

_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")


class Added(Struct):
    content: str
    id: int = -1
    special: bool = False
    normalized: bool = True
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Step(Struct):
    """A normalizer, a pre-tokenizer or a post-processor."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    processors: list["_Step"] = []
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    use_regex: bool = True
    add_prefix_space: bool = False
    individual_digits: bool = False
    single: list[dict[str, Any]] = []
    prepend_scheme: str = "always"
    split: bool = False

    @property
    def parts(self) -> list["_Step"]:
        held = self.normalizers + self.pretokenizers + self.processors
        return held if self.type == "Sequence" else [self]


class _Model(Struct):
    type: str = "BPE"
    vocab: dict[str, int] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    ignore_merges: bool = False


class _Tokenizer(Struct):
    """tokenizer.json"""

    model: _Model = field(default_factory=_Model)
    added_tokens: list[Added] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


class _Settings(Struct):
    """tokenizer_config.json"""

    added_tokens_decoder: dict[int, Added] = {}
    bos_token: str | Added | None = None
    eos_token: str | Added | None = None
    unk_token: str | Added | None = None
    pad_token: str | Added | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool = True
    clean_up_tokenization_spaces: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None


def write_vocabulary(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, config: Config, progress: Progress
) -> None:
    settings = read_json(checkpoint, "tokenizer_config.json", _Settings, progress)
    if is_sentencepiece := "tokenizer.model" in checkpoint.names:
        tokenizer = _Tokenizer()
        pieces = dict(enumerate(read_pieces(checkpoint.get("tokenizer.model", progress))))
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
    if "tokenizer.json" in checkpoint.names or not is_sentencepiece:
        tokenizer = read_json(checkpoint, "tokenizer.json", _Tokenizer, progress)
    if is_sentencepiece:
        _write_spacing(writer, checkpoint, tokenizer, settings, pieces)
        pieces = _scored_by_merges(pieces, tokenizer.model)
    else:
        pieces = _write_byte_pairs(writer, checkpoint, tokenizer)

    added = {token.id: token for token in tokenizer.added_tokens} | settings.added_tokens_decoder
    check_added(checkpoint, added.values())
    for side in ("lstrip", "rstrip"):
        if stripping := [number for number, token in added.items() if getattr(token, side)]:
            writer.add_array(f"tokenizer.ggml.{side}_tokens", stripping)
    for number, token in added.items():
        if token.special or _LOOKS_SPECIAL.fullmatch(token.content):
            pieces[number] = Piece(token.content, -1000.0, TokenType.CONTROL)
        else:
            text = token.content.replace("\u2581", " ")
            pieces[number] = Piece(text, -1000.0, TokenType.USER_DEFINED)
    if max(pieces, default=config.vocab_size) >= config.vocab_size:
        raise UsageError(
            f"The tokenizer of {checkpoint.label} does not fit its config.json, whose vocab_size "
            f"is {config.vocab_size}."
        )
    table = [
        pieces.get(n) or Piece(f"[PAD{n}]", -10000.0, TokenType.UNUSED)
        for n in range(config.vocab_size)
    ]
    writer.add_token_list([piece.text for piece in table])
    writer.add_token_types([piece.type for piece in table])
    if is_sentencepiece:
        writer.add_token_scores([piece.score for piece in table])

    _write_special_tokens(writer, table, settings, config)
    adds_bos, adds_eos = _framing(tokenizer, settings, by_default=is_sentencepiece)
    writer.add_add_bos_token(adds_bos)
    if adds_eos is not None:
        writer.add_add_eos_token(adds_eos)
    if settings.add_prefix_space is not None and not is_sentencepiece:
        writer.add_add_space_prefix(settings.add_prefix_space)
    if settings.clean_up_tokenization_spaces is not None:
        writer.add_bool("tokenizer.ggml.clean_spaces", settings.clean_up_tokenization_spaces)
    if settings.chat_template:
        writer.add_chat_template(settings.chat_template)
    elif (name := "chat_template.jinja") in checkpoint.names:
        try:
            writer.add_chat_template(checkpoint.get(name, progress).read_text("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise UsageError(f"{name} of {checkpoint.label} is not UTF-8 text.") from error


def check_added(checkpoint: Checkpoint, added: Iterable[Added]) -> None:
    for token in added:
        if token.single_word and not token.special:
            raise unsupported(checkpoint, f"its token {token.content} is read only as a whole word")


def _write_spacing(
    writer: gguf.GGUFWriter,
    checkpoint: Checkpoint,
    tokenizer: _Tokenizer,
    settings: _Settings,
    pieces: dict[int, Piece],
) -> None:
    """Where SentencePiece puts a space of its own: before each stretch of text, or the first."""
    given = (tokenizer.normalizer, tokenizer.pre_tokenizer)
    spans_words = any("\u2581" in piece.text[1:] for piece in pieces.values())
    match [part for step in given if step for part in step.parts]:
        case []:
            prefixed = settings.add_prefix_space is not False
            scheme = "first" if prefixed and not settings.legacy else "never"
        case [_Step(type="Prepend"), _Step(type="Replace", pattern={"String": " "})]:
            prefixed, scheme = True, "never"
        case [_Step(type="Replace", pattern={"String": " "})]:
            prefixed, scheme = False, "never"
        case [_Step(type="Metaspace") as step] if not (step.split and spans_words):
            prefixed, scheme = step.prepend_scheme != "never", step.prepend_scheme
        case steps:
            kinds = ", ".join(step.type for step in steps)
            raise unsupported(checkpoint, f"its tokenizer prepares text unlike Llama's ({kinds})")
    writer.add_add_space_prefix(prefixed)
    writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", scheme)


def _scored_by_merges(pieces: dict[int, Piece], model: _Model) -> dict[int, Piece]:
    """Some versions of transformers list the merges by id, and then merge runs of spaces first."""
    merged = (m.replace(" ", "") if isinstance(m, str) else "".join(m) for m in model.merges)
    ranks = {text: rank for rank, text in enumerate(dict.fromkeys(merged))}
    scores = {piece.text: piece.score for piece in pieces.values()}
    if all(a >= b for a, b in pairwise(scores[text] for text in ranks if text in scores)):
        return pieces
    return {n: replace(p, score=-float(ranks.get(p.text, 0))) for n, p in pieces.items()}


def _write_byte_pairs(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, tokenizer: _Tokenizer
) -> dict[int, Piece]:
    model = tokenizer.model
    if model.type != "BPE" or not isinstance(model.vocab, dict) or not model.merges:
        raise unsupported(checkpoint, f"its tokenizer is {model.type}, without merges")
    steps = tokenizer.pre_tokenizer.parts if tokenizer.pre_tokenizer else []
    name = PRE_TOKENIZERS.get((model.ignore_merges, *filter(None, map(_pattern, steps))))
    if not name or tokenizer.normalizer or steps[-1].type != "ByteLevel":
        known = ", ".join(PRE_TOKENIZERS.values())
        raise unsupported(checkpoint, f"its tokenizer splits text unlike those known ({known})")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model.merges])
    return {number: Piece(text) for text, number in model.vocab.items()}


def _pattern(step: _Step) -> str:
    """What a pre-tokenizer splits by. An unknown one gives text that matches no table entry."""
    match step:
        case _Step(type="ByteLevel", add_prefix_space=False):
            return _WORDS if step.use_regex else ""
        case _Step(type="Digits", individual_digits=True):
            return r"\p{N}"
        case _Step(type="Split", behavior="Isolated", invert=False, pattern={"Regex": pattern}):
            return pattern
    return step.type


def _write_special_tokens(
    writer: gguf.GGUFWriter, table: list[Piece], settings: _Settings, config: Config
) -> None:
    numbers = {piece.text: number for number, piece in enumerate(table)}
    for add, token, fallback in (
        (writer.add_bos_token_id, settings.bos_token, config.bos_token_id),
        (writer.add_eos_token_id, settings.eos_token, config.eos_token_id),
        (writer.add_unk_token_id, settings.unk_token, None),
        (writer.add_pad_token_id, settings.pad_token, config.pad_token_id),
    ):
        text = token.content if isinstance(token, Added) else token
        number = numbers.get(text or "", fallback)
        if isinstance(number, int) and 0 <= number < len(table):
            add(number)


def _framing(
    tokenizer: _Tokenizer, settings: _Settings, *, by_default: bool
) -> tuple[bool, bool | None]:
    """Whether a text is given a first and a last special token."""
    first, last = by_default, None
    if processor := tokenizer.post_processor:
        for step in processor.parts:
            if step.single:
                first = "SpecialToken" in step.single[0]
                last = "SpecialToken" in step.single[-1] or None
    return (
        first if settings.add_bos_token is None else settings.add_bos_token,
        last if settings.add_eos_token is None else settings.add_eos_token,
    )
