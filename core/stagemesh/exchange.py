"""One HTTP request, as every frontend needs it: JSON in, and JSON or server-sent events out."""

import codecs
import math
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import parse_qsl

import anyio
import msgspec

from stagemesh.errors import RequestError, first_error, internal_error, operator_only
from stagemesh.turns import take_turn

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

KEEP_ALIVE_SECONDS = 10

T = TypeVar("T")

_current: "ContextVar[Exchange]" = ContextVar("exchange")
_encode = msgspec.json.Encoder().encode
_EVENTS = "text/event-stream; charset=utf-8"
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_HIGH, _LOW = (rb"\\u[dD][%b][0-9a-fA-F]{2}" % first for first in (b"89abAB", b"c-fC-F"))
_HALF_A_PAIR = re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_UNFINISHED = re.compile(rb"(%b)?(\\(u[0-9a-fA-F]{0,3})?)?\Z" % _HIGH)
_SURROGATE = re.compile(rb"\\u[dD]")
_PIECE, _SEARCHED = 64 << 10, 4 << 20


def expect_a_wait() -> None:
    """The runtime's word that the request which is being handled waits for a model to load."""
    if exchange := _current.get(None):
        exchange._waits = True


def sse(value: object, name: str = "") -> bytes:
    """One server-sent event that holds `value` as JSON."""
    data = b"data: %b\n\n" % _encode(value)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


def _comment() -> bytes:
    return b": keep-alive\n\n"


def mend_surrogates(json: bytes) -> bytes:
    """JavaScript cuts strings between the halves of an emoji. Such a half becomes U+FFFD."""
    if b"\xff" in json:  # no UTF-8 does, so that byte can stand for an escaped backslash meanwhile
        return json
    masked = json.replace(b"\\\\", b"\xff")
    return _HALF_A_PAIR.sub("\ufffd".encode(), masked).replace(b"\xff", b"\\\\")


async def _whole_characters(json: bytes) -> bytes:
    """Mends a body piece by piece, so that a large one holds up no other task."""
    for start in range(0, len(json), _SEARCHED):
        await take_turn(start)
        if _SURROGATE.search(json, start, start + _SEARCHED + 2):
            break
    else:
        return json
    mended, rest = BytesIO(), b""
    for start in range(0, len(json), _PIECE):
        text = rest + json[start : start + _PIECE]
        # An escaped backslash begins no other escape.
        unfinished = _UNFINISHED.search(text.replace(b"\\\\", b"__"), len(text) - 12)
        end = unfinished.start() if unfinished and start + _PIECE < len(json) else len(text)
        mended.write(mend_surrogates(text[:end]))
        rest = text[end:]
        await take_turn(len(text))
    return mended.getvalue()


class Exchange:
    """A request that the runtime has let in, and the means to answer it."""

    def __init__(self, scope: "Scope", body: bytes, send: "Send") -> None:
        self.caller: str = scope["state"]["caller"]
        """For `Request.caller`. It follows from the API key, and does not reveal it."""
        self.id: str = scope["state"]["request_id"]
        """For `Request.id`. The client gets it as `x-request-id`."""
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self.query = dict(parse_qsl(scope.get("query_string", b"").decode("latin-1")))
        """The parameters in its URL."""
        self.operator: bool = scope["state"].get("operator", False)
        """Whether the caller may manage the mesh, and see its other callers and its nodes."""
        self._body = body
        self._send = send
        self._on_error: Callable[[RequestError], bytes] | None = None
        self._filler: Callable[[], bytes] = _comment
        self._last_sent = math.inf
        self._begin_early: Callable[[], Awaitable[None]] | None = None
        self._waits = False

    def require_operator(self) -> None:
        """A 403, unless the caller is the operator."""
        if not self.operator:
            raise operator_only()

    def parse(self, kind: type[T]) -> T:
        """The JSON body, or a 400 that names the field at fault."""
        body = memoryview(self._body)[3 * self._body.startswith(codecs.BOM_UTF8) :]
        try:
            # msgspec checks only the fields that it keeps. As one `str`, photos and an emoji
            # would take four times their size.
            check = codecs.getincrementaldecoder("utf-8")().decode
            for start in range(0, len(body), _PIECE):
                check(body[start : start + _PIECE])
            return msgspec.json.decode(body, type=kind)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at `$")
            missing = re.fullmatch("Object missing required field `(.*)`", problem)
            param = f"{place.rstrip('`')}.{missing[1] if missing else ''}".strip(".")
            raise RequestError(f"{param or 'The body'}: {problem}.", param=param or None) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
            raise RequestError(f"The body is not JSON: {cause}.", code="invalid_json") from None

    async def reply(self, value: object, status: int = 200) -> None:
        body = _encode(value)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    def will_stream(
        self,
        on_error: Callable[[RequestError], bytes],
        *,
        keep_alive: Callable[[], bytes] = _comment,
        content_type: str = _EVENTS,
    ) -> None:
        """If a model is slow to load on request, begin the stream meanwhile and keep it alive."""
        self._begin_early = partial(
            self.stream, on_error, keep_alive=keep_alive, content_type=content_type
        )

    async def stream(
        self,
        on_error: Callable[[RequestError], bytes],
        *,
        keep_alive: Callable[[], bytes] = _comment,
        content_type: str = _EVENTS,
    ) -> None:
        """Begin a stream of events. If the handler then fails, `on_error` gives the last one.

        `keep_alive` gives what is sent while there is nothing else to send.
        """
        headers = [(b"content-type", content_type.encode()), *_STREAM_HEADERS]
        begun, self._on_error, self._filler = self._on_error, on_error, keep_alive
        if not begun:
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._last_sent = anyio.current_time()

    async def send(self, events: bytes) -> None:
        self._last_sent = anyio.current_time()
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def _keep_alive(self) -> None:
        while True:
            await anyio.sleep(KEEP_ALIVE_SECONDS / 2)
            if self._waits and self._begin_early and not self._on_error:
                await self._begin_early()
                await self.send(self._filler())
            if anyio.current_time() - self._last_sent >= KEEP_ALIVE_SECONDS / 2:
                await self.send(self._filler())


class Endpoint:
    """Makes a handler the endpoint of a starlette `Route`. A client that hangs up cancels it.

    A `RequestError` before the answer begins becomes the frontend's `FrontendSpec.error`.
    """

    def __init__(self, handler: Callable[[Exchange], Awaitable[None]]) -> None:
        self._handler = handler

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        # The runtime has read the whole body, so the only message left is the hang-up.
        exchange = Exchange(scope, await _whole_characters((await receive())["body"]), send)
        await take_turn(len(exchange._body))
        token = _current.set(exchange)

        async def cancel_on_hang_up() -> None:
            await receive()
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_on_hang_up)
                tasks.start_soon(exchange._keep_alive)
                await self._handler(exchange)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            error = first_error(group)
            if exchange._on_error:
                told = error if isinstance(error, RequestError) else internal_error(exchange.id)
                await send({"type": "http.response.body", "body": exchange._on_error(told)})
            if not (exchange._on_error and isinstance(error, RequestError)):
                raise error from error.__cause__  # for the runtime to log, or to answer
        else:
            if exchange._on_error:
                await send({"type": "http.response.body"})
        finally:  # the connection's timers keep this context, and an exchange refers to itself
            _current.reset(token)
            exchange._body, exchange._on_error, exchange._begin_early = b"", None, None
            exchange._filler = _comment
