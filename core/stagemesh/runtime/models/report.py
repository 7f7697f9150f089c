"""A head's part of the status."""

from msgspec.structs import replace

from stagemesh.backend import Manifest
from stagemesh.runtime.models.fitting import Fit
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
    return replace(
        status,
        stages=tuple(_stage(index, topology, pipeline) for index in range(len(plan.stages))),
        generation=topology.generation,
        exact=status.exact and arithmetics <= {arithmetic},
    )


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
