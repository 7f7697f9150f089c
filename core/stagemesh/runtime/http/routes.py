"""The runtime's own routes: health, status, and the operator's."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Protocol

from msgspec import Struct
from starlette.routing import Route

from stagemesh.exchange import Endpoint, Exchange
from stagemesh.frontend import FrontendSpec, Mesh
from stagemesh.runtime.accounts.keys import Keyring
from stagemesh.runtime.http.access import Access
from stagemesh.runtime.http.keys import key_routes
from stagemesh.runtime.http.managing import Manages, manage_routes
from stagemesh.runtime.http.members import HasMembers, member_routes
from stagemesh.runtime.http.view import Viewed
from stagemesh.runtime.models.preview import Question
from stagemesh.status import ModelStatus

HEALTH, READY = PROBES = "/health", "/readyz"


class NodeApi(Viewed, HasMembers, Manages, Protocol):
    """The node, as its operator sees it. These raise `RequestError` or `UsageError`."""

    keys: Keyring

    async def load(
        self, ref: str, settings: Mapping[str, object] = ..., keep: bool = ...
    ) -> ModelStatus: ...

    async def unload(self, model: str) -> None: ...

    async def refresh(self) -> None:
        """Have the status show what other processes have put into the store."""

    async def plan(self, question: Question) -> Struct: ...


class _Load(Struct):
    """Every other field is one of the model's settings."""

    model: str
    keep: bool = True


def _for_the_operator(handler: Callable[[Exchange], Awaitable[None]]) -> Endpoint:
    async def guarded(exchange: Exchange) -> None:
        exchange.require_operator()
        await handler(exchange)

    return Endpoint(guarded)


def own_routes(node: NodeApi, access: Access) -> FrontendSpec:
    async def health(exchange: Exchange) -> None:
        await exchange.reply({"status": "ok"})

    async def ready(exchange: Exchange) -> None:
        is_ready = node.status().ready
        await exchange.reply({"ready": is_ready}, 200 if is_ready else 503)

    async def status(mesh: Mesh, exchange: Exchange) -> None:
        await exchange.reply(mesh.status())

    async def usage(mesh: Mesh, exchange: Exchange) -> None:
        await exchange.reply(mesh.usage())

    async def load(exchange: Exchange) -> None:
        body, fields = exchange.parse(_Load), exchange.parse(dict[str, object])
        settings = {k: v for k, v in fields.items() if k not in _Load.__struct_fields__}
        await exchange.reply(await node.load(body.model, settings, body.keep))

    async def unload(exchange: Exchange) -> None:
        await node.unload(exchange.path_params["id"])
        await exchange.reply({"id": exchange.path_params["id"], "unloaded": True})

    async def plan(exchange: Exchange) -> None:
        await exchange.reply(await node.plan(exchange.parse(Question)))

    def routes(mesh: Mesh) -> list[Route]:
        return [
            Route(HEALTH, Endpoint(health), methods=["GET"]),
            Route(READY, Endpoint(ready), methods=["GET"]),
            Route("/api/status", Endpoint(partial(status, mesh)), methods=["GET"]),
            Route("/api/usage", Endpoint(partial(usage, mesh)), methods=["GET"]),
            Route("/api/models", _for_the_operator(load), methods=["POST"]),
            Route("/api/models/{id:path}", _for_the_operator(unload), methods=["DELETE"]),
            Route("/api/plan", _for_the_operator(plan), methods=["POST"]),
            *key_routes(node.keys, access),
            *member_routes(node),
            *manage_routes(node),
        ]

    return FrontendSpec("runtime", routes, public=PROBES)
