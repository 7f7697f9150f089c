"""The operator's routes: /api/pull, /api/create, /api/copy, /api/delete and /api/blobs"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response

from stagemesh import (
    UNUSED_INSTRUCTIONS,
    Adapter,
    Exchange,
    Mesh,
    MeshError,
    Preset,
    Progress,
    RequestError,
    UsageError,
)
from stagemesh_ollama.generating import Said, messages_of
from stagemesh_ollama.lines import Json, line, open_stream
from stagemesh_ollama.models import find
from stagemesh_ollama.options import Named, unsupported

_PROGRESS_SECONDS = 0.25
_REFUSED = {
    "quantize": "pull a quantized GGUF file, or safetensors with :QUANT",
    "remote_host": "this server passes no request on",
    "modelfile": "send its parts as fields, or use `mesh models create --file`",
}


class _Pull(Named, kw_only=True):
    stream: bool | None = None


class _Create(_Pull, kw_only=True):
    source: str | None = field(name="from", default=None)
    files: dict[str, str] | None = None
    adapters: dict[str, str] | None = None
    system: str | None = None
    parameters: dict[str, Any] | None = None
    messages: list[Said] | None = None


class _Copy(Struct):
    source: str
    destination: str


async def pull(mesh: Mesh, exchange: Exchange) -> None:
    exchange.require_operator()
    body = exchange.parse(_Pull)
    ref = body.required + ":latest" * {"/", ":"}.isdisjoint(body.required)  # as Ollama reads it

    async def work(progress: Progress) -> Sequence[str]:
        await mesh.pull(ref, progress)
        return ()

    await _report(exchange, body, work, {"status": f"pulling {body.required}"})


async def create(mesh: Mesh, exchange: Exchange) -> None:
    exchange.require_operator()
    body, given = exchange.parse(_Create), exchange.parse(dict[str, Any])
    for name in filter(given.get, _REFUSED):
        raise unsupported(name, _REFUSED[name])
    said = {key.removesuffix("_files").upper() for key, value in given.items() if value}
    notes = [sentence for key, sentence in UNUSED_INSTRUCTIONS.items() if key in said]
    files, adapters = body.files or {}, body.adapters or {}
    if bool(body.source) == bool(files):
        raise RequestError("Send either from or files, to name the model.", param="from")
    if len(files) > 1:
        raise unsupported("files", "send one GGUF file, or give `mesh pull` the model's folder")
    if any(name.endswith((".safetensors", ".json")) for name in adapters):
        raise unsupported("adapters", "make a GGUF of it with llama.cpp's convert_lora_to_gguf.py")
    file_name = next(iter(files), "")
    preset, unused = Preset(
        name=body.required,
        model=body.source or await _uploaded(mesh, files[file_name]),
        system=body.system or "",
        messages=tuple(messages_of(body.messages or [])),
        adapters=tuple([Adapter(await _uploaded(mesh, each)) for each in adapters.values()]),
    ).tuned(body.parameters or {})

    async def work(progress: Progress) -> Sequence[str]:
        return [*notes, *unused, *await mesh.create(preset, progress, file_name)]

    await _report(exchange, body, work)


async def copy(mesh: Mesh, exchange: Exchange) -> None:
    exchange.require_operator()
    body = exchange.parse(_Copy)
    source = find(mesh, body.source, exactly=True).preset
    await mesh.create(Preset(name=body.destination, model=source.name), lambda *_: None)
    await exchange.reply({"status": "success"})


async def delete(mesh: Mesh, exchange: Exchange) -> None:
    exchange.require_operator()
    name = exchange.parse(Named).required
    try:
        await mesh.remove(name)
    except UsageError:
        find(mesh, name, exactly=True)  # which is a 404 if there is no such name
        raise
    await exchange.reply({"status": "success"})


async def blob(mesh: Mesh, request: Request) -> Response:
    sha256 = _sha256(request.path_params["digest"])
    if await mesh.uploaded(sha256):
        return Response()
    if request.method == "HEAD":
        return Response(status_code=404)
    await mesh.upload(sha256, request.stream())
    return Response(status_code=201)


def _sha256(digest: str) -> str:
    return digest.lower().removeprefix("sha256:").removeprefix("sha256-")


async def _uploaded(mesh: Mesh, digest: str) -> str:
    if ref := await mesh.uploaded(_sha256(digest)):
        return ref
    raise RequestError(f"The blob {digest} was not found. POST it to /api/blobs first.")


async def _report(
    exchange: Exchange,
    body: _Pull,
    work: Callable[[Progress], Awaitable[Sequence[str]]],
    latest: Json | None = None,
) -> None:
    """A stream begins with its first news. Until then a failure has its status."""

    def note(what: str, done: int, total: int) -> None:
        nonlocal latest  # this is called on any thread
        latest = {"status": what, "digest": what, "completed": done, "total": total}

    async def tell(*news: Json) -> None:
        await open_stream(exchange, lambda: latest or news[0])
        await exchange.send(b"".join(map(line, news)))

    async def follow(sent: Json | None) -> None:
        while True:
            await anyio.sleep(_PROGRESS_SECONDS)
            if latest and latest is not sent:
                await tell(sent := latest)

    async with anyio.create_task_group() as tasks:
        if body.stream is not False:
            tasks.start_soon(follow, latest)
            if latest:
                await tell(latest)
        try:
            notes = await work(note)
        except RequestError:
            raise
        except MeshError as error:
            raise RequestError(str(error), param="model") from None
        tasks.cancel_scope.cancel()
    if body.stream is False:
        await exchange.reply({"status": "success"} | ({"warnings": notes} if notes else {}))
    else:
        await tell(*({"status": status} for status in (*notes, "success")))
