"""Ollama's API: chat, generation, embeddings, and the models themselves."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from stagemesh import Endpoint, FrontendSpec, Mesh, hookimpl
from stagemesh_ollama.lines import error_body

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

_BLOBS = "/api/blobs/"


@hookimpl
def stagemesh_frontends() -> Iterable[FrontendSpec]:
    return [FrontendSpec("ollama", _routes, error=error_body, uploads=(_BLOBS,))]


def _routes(mesh: Mesh) -> Sequence["BaseRoute"]:
    from starlette.routing import Route

    from stagemesh_ollama import embedding, generating, managing, models

    handlers = [
        ("POST", "/api/chat", generating.chat),
        ("POST", "/api/generate", generating.generate),
        ("POST", "/api/embed", embedding.embed),
        ("POST", "/api/embeddings", embedding.embed_one),
        ("GET", "/api/tags", models.list_all),
        ("GET", "/api/ps", models.list_loaded),
        ("POST", "/api/show", models.show),
        ("POST", "/api/pull", managing.pull),
        ("POST", "/api/create", managing.create),
        ("POST", "/api/copy", managing.copy),
        ("DELETE", "/api/delete", managing.delete),
        ("GET", "/api/version", models.version),
    ]
    blobs = Route(_BLOBS + "{digest}", partial(managing.blob, mesh), methods=["HEAD", "POST"])
    return [blobs] + [
        Route(path, Endpoint(partial(handler, mesh)), methods=[method])
        for method, path, handler in handlers
    ]
