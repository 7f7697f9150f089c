"""/props and /apply-template, as llama.cpp's server has them, for those who write their prompts."""

from collections.abc import Container

from msgspec.structs import asdict

from stagemesh import Describe, Description, Exchange, Mesh, Sampling
from stagemesh_openai import chat, samplers
from stagemesh_openai.choices import Json
from stagemesh_openai.errors import unsupported

_NOT_LLAMA_CPPS = {"logit_bias", "logprobs", "reasoning_budget", "infill", "order", "json_schema"}


def params_of(sampling: Sampling, only: Container[str] | None = None) -> Json:
    fields = asdict(sampling).items()
    params = {name: value for name, value in fields if only is None or name in only}
    if "order" in params:
        params["samplers"] = samplers.names_in(sampling)
    params["seed"] = -1 if sampling.seed is None else sampling.seed
    return {name: value for name, value in params.items() if name not in _NOT_LLAMA_CPPS}


async def props(mesh: Mesh, exchange: Exchange) -> None:
    # Any web page can have a browser send a GET, so this one loads nothing.
    request = Describe(model=exchange.query.get("model") or None, id=exchange.id, loads=False)
    model, status = await _describe(mesh, request), mesh.status()
    preset = status.find(model.model)  # it may have answered under a preset's name
    heads = [each for each in status.models if preset and each.id == preset.model]
    sees = any("images" in each.abilities for each in heads)
    params = params_of(model.sampling) | {"n_predict": -1, "max_tokens": -1}
    await exchange.reply(
        {
            "default_generation_settings": {"n_ctx": model.context, "params": params},
            "total_slots": sum(each.parallel for each in heads),
            "model_alias": model.model,
            "model_path": model.model,  # its file is the operator's business
            "modalities": {"vision": sees, "video": False, "audio": False},
            "chat_template": model.template,
            "bos_token": model.bos,
            "eos_token": model.eos,
            "build_info": f"stagemesh {status.node.version}",
            "is_sleeping": False,
            "endpoint_slots": False,
            "endpoint_props": False,
        }
    )


async def apply_template(mesh: Mesh, exchange: Exchange) -> None:
    body, _, asked = await chat.read(exchange)
    if image := next((image for each in asked.messages for image in each.images), None):
        raise unsupported(image.param, "a prompt that is text has no place for an image")
    request = Describe(model=body.model or None, id=exchange.id, prompt=asked)
    await exchange.reply({"prompt": (await _describe(mesh, request)).prompt})


async def _describe(mesh: Mesh, request: Describe) -> Description:
    async with mesh.call(request) as events:
        told = [event async for event in events if isinstance(event, Description)]
    return told[0]
