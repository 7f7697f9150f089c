"""/api/tags, /api/ps, /api/show, /api/pull and /api/version"""

from datetime import UTC, datetime, timedelta

import anyio

from stagemesh import Exchange, Mesh, MeshError, ModelStatus, RequestError
from stagemesh_ollama.lines import Json, line, open_stream
from stagemesh_ollama.options import Named

_API_VERSION = "0.12.11"
"""Clients turn features on by Ollama's version. This one has all that the plugin does."""
_UNKNOWN_TIME = datetime.fromtimestamp(0, UTC)
_FOR_EVER = 100 * 365 * 86400
_CAPABILITIES = {"tools": "tools", "reasoning": "thinking", "infill": "insert", "images": "vision"}
_PURPOSES = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}
_PROGRESS_SECONDS = 0.25


class _Pull(Named, kw_only=True):
    stream: bool | None = None


async def version(mesh: Mesh, exchange: Exchange) -> None:
    await exchange.reply({"version": _API_VERSION, "stagemesh": mesh.status().node.version})


async def list_all(mesh: Mesh, exchange: Exchange) -> None:
    await exchange.reply({"models": [_entry(model) for model in _models(mesh)]})


async def list_loaded(mesh: Mesh, exchange: Exchange) -> None:
    entries = []
    for model in _models(mesh):
        if model.state == "ready":
            left = _FOR_EVER if model.expires_in is None else min(model.expires_in, _FOR_EVER)
            running = {
                "size": sum(stage.memory for stage in model.stages),
                "expires_at": datetime.now(UTC) + timedelta(seconds=left),
                "context_length": model.ctx_size,
            }
            entries.append(_entry(model) | running)
    await exchange.reply({"models": entries})


async def show(mesh: Mesh, exchange: Exchange) -> None:
    model = find(mesh, exchange.parse(Named).id)
    info: Json = {"general.basename": model.id}
    if model.architecture:
        info["general.architecture"] = model.architecture
    if model.architecture and model.ctx_size:  # what it is served with, as clients go by this
        info[f"{model.architecture}.context_length"] = model.ctx_size
    entry = _entry(model)
    shown = {key: entry[key] for key in ("details", "capabilities", "modified_at")}
    await exchange.reply(shown | {"model_info": info, "template": "", "parameters": ""})


async def pull(mesh: Mesh, exchange: Exchange) -> None:
    exchange.require_operator()
    body = exchange.parse(_Pull)
    if not body.id:
        raise RequestError("The request names no model.", param="model")
    ref = body.id.removeprefix("hf.co/").removeprefix("huggingface.co/")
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


def find(mesh: Mesh, name: str | None) -> ModelStatus:
    """By its id or an alias, in any letter case. No name means the first."""
    models, wanted = _models(mesh), (name or "").casefold()
    matches = (
        *(model for model in models if name in (None, model.id)),
        *(m for m in models if wanted in map(str.casefold, (m.id, *m.aliases))),
        *(model for model in models if "*" in model.aliases),
    )
    if not matches:
        message = f"There is no model {name!r}. GET /api/tags lists those that the mesh has."
        raise RequestError(message, status=404, code="model_not_found", param="model")
    return matches[0]


def _models(mesh: Mesh) -> list[ModelStatus]:
    """Those that are served, then those that a request would load. Replicas are listed once."""
    status = mesh.status()
    models: dict[str, ModelStatus] = {}
    for model in sorted(status.models, key=lambda each: each.state != "ready"):
        if model.state != "failed":
            models.setdefault(model.id, model)
    for name, stored in status.stored_details.items():
        entry = ModelStatus(
            id=name,
            state="waiting",
            head="",
            architecture=stored.architecture,
            weight_bytes=stored.weight_bytes,
            purpose=stored.purpose,
            abilities=("images",) * stored.takes_images,
        )
        models.setdefault(name, entry)
    return list(models.values())


def _entry(model: ModelStatus) -> Json:
    # Until its template has been read, a client had better offer its tools than hide the model.
    unread = model.purpose == "generate" and not model.ctx_size
    abilities = ("tools",) * unread + model.abilities
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": model.architecture,
        "families": [model.architecture] * bool(model.architecture),
        "parameter_size": "",
        "quantization_level": "",
    }
    return {
        "name": model.id,
        "model": model.id,
        "modified_at": _UNKNOWN_TIME,
        "size": model.weight_bytes,
        "digest": model.manifest_sha256,
        "details": details,
        "capabilities": [
            _PURPOSES[model.purpose],
            *(v for k, v in _CAPABILITIES.items() if k in abilities),
        ],
    }
