"""/v1/models"""

from stagemesh import Exchange, Mesh, RequestError


async def list_all(mesh: Mesh, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": list(_models(mesh).values())})


async def retrieve(mesh: Mesh, exchange: Exchange) -> None:
    name = exchange.path_params["id"]
    if (model := _models(mesh).get(name)) is None:
        message = f"The mesh has no model {name!r}. GET /v1/models lists those that it has."
        raise RequestError(message, status=404, code="model_not_found", param="model")
    await exchange.reply(model)


def _models(mesh: Mesh) -> dict[str, object]:
    """By id, so that a model with replicas is listed once."""
    return {
        model.id: {
            "id": model.id,
            "object": "model",
            "created": 0,
            "owned_by": "stagemesh",
            "max_model_len": model.ctx_size or None,
        }
        for model in mesh.status().models
        if model.state != "failed"
    }
