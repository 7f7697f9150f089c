"""The operator's route for commands on a store: this node's, or any member's."""

from functools import partial
from typing import Protocol

import msgspec
from starlette.routing import Route

from stagemesh.backend import Progress
from stagemesh.exchange import Endpoint, Exchange
from stagemesh.runtime.managing.commands import Command, Failed, Report, tell


class Manages(Protocol):
    async def manage(
        self, command: Command, progress: Progress, node: str | None = None
    ) -> object: ...


def manage_routes(node: Manages) -> list[Route]:
    async def manage(exchange: Exchange) -> None:
        async def send(report: Report) -> None:
            await exchange.send(_line(report))

        exchange.require_operator()
        command: Command = exchange.parse(Command)  # type: ignore[arg-type]
        await exchange.stream(
            lambda error: _line(Failed(str(error))),
            keep_alive=lambda: b"\n",
            content_type="application/x-ndjson",
        )
        await tell(partial(node.manage, command, node=exchange.path_params.get("node")), send)

    paths = "/api/manage", "/api/manage/{node:path}"
    return [Route(path, Endpoint(manage), methods=["POST"]) for path in paths]


def _line(report: Report) -> bytes:
    return msgspec.json.encode(report) + b"\n"
