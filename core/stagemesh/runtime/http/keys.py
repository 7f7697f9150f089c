"""The operator's routes for keys."""

from msgspec import Struct
from starlette.routing import Route

from stagemesh.callers import Limits
from stagemesh.errors import RequestError
from stagemesh.exchange import Endpoint, Exchange
from stagemesh.runtime.accounts.keys import Keyring
from stagemesh.runtime.http.access import Access


class _NewKey(Struct, forbid_unknown_fields=True):
    name: str
    admin: bool = False
    limits: Limits = Limits()


def key_routes(keyring: Keyring, access: Access) -> list[Route]:
    async def in_files() -> list[dict[str, object]]:
        for file in access.files:
            await file.refresh()
        return [
            {"name": caller.name, "admin": caller.operator, "file": str(file.path), "line": line}
            for file in access.files
            for line, caller in file.lines.values()
        ]

    async def listed(exchange: Exchange) -> None:
        exchange.require_operator()
        await exchange.reply({"keys": keyring.listed(), "in_files": await in_files()})

    async def add(exchange: Exchange) -> None:
        exchange.require_operator()
        body = exchange.parse(_NewKey)
        await exchange.reply({"key": await keyring.add(body.name, body.admin, body.limits)})

    async def revoke(exchange: Exchange) -> None:
        exchange.require_operator()
        name = exchange.path_params["name"]
        for key in await in_files():
            if key["name"] == name:
                message = f"{name} is from a file. Delete line {key['line']} of {key['file']}."
                raise RequestError(message, param="name")
        await keyring.revoke(name)
        await exchange.reply({"name": name, "revoked": True})

    return [
        Route("/api/keys", Endpoint(listed), methods=["GET"]),
        Route("/api/keys", Endpoint(add), methods=["POST"]),
        Route("/api/keys/{name:path}", Endpoint(revoke), methods=["DELETE"]),
    ]
