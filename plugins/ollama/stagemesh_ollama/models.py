"""/api/tags, /api/ps, /api/show and /api/version"""

import hashlib
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from stagemesh import Exchange, Mesh, ModelStatus, Preset, RequestError, Status
from stagemesh_ollama.lines import Json
from stagemesh_ollama.options import Named

_API_VERSION = "0.12.11"
"""Clients turn features on by Ollama's version. This one has all that the plugin does."""
_FOR_EVER = 100 * 365 * 86400
_CAPABILITIES = {"tools": "tools", "reasoning": "thinking", "infill": "insert", "images": "vision"}
_PURPOSES = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}
_MARKS = {"tools": "{{ .Tools }}", "completion": "{{ .Prompt }}", "insert": "{{ .Suffix }}"}
"""Clients search a Go template for these, to learn what the model can do."""


class Listed(NamedTuple):
    preset: Preset
    model: ModelStatus


async def version(mesh: Mesh, exchange: Exchange) -> None:
    await exchange.reply({"version": _API_VERSION, "stagemesh": mesh.status().node.version})


async def list_all(mesh: Mesh, exchange: Exchange) -> None:
    await exchange.reply({"models": [_entry(*each) for each in _listed(mesh.status()).values()]})


async def list_loaded(mesh: Mesh, exchange: Exchange) -> None:
    """Each copy of weights once, under its model's own name."""
    entries = []
    for preset, model in _listed(mesh.status()).values():
        if model.state == "ready" and preset.name == model.id:
            left = _FOR_EVER if model.expires_in is None else min(model.expires_in, _FOR_EVER)
            size = sum(stage.memory for stage in model.stages)
            running = {
                "size": size,
                "size_vram": min(model.vram, size),
                "expires_at": datetime.now(UTC) + timedelta(seconds=left),
                "context_length": model.ctx_size,
            }
            entries.append(_entry(preset, model) | running)
    await exchange.reply({"models": entries})


async def show(mesh: Mesh, exchange: Exchange) -> None:
    preset, model = find(mesh, exchange.parse(Named).id)
    entry = _entry(preset, model)
    info: Json = {"general.basename": model.id}
    if model.architecture:
        info["general.architecture"] = model.architecture
    if model.architecture and model.ctx_size:  # what it is served with, as clients go by this
        info[f"{model.architecture}.context_length"] = model.ctx_size
    own = [
        ("num_predict" if name == "max_tokens" else name, each)
        for name, value in preset.parameters.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    parameters = [("num_ctx", model.ctx_size)] * bool(model.ctx_size) + own
    shown = {
        "model_info": info,
        "template": "".join(mark for key, mark in _MARKS.items() if key in entry["capabilities"]),
        "parameters": "\n".join(f"{name:30} {_json(value)}" for name, value in parameters),
        "system": preset.system,
        "messages": [{"role": each.role, "content": each.content} for each in preset.messages],
        "modelfile": _modelfile(preset, own),
    }
    await exchange.reply(shown | {k: entry[k] for k in ("details", "capabilities", "modified_at")})


def find(mesh: Mesh, name: str | None, *, exactly: bool = False) -> Listed:
    """No name means the first."""
    listed = _listed(status := mesh.status())
    found = next(iter(status.names().values()), None)
    if (found := found if name is None else status.find(name, exactly=exactly)) is None:
        message = f"The model {name!r} was not found. GET /api/tags lists those that the mesh has."
        raise RequestError(message, status=404, code="model_not_found", param="model")
    return listed[found.name]


def _listed(status: Status) -> dict[str, Listed]:
    """Of a model's replicas, one that is ready stands for it."""
    ordered = sorted(status.models, key=lambda each: (each.state == "ready", each.ctx_size))
    models = {model.id: model for model in ordered}
    for name, stored in status.stored_details.items():
        models[name] = ModelStatus(
            id=name,
            state="waiting",
            head="",
            architecture=stored.architecture,
            weight_bytes=stored.weight_bytes,
            ctx_size=stored.ctx_size,
            purpose=stored.purpose,
            abilities=("images",) * stored.takes_images,
        )
    return {name: Listed(each, models[each.model]) for name, each in status.names().items()}


def _entry(preset: Preset, model: ModelStatus) -> Json:
    # Until its template has been read, a client had better try a feature than do without it.
    unread = model.purpose == "generate" and model.state != "ready" and not model.parallel
    abilities = ("tools", "infill") * unread + model.abilities
    details = {
        "parent_model": model.id * (preset.name != model.id),
        "format": "gguf",
        "family": model.architecture,
        "families": [model.architecture] * bool(model.architecture),
        "parameter_size": "",
        "quantization_level": "",
    }
    # The weights may never have been hashed. An alias has its model's digest, as a copy has.
    digest = hashlib.sha256(msgspec.json.encode(replace(preset, name="", modified=0.0)))
    return {
        "name": preset.name,
        "model": preset.name,
        "modified_at": datetime.fromtimestamp(preset.modified, UTC),
        "size": model.weight_bytes,
        "digest": digest.hexdigest(),
        "details": details,
        "capabilities": [
            _PURPOSES[model.purpose],
            *(v for k, v in _CAPABILITIES.items() if k in abilities),
        ],
    }


def _modelfile(preset: Preset, parameters: list[tuple[str, object]]) -> str:
    def quoted(value: object) -> str:
        return f'"""{value}"""' if isinstance(value, str) else _json(value)

    lines = [
        f"FROM {preset.model}",
        *(f"ADAPTER {adapter.ref}" for adapter in preset.adapters),
        *[f"SYSTEM {quoted(preset.system)}"] * bool(preset.system),
        *(f"PARAMETER {name} {quoted(value)}" for name, value in parameters),
        *(f"MESSAGE {each.role} {quoted(each.content)}" for each in preset.messages),
    ]
    return "\n".join(lines) + "\n"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
