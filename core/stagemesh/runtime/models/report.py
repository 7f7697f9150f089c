"""A head's part of the status."""

from msgspec.structs import replace

from stagemesh.backend import Manifest
from stagemesh.runtime.models.fitting import Fit
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.runtime.serving.topology import Topology
from stagemesh.status import ModelStatus, StageStatus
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
    stages, members = topology.plan.stages, mesh.members()
    busy = dict(enumerate(pipeline.busy_seconds))
    arithmetics = {members[s.node].advert.arithmetic for s in stages if s.node in members}
    return replace(
        status,
        stages=tuple(
            StageStatus(
                node=stage.name,
                node_id=stage.node,
                layer_start=stage.start,
                layer_end=stage.end,
                memory=stage.memory,
                busy_seconds=busy.get(index, 0.0),
                progress=topology.transfers.get(stage.node),
            )
            for index, stage in enumerate(stages)
        ),
        generation=topology.generation,
        exact=status.exact and arithmetics <= {arithmetic},
    )
