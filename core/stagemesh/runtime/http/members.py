"""The operator's routes for the mesh's members."""

from typing import Annotated, Protocol

from msgspec import Meta, Struct
from starlette.routing import Route

from stagemesh.callers import Limits, Positive, Role
from stagemesh.exchange import Endpoint, Exchange
from stagemesh.runtime.peers.grants import Terms
from stagemesh.runtime.peers.inviting import invite
from stagemesh.runtime.peers.registry import Registry


class HasMembers(Protocol):
    @property
    def registry(self) -> Registry: ...


class _Invitation(Struct, forbid_unknown_fields=True):
    role: Role = Role.OWNER
    expires: Annotated[float, Meta(gt=0, le=1e10)] | None = None
    """Seconds from now."""
    uses: Positive | None = None
    limits: Limits = Limits()


def member_routes(node: HasMembers) -> list[Route]:
    async def members(exchange: Exchange) -> None:
        exchange.require_operator()
        await exchange.reply({"members": node.registry.members()})

    async def invitation(exchange: Exchange) -> None:
        exchange.require_operator()
        body, state = exchange.parse(_Invitation), node.registry.state
        expires = body.expires and state.clock() + body.expires
        terms = Terms(role=body.role, limits=body.limits, expires=expires, uses=body.uses)
        await node.registry.look()
        await exchange.reply({"token": invite(state, terms)})

    async def remove(exchange: Exchange) -> None:
        exchange.require_operator()
        removed = await node.registry.remove(exchange.path_params["node"])
        invited = [each for each in node.registry.members() if each.invited_by == removed.id]
        await exchange.reply({"removed": removed, "invited": invited})

    return [
        Route("/api/members", Endpoint(members), methods=["GET"]),
        Route("/api/members/{node:path}", Endpoint(remove), methods=["DELETE"]),
        Route("/api/invitations", Endpoint(invitation), methods=["POST"]),
    ]
