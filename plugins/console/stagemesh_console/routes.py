"""The console's files, and the two routes that its page calls. Neither is a public API."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from stagemesh import Chat, Endpoint, Exchange, Generate, Mesh, Message, Sampling, Started, sse
from stagemesh_console.timeline import Timeline

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class _Question(Struct):
    model: str
    messages: tuple[Message, ...]


def routes(mesh: Mesh, timeline: Timeline, files: Mapping[str, str]) -> list[Route]:
    async def view(exchange: Exchange) -> None:
        status = mesh.status()
        await exchange.reply({"now": time.time(), "status": status, "frames": timeline.frames})

    async def chat(exchange: Exchange) -> None:
        question = exchange.parse(_Question)
        request = Generate(
            model=question.model,
            caller=exchange.caller,
            id=exchange.id,
            prompt=Chat(messages=question.messages),
            sampling=Sampling(temperature=0),
        )
        async with mesh.call(request) as events:
            async for event in events:
                if isinstance(event, Started):
                    await exchange.stream(lambda error: sse({"error": {"message": str(error)}}))
                await exchange.send(sse(event))

    return [
        *(Route(path, partial(_file, _STATIC / name)) for path, name in files.items()),
        Route("/console/view", Endpoint(view), methods=["GET"]),
        Route("/console/chat", Endpoint(chat), methods=["POST"]),
    ]


async def _file(path: Path, request: Request) -> Response:
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])
