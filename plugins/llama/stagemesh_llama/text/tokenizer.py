"""llama.cpp's tokenizer, chat templates and parsers, behind the `Tokenizer` contract.

No native code runs here: see `text_child.py`.
"""

import secrets
import string
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from types import NoneType

import anyio.lowlevel
import msgspec
import structlog
from msgspec.structs import replace

from stagemesh import CallDelta, Chat, Delta, Infill, Prompt, RequestError, Sampling, Tokenizer
from stagemesh_llama.grammar.constraint import Constraint
from stagemesh_llama.grammar.given import schema_in
from stagemesh_llama.text.chat import without_files
from stagemesh_llama.text.child import Constrain, Encode, EncodeInputs, Fill, Render
from stagemesh_llama.text.clerks import Clerks, Parser
from stagemesh_llama.text.native import Rendered
from stagemesh_llama.text.sampling import recommended

log = structlog.get_logger()

_REPARSE_SHARE = 256
"""llama.cpp parses an answer from its start. Doing so only once the answer has grown by one part
in this many keeps the total cost linear."""
_TOKENS_AT_ONCE = 1 << 16


def load_tokenizer(path: Path, chat_template: str | None) -> Tokenizer:
    """Blocks. Only the GGUF's header is read."""
    return _Tokenizer(Clerks(path, chat_template))


class _Tokenizer:
    def __init__(self, clerks: Clerks) -> None:
        self.clerks = clerks
        self.size = clerks.facts.size
        self.ends: Set[int] = clerks.facts.ends
        self.sampling: Mapping[str, float] = recommended(clerks.facts.sampling)
        self.abilities = clerks.facts.abilities
        self.template = clerks.facts.template
        self.bos, self.eos = (
            clerks.pieces[token].decode(errors="replace") if 0 <= token < self.size else ""
            for token in (clerks.facts.bos, clerks.facts.eos)
        )
        self._ids = tuple(range(self.size))
        """One object for each id, so that millions of tokens are only millions of pointers."""
        self._warn_once = lru_cache(256)(lambda warning: log.warning(warning))

    async def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> Sequence[int]:
        call = Encode(text, add_special, parse_special)
        _, ids = await self.clerks.call(call, NoneType, "prompt")
        return await self._listed(ids)

    async def encode_inputs(self, texts: Sequence[str], query: str | None) -> list[list[int]]:
        lengths, ids = await self.clerks.call(EncodeInputs(texts, query), list[int], "input")
        tokens = await self._listed(ids)
        return [tokens[start:end] for start, end in pairwise([0, *accumulate(lengths)])]

    async def infill(self, prefix: str, infill: Infill) -> Sequence[int]:
        _, ids = await self.clerks.call(Fill(prefix, infill), NoneType, "prompt")
        return await self._listed(ids)

    def encode_now(self, text: str) -> Sequence[int]:
        """`encode` for a short text, from plain code on any thread. It blocks."""
        call = Encode(text, add_special=False, parse_special=False)
        _, ids = self.clerks.call_blocking(call, NoneType, "prompt")
        return ids.tolist()

    def close(self) -> None:
        self.clerks.close()

    def piece(self, token: int) -> bytes:
        return self.clerks.pieces[token]

    async def render(self, chat: Chat) -> str:
        return (await self.clerks.call(Render(chat), str, "messages"))[0]

    async def prepare(self, prompt: Chat | str | Sequence[int], sampling: Sampling) -> Prompt:
        own = await self._constraint(prompt, sampling)
        if isinstance(prompt, str):
            prompt = await self.encode(prompt, add_special=True, parse_special=True)
        if not isinstance(prompt, Chat):
            rendered = _held_to(own, sampling.grammar, Rendered()) if own else Rendered()
            self._check(rendered, sampling)
            return _PlainPrompt(self.clerks, prompt, rendered)
        if sampling.json_schema:  # the template's format has a place for it, after any reasoning
            prompt = replace(prompt, schema=schema_in(sampling.json_schema), strict=True)
        parser = self.clerks.parser(without_files(prompt))
        with ExitStack() as unless_needed:
            unless_needed.callback(self.clerks.forget, parser)
            rendered, ids = await self.clerks.prepare(parser)
            if own and sampling.grammar:
                rendered = _held_to(own, sampling.grammar, rendered)
            self._check(rendered, sampling)
            tokens = await self._listed(ids)
            if rendered.plain:
                return _PlainPrompt(self.clerks, tokens, rendered)
            unless_needed.pop_all()
        return _Parsed(self.clerks, tokens, rendered, parser)

    async def _constraint(
        self, prompt: Chat | str | Sequence[int], sampling: Sampling
    ) -> Constraint | None:
        """For the request's own grammar or schema."""
        if not (sampling.grammar or sampling.json_schema):
            return None
        param = "grammar" if sampling.grammar else "json_schema"
        chat = prompt if isinstance(prompt, Chat) else Chat(messages=())
        rivals = {
            "json_schema": sampling.grammar and sampling.json_schema,
            "tools": sampling.grammar and chat.tools and chat.tool_choice != "none",
            # Any schema may narrow a request for some JSON object.
            "response_format": chat.schema is not None
            and (sampling.grammar or chat.schema != {"type": "object"}),
        }
        if rival := next((name for name, given in rivals.items() if given), None):
            message = f"{param} and {rival} each give the answer a form. Send only one."
            raise RequestError(message, param=param)
        call = Constrain(sampling.grammar, sampling.json_schema)
        return (await self.clerks.call(call, Constraint, param))[0]

    def _check(self, rendered: Rendered, sampling: Sampling) -> None:
        for warning in rendered.warnings:
            self._warn_once(warning)
        banned = {token for token, bias in sampling.logit_bias if bias == float("-inf")}
        if rendered.has_grammar and (sampling.ignore_eos or banned & self.ends):
            raise RequestError(
                "An answer with tools, a schema or a grammar must be able to end. "
                "Leave out ignore_eos, and ban no end token.",
                param="ignore_eos",
            )

    async def _listed(self, ids: memoryview) -> list[int]:
        tokens: list[int] = []
        for start in range(0, len(ids), _TOKENS_AT_ONCE):
            if start:
                await anyio.lowlevel.checkpoint()
            some = ids[start : start + _TOKENS_AT_ONCE]
            tokens += [token if token < 0 else self._ids[token] for token in some]
        return tokens


