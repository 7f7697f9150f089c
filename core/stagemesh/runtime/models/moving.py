"""When a topology that works should give way to another."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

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
"""How often an idle model that could be shared, or is on disk, is planned again."""


async def outlived(
    plan: Plan,
    fitter: Fitter,
    pipeline: Pipeline,
    life: Lifecycle,
    mesh: MeshView,
    stock: Callable[[Plan], Awaitable[bool]],
    outgrown: Callable[[], Awaitable[None]],
) -> None:
    """Returns once a draining worker can be spared or, with no request running, a split that was
    asked for can form, or other nodes, or memory that is lent again, would make it much quicker.

    `stock` gets a plan's nodes their weights. It gives False if the model's files have changed.
    `outgrown` returns when the stages should take another adapter.
    """
    async with anyio.create_task_group() as tasks:

        async def end_after(reason: Callable[[], Awaitable[None]]) -> None:
            await reason()
            tasks.cancel_scope.cancel()

        tasks.start_soon(end_after, partial(_bettered, plan, fitter, pipeline, life, mesh, stock))
        tasks.start_soon(end_after, outgrown)
        await end_after(partial(_spared, plan, fitter, pipeline, life, mesh))


async def _spared(
    plan: Plan, fitter: Fitter, pipeline: Pipeline, life: Lifecycle, mesh: MeshView
) -> None:
    workers = [member.node for member in plan.members[1:]]
    while True:
        await mesh.changed(within=1)
        members = mesh.members()
        if any(node in members and members[node].advert.draining for node in workers):
            with suppress(NoPlanError):
                if pipeline.requests:  # which must have somewhere to go on
                    await fitter.choose(life.shunned(anyio.current_time()), held_by(plan))
                return


async def _bettered(
    plan: Plan,
    fitter: Fitter,
    pipeline: Pipeline,
    life: Lifecycle,
    mesh: MeshView,
    stock: Callable[[Plan], Awaitable[bool]],
) -> None:
    unsplit = fitter.wants_split and len(plan.members) == 1
    chances: set[object] = set()
    stocked = frozenset[str]()
    weighed, again, regained = -math.inf, False, False
    lent = _capacities(mesh)
    while True:
        await mesh.changed(within=1)
        if pipeline.requests:
            continue
        wires, gpus = _wires(fitter), {node.id for node in fitter.nodes() if node.vram}
        before, chances = chances, {*wires, *(() if plan.on_gpus else gpus - plan.nodes)}
        if plan.on_disk:
            chances |= {node.id for node in fitter.nodes()}
        earlier, lent = lent, _capacities(mesh)
        regained |= any(size > earlier.get(node, size) for node, size in lent.items())
        changing = wires or plan.shares or plan.on_disk or regained
        due = changing and anyio.current_time() > weighed + WEIGH_SECONDS
        if not (unsplit or again or due or chances - before):
            continue
        await fitter.gauged()
        weighed, again = anyio.current_time(), False
        try:
            other = await fitter.weigh(life.shunned(weighed), plan)
        except NoPlanError:
            continue
        roomier = regained and other.seconds < WORTH_MOVING * plan.seconds
        if not (unsplit or roomier or _is_better(other, plan, fitter)):
            continue
        # Shares drift with free memory, so to wait for the very same ones might never end.
        if other.nodes != stocked and not other.nodes == plan.nodes == {plan.stages[0].node}:
            if again := await stock(other):
                stocked = other.nodes
        elif pipeline.requests:
            again = True
        elif unsplit or fitter.restraint.moves_to(other, anyio.current_time()):
            return


def _capacities(mesh: MeshView) -> dict[str, int]:
    return {node: advert.capacity for node, advert in mesh.adverts().items()}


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
    if running.on_disk:
        return other.seconds < (WORTH_MOVING if other.on_disk else 1) * running.seconds
    if other.layout == running.layout:
        return False
    if fitter.mode == "tensor" and other.sharers != running.sharers:
        return other.sharers > running.sharers
    return other.seconds < WORTH_MOVING * fitter.seconds_now(running)
