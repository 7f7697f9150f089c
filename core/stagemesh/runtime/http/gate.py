"""What every HTTP request passes through before its route: access, limits and errors."""

import secrets
from collections.abc import Callable, Mapping, Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Match
from starlette.types import Message, Receive, Scope, Send

from stagemesh.errors import RequestError, UsageError
from stagemesh.frontend import FrontendSpec
from stagemesh.runtime.answering.limits import MAX_BODY_BYTES, check_nesting
from stagemesh.runtime.faults import request_failed
from stagemesh.runtime.http.access import Access

ErrorShape = Callable[[RequestError], object]


class Gate:
    """The ASGI application."""

    def __init__(self, access: Access, routes: Sequence[tuple[BaseRoute, FrontendSpec]]) -> None:
        self._access = access
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        request_id = secrets.token_hex(12)
        added = [(b"x-request-id", request_id.encode()), *self._cors(headers)]
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            await send(message)

        match, route, frontend = self._find(scope)
        try:
            self._access.check_page(headers)
            if scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
                return await _preflight(headers)(scope, receive, send_with_headers)
            public = frontend is not None and scope["path"] in frontend.public
            caller, operator = ("", False) if public else self._access.identify(headers)
            scope["state"] = {"caller": caller, "operator": operator, "request_id": request_id}
            if route is None or match is Match.PARTIAL:
                message = f"There is no route {scope['method']} {scope['path']}."
                raise RequestError(message, status=405 if route else 404, code="unknown_route")
            await route.handle(scope, await _read_body(scope, receive, headers), send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = _as_request_error(raised, request_id)
            if not started:
                shape = frontend.error if frontend and frontend.error else _plain_error
                await _refusal(error, shape)(scope, receive, send_with_headers)

    def _find(self, scope: Scope) -> tuple[Match, BaseRoute | None, FrontendSpec | None]:
        found: tuple[Match, BaseRoute | None, FrontendSpec | None] = Match.NONE, None, None
        for route, frontend in self._routes:
            match, matched = route.matches(scope)
            if match is Match.FULL:
                scope.update(matched)
                return match, route, frontend
            if match is Match.PARTIAL:
                found = match, route, frontend
        return found

    def _cors(self, headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
        origin = headers.get("origin")
        if origin is None or not self._access.allows_origin(origin):
            return []
        return [
            (b"access-control-allow-origin", origin.encode("latin-1")),
            (b"access-control-expose-headers", b"x-request-id, retry-after"),
            (b"vary", b"origin"),
        ]


async def _read_body(scope: Scope, receive: Receive, headers: Mapping[str, str]) -> Receive:
    """Reads the body within its limits, and returns a `receive` that gives it in one message."""
    too_large = RequestError(
        f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413, code="request_too_large"
    )
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks = bytearray()
    async for chunk in Request(scope, receive).stream():
        chunks += chunk
        if len(chunks) > MAX_BODY_BYTES:
            raise too_large
    unread: list[Message] = [{"type": "http.request", "body": bytes(chunks)}]
    check_nesting(unread[0]["body"], "The body")

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _preflight(headers: Mapping[str, str]) -> Response:
    allowed = {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _as_request_error(error: Exception, request_id: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, UsageError):
        return RequestError(str(error))
    if isinstance(error, HTTPException):
        return RequestError(error.detail, status=error.status_code)
    return request_failed(error, request_id)


def _plain_error(error: RequestError) -> object:
    return {"error": {"message": str(error), "code": error.code, "param": error.param}}


def _refusal(error: RequestError, shape: ErrorShape) -> Response:
    headers = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse(shape(error), error.status, headers)