def _held_to(own: Constraint, grammar: str, rendered: Rendered) -> Rendered:
    """All that a grammar describes is the answer's text, unless it names the end of reasoning."""
    thinking = msgspec.json.decode(rendered.constraint or "{}", type=Constraint).thinking
    if thinking and any(end.strip() in grammar for end in thinking.ends if end.strip()):
        visible = sorted(rendered.preserved.union(own.visible or ()))
        own = replace(own, thinking=thinking, visible=visible)
    else:
        rendered = Rendered(warnings=rendered.warnings)
    return replace(rendered, constraint=msgspec.json.encode(own).decode(), has_grammar=True)


class _PlainPrompt:
    """Its answer is all text."""

    def __init__(self, clerks: Clerks, tokens: Sequence[int], rendered: Rendered) -> None:
        self.tokens = tokens
        self.constraint = rendered.constraint.encode()
        self.stops = rendered.stops
        self._clerks = clerks
        self._preserved = rendered.preserved

    def piece(self, token: int) -> bytes:
        hidden = token in self._clerks.facts.controls and token not in self._preserved
        return b"" if hidden else self._clerks.pieces[token]

    async def read(self, pieces: Sequence[tuple[int, bytes]], *, final: bool) -> Delta:
        return Delta(text=b"".join([piece for _, piece in pieces]).decode())

    def close(self) -> None:
        pass


class _Parsed(_PlainPrompt):
    """Its answer may hold reasoning and tool calls."""

    def __init__(
        self, clerks: Clerks, tokens: Sequence[int], rendered: Rendered, parser: Parser
    ) -> None:
        super().__init__(clerks, tokens, rendered)
        self._parser = parser
        self._unread: list[tuple[int, str]] = []
        self._ids: set[str] = set()

    async def read(self, pieces: Sequence[tuple[int, bytes]], *, final: bool) -> Delta:
        self._unread += [(token, piece.decode()) for token, piece in pieces]
        if not final and len(self._unread) * _REPARSE_SHARE <= len(self._parser.pieces):
            return Delta()
        unread, self._unread = self._unread, []
        delta = await self._clerks.read(self._parser, unread, final)
        return replace(delta, calls=tuple(map(self._with_id, delta.calls)))

    def close(self) -> None:
        self._clerks.forget(self._parser)

    def _with_id(self, call: CallDelta) -> CallDelta:
        if not call.name:
            return call
        if not call.id or call.id in self._ids:
            # Nine letters and digits: Mistral's templates refuse any other id in a history.
            letters = string.ascii_letters + string.digits
            call = replace(call, id="".join(secrets.choice(letters) for _ in range(9)))
        self._ids.add(call.id)
        return call
