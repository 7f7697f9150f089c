"""A head's part of the status."""

from collections.abc import Sequence

from msgspec.structs import replace

from stagemesh.backend import Manifest
from stagemesh.decoding.costs import Costs
from stagemesh.placement.plans import Plan
from stagemesh.runtime.models.assessing import Fit
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.runtime.serving.topology import Topology
from stagemesh.status import ModelStatus, ShareStatus, StageStatus
from stagemesh.tokenizer import Tokenizer


def with_model(status: ModelStatus, manifest: Manifest, tokenizer: Tokenizer) -> ModelStatus:
    abilities = tokenizer.abilities + ("images",) * bool(manifest.projector)
    return replace(
        status,
        architecture=manifest.architecture,
        weight_bytes=manifest.size,
        abilities=abilities if manifest.purpose == "generate" else (),
    )


def with_decoding(status: ModelStatus, fit: Fit, pipeline: Pipeline) -> ModelStatus:
    """What is known once the model has been fitted, and holds from one topology to the next."""
    scheduler = pipeline.scheduler
    return replace(
        status,
        active_requests=len(scheduler.active),
        queued_requests=len(scheduler.queued),
        speeds=pipeline.speeds(),
        latest_speed=pipeline.latest_speed,
        ctx_size=fit.options.context,
        parallel=fit.parallel,
        frame_width=fit.options.width,
        exact=fit.options.exact,
        speculative_reason=fit.no_drafts or fit.no_draft_model,
        speculative_draft_model=fit.draft.name if fit.draft else "",
        counters=replace(scheduler.counters),
    )


def with_topology(
    status: ModelStatus, topology: Topology, pipeline: Pipeline, mesh: MeshView, arithmetic: str
) -> ModelStatus:
    plan, peers = topology.plan, mesh.members()
    arithmetics = {peers[m.node].advert.arithmetic for m in plan.members if m.node in peers}
    stages = tuple(_stage(index, topology, pipeline) for index in range(len(plan.stages)))
    if (costs := pipeline.costs) and status.purpose == "generate":
        status = replace(status, plain_speed=1 / costs.trip(1), bound=bound(plan, stages, costs))
    return replace(
        status,
        stages=stages,
        generation=topology.generation,
        exact=status.exact and arithmetics <= {arithmetic},
    )


def bound(plan: Plan, stages: Sequence[StageStatus], costs: Costs) -> str:
    """What a plain token waits for longest, as measured."""
    parts = {"the links between its stages": costs.links(1)} if stages[1:] else {}
    for placed, stage, curve in zip(plan.stages, stages, costs.stages, strict=False):
        slowest = max(range(len(stage.shares)), key=lambda n: stage.shares[n].computing_seconds)
        member, waiting = placed.members[slowest], 0.0
        if placed.members[1:]:
            waiting = placed.exchanging / placed.seconds  # as planned, until it has had work
            if stage.busy_seconds:
                waiting = stage.shares[slowest].waiting_seconds / stage.busy_seconds
            parts[f"the exchanges among {', '.join(stage.nodes)}"] = curve(1) * waiting
        if placed.reading > placed.seconds / 2:
            device = f"the disk of {max(placed.members, key=lambda m: m.on_disk).name}"
        elif member.offload.whole(placed.end - placed.start):
            device = f"the GPU of {member.name}"
        elif any(member.offload.layers):
            device = f"{member.name}, whose GPU holds only part of its layers"
        else:
            device = f"the CPU and memory of {member.name}"
        parts[device] = curve(1) * (1 - waiting)
    what = max(parts, key=parts.__getitem__)
    return what + f" ({parts[what] / costs.trip(1):.0%} of a token's time)" * (len(parts) > 1)


def _stage(index: int, topology: Topology, pipeline: Pipeline) -> StageStatus:
    stage, shares = topology.plan.stages[index], []
    busy = dict(enumerate(pipeline.busy_seconds)).get(index, 0.0)
    for rank, member in enumerate(stage.members):
        computing = min(pipeline.computing_seconds[index, rank], busy)
        shares.append(
            ShareStatus(
                node=member.name,
                node_id=member.node,
                share=member.weight / sum(each.weight for each in stage.members),
                memory=member.memory,
                on_disk=member.on_disk,
                computing_seconds=computing,
                waiting_seconds=busy - computing,
                progress=topology.transfers.get(member.node),
            )
        )
    return StageStatus(
        node=stage.name,
        node_id=stage.node,
        nodes=tuple(share.node for share in shares),
        shares=tuple(shares),
        layer_start=stage.start,
        layer_end=stage.end,
        memory=sum(share.memory for share in shares),
        busy_seconds=busy,
        progress=next((share.progress for share in shares if share.progress), None),
    )
