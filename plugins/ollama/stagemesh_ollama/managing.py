"""The operator's routes: /api/pull"""

import anyio

from stagemesh import Exchange, Mesh, MeshError, RequestError
from stagemesh_ollama.lines import Json, line, open_stream
from stagemesh_ollama.options import Named

_PROGRESS_SECONDS = 0.25


class _Pull(Named, kw_only=True):
    stream: bool | None = None


async def pull(mesh: Mesh, exchange: Exchange) -> None:
    exchange.require_operator()
    body = exchange.parse(_Pull)
    if not body.id:
        raise RequestError("The request names no model.", param="model")
    ref = body.id if {"/", ":"} & {*body.id} else f"{body.id}:latest"  # as Ollama reads it
    latest: Json = {"status": f"pulling {ref}"}

    def note(what: str, done: int, total: int) -> None:
        nonlocal latest  # this is called on any thread
        latest = {"status": what, "digest": what, "completed": done, "total": total}

    async def report() -> None:
        sent = None
        while True:
            if latest is not sent:
                await exchange.send(line(sent := latest))
            await anyio.sleep(_PROGRESS_SECONDS)

    async with anyio.create_task_group() as tasks:
        if body.stream is not False:
            await open_stream(exchange, lambda: latest)
            tasks.start_soon(report)
        try:
            await mesh.pull(ref, note)
        except MeshError as error:
            raise RequestError(str(error), param="model") from None
        tasks.cancel_scope.cancel()
    done = {"status": "success"}
    await (exchange.reply(done) if body.stream is False else exchange.send(line(done)))
