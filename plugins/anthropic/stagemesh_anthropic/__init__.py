"""Anthropic's API: messages, and counting their tokens."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from stagemesh import Endpoint, FrontendSpec, Mesh, hookimpl
from stagemesh_anthropic.answer import count_tokens, create, error_body

if TYPE_CHECKING:
    from starlette.routing import BaseRoute


@hookimpl
def stagemesh_frontends() -> Iterable[FrontendSpec]:
    return [FrontendSpec("anthropic", _routes, error=error_body)]


def _routes(mesh: Mesh) -> Sequence["BaseRoute"]:
    from starlette.routing import Route

    return [
        Route("/v1/messages", Endpoint(partial(create, mesh)), methods=["POST"]),
        Route("/v1/messages/count_tokens", Endpoint(partial(count_tokens, mesh)), methods=["POST"]),
    ]
