"""OpenAI's API, and the routes that llama.cpp's server and Cohere have beside it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from stagemesh import Endpoint, FrontendSpec, Mesh, hookimpl
from stagemesh_openai.errors import error_body

if TYPE_CHECKING:
    from starlette.routing import BaseRoute


@hookimpl
def stagemesh_frontends() -> Iterable[FrontendSpec]:
    return [FrontendSpec("openai", _routes, error=error_body)]


def _routes(mesh: Mesh) -> Sequence["BaseRoute"]:
    from starlette.routing import Route

    from stagemesh_openai import (
        adapters,
        chat,
        completions,
        continuing,
        describing,
        embeddings,
        models,
        rerank,
        responses,
        tokens,
    )

    handlers = [
        ("POST", "/v1/chat/completions", chat.complete),
        ("POST", "/v1/completions", completions.complete),
        ("POST", "/v1/responses", responses.respond),
        ("POST", "/v1/embeddings", embeddings.embed),
        ("POST", "/v1/rerank", rerank.rerank),
        ("GET", "/v1/models", models.list_all),
        ("GET", "/v1/models/{id:path}", models.retrieve),
        ("POST", "/v2/rerank", rerank.rerank_as_cohere),
        ("POST", "/chat/completions", chat.complete),
        ("POST", "/completion", continuing.complete),
        ("POST", "/completions", continuing.complete),
        ("POST", "/infill", continuing.fill),
        ("POST", "/rerank", rerank.rerank),
        ("GET", "/props", describing.props),
        ("POST", "/apply-template", describing.apply_template),
        ("GET", "/lora-adapters", adapters.list_all),
        ("POST", "/lora-adapters", adapters.refuse_scales),
        ("POST", "/tokenize", tokens.tokenize),
        ("POST", "/detokenize", tokens.detokenize),
    ]
    return [
        Route(path, Endpoint(partial(handler, mesh)), methods=[method])
        for method, path, handler in handlers
    ]
