"""A vocabulary and its template in this process. They block, and may abort: see `text/child.py`."""

import os
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from stagemesh import Chat, Delta, Message, RequestError, Tool, UsageError
from stagemesh_llama.binding import NativeError, ffi, library
from stagemesh_llama.binding import checked as _checked
from stagemesh_llama.grammar.constraint import Compiler, Constraint, Format
from stagemesh_llama.grammar.given import constraint_of
from stagemesh_llama.grammar.outline import Outline
from stagemesh_llama.grammar.schemas import Schema
from stagemesh_llama.text.chat import for_template, spaced, with_marks
from stagemesh_llama.text.history import Template
from stagemesh_llama.text.infill import Marks

T = TypeVar("T")

_KEPT = 4
_WIDE = 64
_REHEARSAL_STACK = 4 << 20
"""Half of a stage's, so that a grammar which would overflow that one does so here."""


class Facts(Struct, frozen=True):
    size: int
    ends: frozenset[int]
    controls: frozenset[int]
    knows_tools: bool
    thinks: bool
    sampling: dict[str, str]
    infill: Marks
    template: str
    bos: int
    eos: int
    """Tokens, or -1."""

    @property
    def abilities(self) -> tuple[str, ...]:
        has = {"tools": self.knows_tools, "reasoning": self.thinks, "infill": self.infill.suffice}
        return tuple(name for name in has if has[name])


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
    has_grammar: bool = False


class _Opened(Struct, frozen=True):
    formats: list[Format]
    """The answer must be in one of these, if there are any."""
    constraint: Constraint
    stops: Sequence[str]
    preserved: frozenset[int]
    plain: bool


