"""llama-server's `lora` field and /lora-adapters. A caller has only numbers for the operator's."""

from typing import Annotated

from msgspec import Meta, Struct

from stagemesh import Describe, Description, Exchange, Mesh
from stagemesh_openai.errors import unsupported


class _Scaled(Struct):
    scale: float
    id: Annotated[int, Meta(ge=-1, lt=2**31)] = -1


Lora = Annotated[list[_Scaled], Meta(max_length=1024)] | None


def chosen(given: Lora) -> tuple[tuple[int, float], ...] | None:
    """As in llama.cpp, an empty list leaves the scales as they are."""
    return tuple((each.id, each.scale) for each in given) if given else None


async def list_all(mesh: Mesh, exchange: Exchange) -> None:
    request = Describe(model=exchange.query.get("model") or None, id=exchange.id, loads=False)
    async with mesh.call(request) as events:
        (model,) = [event async for event in events if isinstance(event, Description)]
    await exchange.reply(
        [
            {"id": n, "path": each.ref, "scale": each.scale, "task_name": "", "prompt_prefix": ""}
            for n, each in enumerate(model.adapters)
        ]
    )


async def refuse_scales(mesh: Mesh, exchange: Exchange) -> None:
    why = "that would change every caller's answers. Send lora with each request, or make a preset"
    raise unsupported("POST /lora-adapters", why)
