"""/v1/models"""

from stagemesh import Exchange, Mesh, RequestError


async def list_all(mesh: Mesh, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": list(_models(mesh).values())})


async def retrieve(mesh: Mesh, exchange: Exchange) -> None:
    name = exchange.path_params["id"]
    models = _models(mesh)
    names = {alias: model.id for model in mesh.status().models for alias in model.aliases}
    names = {key.casefold(): value for key, value in (names | {key: key for key in models}).items()}
    meant = name if name in models else names.get(name.casefold(), names.get("*", ""))
    if (model := models.get(meant)) is None:
        message = f"The mesh has no model {name!r}. GET /v1/models lists those that it has."
        raise RequestError(message, status=404, code="model_not_found", param="model")
    await exchange.reply(model)


def _models(mesh: Mesh) -> dict[str, object]:
    """Those that are served, then those that a request would load. Replicas are listed once."""
    status = mesh.status()
    contexts: dict[str, int] = {}
    for model in status.models:
        if model.state != "failed":  # a replica that is still loading has no context yet
            contexts[model.id] = contexts.get(model.id) or model.ctx_size
    seeing = {model.id for model in status.models if "images" in model.abilities}
    seeing.update(key for key, each in status.stored_details.items() if each.takes_images)
    return {
        key: {
            "id": key,
            "object": "model",
            "created": 0,
            "owned_by": "stagemesh",
            "max_model_len": contexts.get(key) or None,
            "architecture": {"input_modalities": ["text", *["image"] * (key in seeing)]},
        }
        for key in (*contexts, *status.stored)
    }