class NativeChat:
    def __init__(self, handle: Any, rendered: Rendered) -> None:
        self._handle = handle
        self.tokens = _decode(library().sm_chat_tokens(handle), list[int])
        self.rendered = rendered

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
        self._template = Template(self.render)
        self._image_mark = str(10**38 + secrets.randbits(120))
        """Digits, which no filter of a template changes, and which no user can guess."""
        self._compiled: dict[bytes, tuple[str, list[str]]] = {}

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

    def encode_inputs(self, texts: Sequence[str], query: str | None) -> list[list[int]]:
        given = msgspec.json.encode(texts), msgspec.json.encode(query)
        try:
            return _decode(library().sm_tokenize_inputs(self._handle, *given), list[list[int]])
        except NativeError as error:
            raise RequestError(f"The text cannot be tokenized: {error}.") from None

    def render(self, chat: Chat) -> str:
        """The template's text alone, or a `NativeError`."""
        return _decode(library().sm_chat_text(self._handle, msgspec.json.encode(chat)), str)

    def prepare(self, chat: Chat, *, constrained: bool = True) -> NativeChat:
        """Reading an answer needs no constraint, and compiling one is the slow part."""
        opening = partial(self._open, constrained=constrained)
        return self._template.apply(with_marks(chat, self._image_mark), opening)

    def prompt_text(self, chat: Chat) -> str:
        """What `prepare` would tokenize."""

        def rendered(fitted: Chat) -> str:
            self._open(fitted, constrained=False)  # for its errors
            return self.render(for_template(fitted, describe_tools=self._imposes_calls(fitted)))

        return self._template.apply(chat, rendered)

    def constrain(self, grammar: str, json_schema: str) -> Constraint:
        encode = partial(self.encode, add_special=False, parse_special=True)
        return constraint_of(grammar, json_schema, encode, self.facts.size, self._rehearse)

    def _imposes_calls(self, chat: Chat) -> bool:
        optional = chat.tool_choice == "auto" and chat.schema is None
        offered = bool(chat.tools) and chat.tool_choice != "none"
        return offered and not (self.facts.knows_tools or (optional and self._may_call))

    def _open(self, chat: Chat, *, constrained: bool) -> NativeChat:
        outlines = [Outline(tool.parameters) for tool in chat.tools if chat.tool_choice != "none"]
        imposed = self._imposes_calls(chat)
        chat = for_template(chat, describe_tools=imposed)
        # llama.cpp's cost is cubic in an object's properties, which only formats of tags need.
        wide = {n for n, each in enumerate(outlines) if len(each.parts) > _WIDE}
        brief = [
            {"type": "object"} if n in wide else each.schema for n, each in enumerate(outlines)
        ]
        handle, opened = self._apply(chat, brief, imposed)
        if wide - {n for each in opened.formats for n, path in each.holes.values() if not path}:
            handle, opened = self._apply(chat, [each.schema for each in outlines], imposed)
        constraint, warnings = self._compile(chat, outlines, opened) if constrained else ("", [])
        rendered = Rendered(constraint, opened.stops, opened.preserved, opened.plain, warnings)
        return NativeChat(handle, replace(rendered, has_grammar=bool(opened.formats)))

    @cached_property
    def _may_call(self) -> bool:
        """Some templates show tools and have a format for calls, but cannot write one."""
        chat = Chat(messages=(Message("user", "Hello"),), tools=(Tool("zq0qz", "", {}),))
        with suppress(NativeError, RequestError):
            return "zq0qz" in self.render(chat) and bool(self._apply(chat, [{}], False)[1].formats)
        return False

    def _apply(self, chat: Chat, outlines: Sequence[Schema], imposed: bool) -> tuple[Any, _Opened]:
        given = asdict(chat) | {"outlines": outlines, "schema_text": spaced(chat.schema)}
        given |= {"image_mark": self._image_mark, "imposed_calls": imposed}
        try:
            handle = checked(library().sm_chat_open(self._handle, msgspec.json.encode(given)))
        except NativeError as error:
            # The lines before the last quote the template.
            cause = str(error).rpartition("Automatic parser generation failed: ")[2]
            cause = cause.strip().rpartition("\n")[2]
            message = f"The model's chat template refuses this: {cause}"
            raise RequestError(message, param="messages") from None
        handle = ffi.gc(handle, library().sm_chat_free)
        return handle, _decode(library().sm_chat_prompt(handle), _Opened)

    def _compile(
        self, chat: Chat, outlines: Sequence[Outline], opened: _Opened
    ) -> tuple[str, list[str]]:
        """An agent sends the same tools in every turn, so the latest results are kept."""
        if not opened.formats:
            thinks = opened.constraint.thinking
            return msgspec.json.encode(opened.constraint).decode() if thinks else "", []
        key = msgspec.json.encode([replace(chat, messages=()), opened])
        if not (known := self._compiled.pop(key, None)):
            visible = None if chat.schema is None else [*opened.preserved]
            compiler = Compiler(chat, outlines, self._rehearse)
            made = compiler.compile(opened.formats, replace(opened.constraint, visible=visible))
            known = msgspec.json.encode(made).decode(), compiler.warnings
        self._compiled = dict([*self._compiled.items(), (key, known)][-_KEPT:])
        return known

    def constraint(self, constraint: bytes, reasoning_budget: int = -1) -> Any:
        """An `sm_constraint`, as the last stage would have it."""
        opened = checked(library().sm_constraint_open(self._handle, constraint, reasoning_budget))
        return ffi.gc(opened, library().sm_constraint_free)

    def warm_up(self) -> None:
        """Gives llguidance the vocabulary, and tries the template, in no request's time."""
        self._template.fit(Chat(messages=(Message("system", "a"), Message("user", "b"))))
        self.constraint(msgspec.json.encode(Constraint(grammars=['start: "a"'])))

    def _rehearse(self, constraint: Constraint) -> float:
        def timed() -> float:
            start = time.thread_time()
            checked(library().sm_constraint_rehearse(self.constraint(encoded)))
            return time.thread_time() - start

        encoded, usual = msgspec.json.encode(constraint), threading.stack_size(_REHEARSAL_STACK)
        try:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(timed).result()
        finally:
            threading.stack_size(usual)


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
