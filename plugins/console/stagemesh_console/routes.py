"""The console's files, and the two routes that its page calls. Neither is a public API."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from stagemesh import (
    Chat,
    Endpoint,
    Exchange,
    Generate,
    Image,
    Mesh,
    Message,
    RequestError,
    Sampling,
    Started,
    sse,
)
from stagemesh_console.timeline import Timeline

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
"""llama.cpp's defaults, for whatever neither the model nor its settings choose."""


class _Text(Struct, tag="text"):
    text: str


class _Url(Struct):
    url: str


class _Picture(Struct, tag="image_url"):
    image_url: _Url


class _Said(Struct):
    role: Literal["user", "assistant"]
    content: str | list[_Text | _Picture]
    reasoning: str = ""

    def message(self, param: str) -> Message:
        parts = [_Text(self.content)] if isinstance(self.content, str) else self.content
        return Message(self.role, reasoning=self.reasoning).holding(
            part.text if isinstance(part, _Text) else Image(part.image_url.url, f"{param}[{index}]")
            for index, part in enumerate(parts)
        )


class _Question(Struct):
    model: str
    messages: list[_Said]
    max_tokens: int | None = None


def routes(mesh: Mesh, timeline: Timeline, files: Mapping[str, str]) -> list[Route]:
    started = time.time()

    async def view(exchange: Exchange) -> None:
        seen = {"started": started, "status": mesh.status(), "usage": mesh.usage()}
        who = {"caller": exchange.caller, "operator": exchange.operator}
        await exchange.reply(seen | who | {"frames": timeline.frames if exchange.operator else {}})

    async def chat(exchange: Exchange) -> None:
        question = exchange.parse(_Question)
        said = enumerate(question.messages)
        messages = tuple(each.message(f"messages[{index}].content") for index, each in said)
        request = Generate(
            model=question.model,
            caller=exchange.caller,
            id=exchange.id,
            prompt=Chat(messages=messages),
            sampling=_SAMPLING,
            chosen=frozenset(),
            max_tokens=question.max_tokens,
            progress=True,
        )
        async with mesh.call(request) as events:
            async for event in events:
                if isinstance(event, Started):
                    await exchange.stream(_last_event)
                await exchange.send(sse(event))

    return [
        *(Route(path, partial(_file, _STATIC / name)) for path, name in files.items()),
        Route("/console/view", Endpoint(view), methods=["GET"]),
        Route("/console/chat", Endpoint(chat), methods=["POST"]),
    ]


def _last_event(error: RequestError) -> bytes:
    return sse({"error": {"message": str(error), "status": error.status}})


async def _file(path: Path, request: Request) -> Response:
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])
