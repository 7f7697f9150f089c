"""When a topology that works should give way to another."""

from contextlib import suppress

import anyio

from stagemesh.placement.planner import NoPlanError, Plan
from stagemesh.runtime.models.fitting import Fitter
from stagemesh.runtime.models.lifecycle import Lifecycle
from stagemesh.runtime.models.placing import held_by
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.pipeline import Pipeline

WORTH_MOVING = 0.75
"""A model that is ready moves to a new GPU only if a token would take this share of its time."""


async def outlived(
    plan: Plan, fitter: Fitter, pipeline: Pipeline, life: Lifecycle, mesh: MeshView
) -> None:
    """Returns once a draining worker can be spared, a split that was asked for can form, or a GPU
    has joined that would make the model much quicker."""
    used = [member.node for member in plan.members]
    weighed: set[str] = set()
    while True:
        await mesh.changed(within=1)
        members = mesh.members()
        leaving = any(node in members and members[node].advert.draining for node in used[1:])
        if leaving and not pipeline.requests:
            return
        if pipeline.requests and not leaving:
            continue
        unsplit = fitter.wants_split and not used[1:]
        before, weighed = weighed, fitter.gpu_nodes() - {*used}
        if leaving or unsplit or (weighed - before and not plan.on_gpus):
            with suppress(NoPlanError):
                _, other = await fitter.choose(life.shunned(anyio.current_time()), held_by(plan))
                quicker = other.seconds < WORTH_MOVING * plan.seconds
                if leaving or quicker or (unsplit and len(other.members) > 1):
                    return
