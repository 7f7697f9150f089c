"""What every HTTP request passes through before its route: access, limits and errors."""

import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Match
from starlette.types import Message, Receive, Scope, Send

from stagemesh.errors import RequestError, UsageError, operator_only
from stagemesh.fairness import has_room
from stagemesh.frontend import FrontendSpec
from stagemesh.runtime.faults import request_failed
from stagemesh.runtime.http.access import NOBODY, Access
from stagemesh.runtime.http.bodies import Bodies, busy, next_part
from stagemesh.runtime.http.connections import most_connections
from stagemesh.runtime.http.view import seen_by
from stagemesh.turns import on_behalf_of

ErrorShape = Callable[[RequestError], object]


class Gate:
    """The ASGI application."""

    def __init__(
        self,
        access: Access,
        routes: Sequence[tuple[BaseRoute, FrontendSpec]],
        refresh: Callable[[], Awaitable[None]],
    ) -> None:
        self._refresh = refresh
        self._access = access
        self._routes = routes
        self._bodies = Bodies()
        self._requests = Counter[str]()
        """By caller."""
        self._most_requests = most_connections() * 3 // 4
        """So that there is always a connection for `/health`, and for saying no."""
        self._reserve = most_connections() // 8

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, request_id = Request(scope, receive), secrets.token_hex(12)
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started, named = True, (b"x-request-id", request_id.encode())
                message = {**message, "headers": [*message.get("headers", ()), named]}
            await send(message)

        match, route, frontend = self._find(scope)
        try:
            self._access.check_page(request.headers)
            public = frontend is not None and scope["path"] in frontend.public
            caller = NOBODY if public else await self._access.identify(request.headers)
            state = {"caller": caller.id, "operator": caller.operator, "request_id": request_id}
            scope["state"] = state
            if route is None or match is Match.PARTIAL:
                message = f"There is no route {scope['method']} {scope['path']}."
                raise RequestError(message, status=405 if route else 404, code="unknown_route")
            with seen_by(caller), on_behalf_of(caller.id):
                if not (frontend and scope["path"].startswith(frontend.uploads)):
                    await self._handle(route, request, send_with_id, public)
                elif caller.operator:
                    await route.handle(scope, partial(next_part, receive), send_with_id)
                else:
                    raise operator_only()
        except ClientDisconnect:
            pass
        except Exception as raised:
            shape = frontend.error if frontend and frontend.error else _plain_error
            answer = refusal(_as_request_error(raised, request_id), shape)
            _let_go(raised)
            if not started:
                await answer(scope, receive, send_with_id)

    async def _handle(self, route: BaseRoute, request: Request, send: Send, public: bool) -> None:
        """The route gets the whole body in one message."""
        unread: list[Message] = []
        caller: str = request.scope["state"]["caller"]

        async def arriving() -> Message:
            """A request counts from its last byte, since it may then have to wait for its turn."""
            message = await request.receive()
            if not (message.get("more_body") or public):
                own, total = self._requests[caller] + 1, self._requests.total() + 1
                if not has_room(own, total, self._most_requests, self._reserve):
                    raise busy(f"is answering its limit of {self._most_requests} requests")
                self._requests[caller] += 1
                stack.callback(self._ended, caller)
            return message

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        async with AsyncExitStack() as stack:
            reading = self._bodies.read(Request(request.scope, arriving), caller, public)
            unread.append(
                {"type": "http.request", "body": await stack.enter_async_context(reading)}
            )
            if request.method == "GET" and not public:
                await self._refresh()
            await route.handle(request.scope, receive, send)

    def _ended(self, caller: str) -> None:
        self._requests -= Counter([caller])

    def _find(self, scope: Scope) -> tuple[Match, BaseRoute | None, FrontendSpec | None]:
        """Starlette's router would not say whose route it is, and so in which shape to refuse."""
        found: tuple[Match, BaseRoute | None, FrontendSpec | None] = Match.NONE, None, None
        for route, frontend in self._routes:
            match, matched = route.matches(scope)
            if match is Match.FULL:
                scope.update(matched)
                return match, route, frontend
            if match is Match.PARTIAL:
                found = match, route, frontend
        return found


def _let_go(error: BaseException | None) -> None:
    """An error and its frames refer to each other, and would keep the request until collected."""
    if error and error.__traceback__:
        error.__traceback__ = None
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *members):
            _let_go(other)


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


def refusal(error: RequestError, shape: ErrorShape = _plain_error) -> Response:
    headers = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse(shape(error), error.status, headers)
