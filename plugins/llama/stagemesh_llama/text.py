"""A vocabulary and its template in this process. They block, and may abort: see `text_child.py`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from stagemesh import Chat, Delta, RequestError, UsageError
from stagemesh_llama.binding import NativeError, ffi, library
from stagemesh_llama.binding import checked as _checked
from stagemesh_llama.chat import for_template

T = TypeVar("T")


class Facts(Struct, frozen=True):
    size: int
    ends: frozenset[int]
    controls: frozenset[int]
    knows_tools: bool
    reasoning_effort_levels: tuple[str, ...]
    reasoning_effort_rejected: tuple[str, ...]


class Rendered(Struct, frozen=True):
    """All of a prompt but its tokens."""

    constraint: str = ""
    stops: Sequence[str] = ()
    preserved: frozenset[int] = frozenset()
    """Control tokens that the parser needs to see."""
    plain: bool = True
    """The answer is all text, and needs no parser."""
    warnings: Sequence[str] = ()
    """For the node's log."""


class NativeChat:
    def __init__(self, handle: Any) -> None:
        self._handle = ffi.gc(handle, library().sm_chat_free)
        self.tokens = _decode(library().sm_chat_tokens(handle), list[int])
        self.rendered = _decode(library().sm_chat_prompt(handle), Rendered)

    def read(self, pieces: Sequence[tuple[int, str]], *, final: bool) -> Delta:
        given = msgspec.json.encode(pieces)
        return _decode(library().sm_chat_read(self._handle, given, final), Delta)


class NativeText:
    def __init__(self, path: Path, chat_template: str | None) -> None:
        """Only the GGUF's header is read."""
        try:
            handle = library().sm_tokenizer_load(os.fsencode(path), (chat_template or "").encode())
            self._handle = ffi.gc(checked(handle), library().sm_tokenizer_free)
        except NativeError as error:
            raise UsageError(f"The tokenizer does not load: {error}.") from None
        self.facts = _decode(library().sm_tokenizer_facts(self._handle), Facts)

    def pieces(self) -> list[bytes]:
        size, spell = ffi.new("size_t *"), library().sm_piece
        return [
            ffi.buffer(checked(spell(self._handle, token, size)), size[0])[:]
            for token in range(self.facts.size)
        ]

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        given = text.encode()
        try:
            reply = library().sm_tokenize(
                self._handle, given, len(given), add_special, parse_special
            )
            return _decode(reply, list[int])
        except NativeError as error:
            raise RequestError(f"The text cannot be tokenized: {error}.") from None

    def render(self, chat: Chat) -> str:
        """The template's text alone, or a `NativeError`."""
        return _decode(library().sm_chat_text(self._handle, msgspec.json.encode(chat)), str)

    def prepare(self, chat: Chat) -> NativeChat:
        given = msgspec.json.encode(for_template(chat, knows_tools=self.facts.knows_tools))
        try:
            return NativeChat(checked(library().sm_chat_open(self._handle, given)))
        except NativeError as error:
            raise _refusal(chat, str(error)) from None


def _refusal(chat: Chat, cause: str) -> RequestError:
    cause = cause.rpartition("Automatic parser generation failed: ")[2]
    if cause.startswith(("JSON schema", "failed to parse grammar")):
        param = "tools" if chat.schema is None else "response_format"
        message = f"The schema of {param} cannot be compiled: {cause}."
        return RequestError(message, code="invalid_schema", param=param)
    # The lines before the last quote the template.
    cause = cause.strip().rpartition("\n")[2]
    return RequestError(f"The model's chat template refuses this: {cause}", param="messages")


def checked(result: Any) -> Any:
    """Memory that runs out is a limit of the process, and no fault of a template's."""
    try:
        return _checked(result)
    except NativeError as error:
        if str(error).endswith("std::bad_alloc") or str(error).startswith("llama.cpp ran out of"):
            raise MemoryError from None
        raise


def _decode(reply: Any, kind: type[T]) -> T:
    return msgspec.json.decode(ffi.string(checked(reply)), type=kind)
