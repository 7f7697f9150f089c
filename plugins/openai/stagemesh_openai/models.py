"""/v1/models"""

from stagemesh import Exchange, Mesh, RequestError


async def list_all(mesh: Mesh, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": list(_models(mesh).values())})


async def retrieve(mesh: Mesh, exchange: Exchange) -> None:
    name = exchange.path_params["id"]
    if not (found := mesh.status().find(name)):
        message = f"The mesh has no model {name!r}. GET /v1/models lists those that it has."
        raise RequestError(message, status=404, code="model_not_found", param="model")
    await exchange.reply(_models(mesh)[found.name])


def _models(mesh: Mesh) -> dict[str, object]:
    """Replicas are listed once."""
    status = mesh.status()
    contexts: dict[str, int] = {}
    for model in status.models:
        if model.state != "failed":  # a replica that is still loading has no context yet
            contexts[model.id] = contexts.get(model.id) or model.ctx_size
    seeing = {model.id for model in status.models if "images" in model.abilities}
    seeing.update(key for key, each in status.stored_details.items() if each.takes_images)
    return {
        name: {
            "id": name,
            "object": "model",
            "created": 0,
            "owned_by": "stagemesh",
            "max_model_len": contexts.get(each.model) or None,
            "architecture": {"input_modalities": ["text", *["image"] * (each.model in seeing)]},
        }
        for name, each in status.names().items()
    }
