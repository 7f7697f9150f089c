"""llama.cpp's tokenizer, chat templates and parsers, behind the `Tokenizer` contract."""

import os
import secrets
import string
from collections.abc import Sequence, Set
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import anyio.to_thread
import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import CallDelta, Chat, Delta, Prompt, RequestError, Sampling, Tokenizer, UsageError
from stagemesh_llama.binding import NativeError, checked, ffi, library
from stagemesh_llama.chat import for_template

log = structlog.get_logger()

T = TypeVar("T")

_REPARSE_SHARE = 256
"""llama.cpp parses an answer from its start. Doing so only once the answer has grown by one part
in this many keeps the total cost linear."""


class _Facts(Struct):
    size: int
    ends: frozenset[int]
    controls: frozenset[int]
    knows_tools: bool


class _Rendered(Struct):
    tokens: Sequence[int]
    constraint: str = ""
    stops: Sequence[str] = ()
    preserved: frozenset[int] = frozenset()
    """Control tokens that the parser needs to see."""
    plain: bool = True


def load_tokenizer(path: Path, chat_template: str | None) -> Tokenizer:
    """Blocks. Only the GGUF's header is read."""
    try:
        handle = library().sm_tokenizer_load(os.fsencode(path), (chat_template or "").encode())
        return _Tokenizer(ffi.gc(checked(handle), library().sm_tokenizer_free))
    except NativeError as error:
        raise UsageError(f"The tokenizer does not load: {error}.") from None


class _Tokenizer:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._facts = _decode(library().sm_tokenizer_facts(handle), _Facts)
        self.size = self._facts.size
        self.ends: Set[int] = self._facts.ends
        self.controls = self._facts.controls
        self._piece = cache(self._spell)
        self._warned = False

    async def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> Sequence[int]:
        return await anyio.to_thread.run_sync(
            self._encode, text.encode(), add_special, parse_special, abandon_on_cancel=True
        )

    def piece(self, token: int) -> bytes:
        return self._piece(token)

    async def prepare(self, prompt: Chat | str | Sequence[int], sampling: Sampling) -> Prompt:
        if isinstance(prompt, str):
            prompt = await self.encode(prompt, add_special=True, parse_special=True)
        if not isinstance(prompt, Chat):
            return _PlainPrompt(self, _Rendered(prompt))
        if prompt.tools and not (self._facts.knows_tools or self._warned):
            self._warned = True
            log.warning("this model's chat template has no tools, so it makes only forced calls")
        prepared = await anyio.to_thread.run_sync(self._render, prompt, abandon_on_cancel=True)
        banned = {token for token, bias in sampling.logit_bias if bias == float("-inf")}
        if prepared.constraint and (sampling.ignore_eos or banned & self.ends):
            raise RequestError(
                "An answer with tools or a schema must be able to end. "
                "Leave out ignore_eos, and ban no end token.",
                param="ignore_eos",
            )
        return prepared

    def _encode(self, text: bytes, add_special: bool, parse_special: bool) -> list[int]:
        try:
            reply = library().sm_tokenize(self._handle, text, len(text), add_special, parse_special)
            return _decode(reply, list[int])
        except NativeError as error:
            raise RequestError(f"The text cannot be tokenized: {error}.") from None

    def _spell(self, token: int) -> bytes:
        size = ffi.new("size_t *")
        piece = checked(library().sm_piece(self._handle, token, size))
        return bytes(ffi.buffer(piece, size[0])[:])

    def _render(self, chat: Chat) -> Prompt:
        given = msgspec.json.encode(for_template(chat, knows_tools=self._facts.knows_tools))
        try:
            opened = checked(library().sm_chat_open(self._handle, given))
        except NativeError as error:
            raise _refusal(chat, str(error)) from None
        handle = ffi.gc(opened, library().sm_chat_free)
        rendered = _decode(library().sm_chat_prompt(handle), _Rendered)
        return _PlainPrompt(self, rendered) if rendered.plain else _Parsed(self, rendered, handle)


class _PlainPrompt:
    """Its answer is all text."""

    def __init__(self, tokenizer: _Tokenizer, rendered: _Rendered) -> None:
        self.tokens = rendered.tokens
        self.constraint = rendered.constraint.encode()
        self.stops = rendered.stops
        self._tokenizer = tokenizer
        self._preserved = rendered.preserved

    def piece(self, token: int) -> bytes:
        hidden = token in self._tokenizer.controls and token not in self._preserved
        return b"" if hidden else self._tokenizer.piece(token)

    def read(self, pieces: Sequence[tuple[int, bytes]], *, final: bool) -> Delta:
        return Delta(text=b"".join([piece for _, piece in pieces]).decode())


class _Parsed(_PlainPrompt):
    """Its answer may hold reasoning and tool calls."""

    def __init__(self, tokenizer: _Tokenizer, rendered: _Rendered, handle: Any) -> None:
        super().__init__(tokenizer, rendered)
        self._handle = handle
        self._unread: list[tuple[int, str]] = []
        self._read = 0
        self._ids: set[str] = set()

    def read(self, pieces: Sequence[tuple[int, bytes]], *, final: bool) -> Delta:
        self._unread += [(token, piece.decode()) for token, piece in pieces]
        if not final and len(self._unread) * _REPARSE_SHARE <= self._read:
            return Delta()
        unread, self._unread = self._unread, []
        self._read += len(unread)
        delta = _decode(
            library().sm_chat_read(self._handle, msgspec.json.encode(unread), final), Delta
        )
        return replace(delta, calls=tuple(map(self._with_id, delta.calls)))

    def _with_id(self, call: CallDelta) -> CallDelta:
        if not call.name:
            return call
        if not call.id or call.id in self._ids:
            # Nine letters and digits: Mistral's templates refuse any other id in a history.
            letters = string.ascii_letters + string.digits
            call = replace(call, id="".join(secrets.choice(letters) for _ in range(9)))
        self._ids.add(call.id)
        return call


def _refusal(chat: Chat, cause: str) -> RequestError:
    cause = cause.rpartition("Automatic parser generation failed: ")[2]
    if cause.startswith(("JSON schema", "failed to parse grammar")):
        param = "tools" if chat.schema is None else "response_format"
        message = f"The schema of {param} cannot be compiled: {cause}."
        return RequestError(message, code="invalid_schema", param=param)
    # The lines before the last quote the template.
    cause = cause.strip().rpartition("\n")[2]
    return RequestError(f"The model's chat template refuses this: {cause}", param="messages")


def _decode(reply: Any, kind: type[T]) -> T:
    return msgspec.json.decode(ffi.string(checked(reply)), type=kind)
