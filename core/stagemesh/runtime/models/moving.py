"""When a topology that works should give way to another."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from stagemesh.placement.planner import WORTH_MOVING
from stagemesh.placement.plans import NoPlanError, Plan
from stagemesh.placement.teams import obstacle
from stagemesh.runtime.models.fitting import Fitter
from stagemesh.runtime.models.lifecycle import Lifecycle
from stagemesh.runtime.models.placing import held_by
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.pipeline import Pipeline

WEIGH_SECONDS = 30.0
"""How often an idle model that could be shared is planned again, since links and memory change."""


async def outlived(
    plan: Plan,
    fitter: Fitter,
    pipeline: Pipeline,
    life: Lifecycle,
    mesh: MeshView,
    hash_weights: Callable[[], Awaitable[bool]],
) -> None:
    """Returns once a draining worker can be spared or, with no request running, a split that was
    asked for can form, or other nodes would make the model much quicker."""
    workers = [member.node for member in plan.members[1:]]
    chances: set[object] = set()
    weighed = -math.inf
    while True:
        await mesh.changed(within=1)
        members, now = mesh.members(), anyio.current_time()
        leaving = any(node in members and members[node].advert.draining for node in workers)
        if leaving and not pipeline.requests:
            return
        if pipeline.requests and not leaving:
            continue
        unsplit = fitter.wants_split and not workers
        wires, gpus = _wires(fitter), {node.id for node in fitter.nodes() if node.vram}
        before, chances = chances, {*wires, *(() if plan.on_gpus else gpus - {mesh.id, *workers})}
        due = (wires or plan.shares) and now > weighed + WEIGH_SECONDS
        if not (leaving or unsplit or due or chances - before):
            continue
        if not leaving:
            await fitter.gauged()
            if pipeline.requests:
                chances = before
                continue
        weighed = now
        with suppress(NoPlanError):
            _, other = await fitter.choose(life.shunned(now), held_by(plan))
            if leaving or (unsplit and len(other.members) > 1):
                return
            # Peers need the hashes, and those can be made while it still serves.
            if _is_better(other, plan, fitter) and await hash_weights():
                if pipeline.requests:
                    chances, weighed = before, -math.inf
                elif fitter.restraint.moves_to(other, anyio.current_time()):
                    return


def _wires(fitter: Fitter) -> set[frozenset[str]]:
    """The pairs of nodes that could share a stage of the model."""
    if fitter.mode == "layer" or not (fitter.fit and fitter.fit.traits.division):
        return set()
    nodes = {node.id: node for node in fitter.nodes()}
    return {
        frozenset((node.id, other))
        for node in nodes.values()
        for other in node.wirables & nodes.keys()
        if not obstacle(node, nodes[other], forced=fitter.mode == "tensor")
    }


def _is_better(other: Plan, running: Plan, fitter: Fitter) -> bool:
    if other.layout == running.layout:
        return False
    if fitter.mode == "tensor" and other.sharers != running.sharers:
        return other.sharers > running.sharers
    return other.seconds < WORTH_MOVING * fitter.seconds_now(running)
