"""Fetches weights ahead of need, so that stepping in for a lost node is a short pause."""

from collections.abc import Callable, Sequence

import anyio
import structlog

from stagemesh.backend import Progress
from stagemesh.errors import MeshError
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights.transfer import Transfers
from stagemesh.status import ModelStatus, ShareStatus

RESERVE = 2 << 30
"""Of the disk, what weights that nobody needs yet must leave free."""

log = structlog.get_logger()


async def stock_up(mesh: MeshView, transfers: Transfers, progress: Progress) -> None:
    """Once for each topology in the mesh."""
    tried: set[str] = set()

    def topologies() -> dict[str, ModelStatus]:
        return {
            status.generation: status
            for _, advert in mesh.members().values()
            for status in advert.heads
            if status.state == "ready" and status.manifest_sha256
        }

    while True:
        running = topologies()
        tried.intersection_update(running)
        if not (generation := next((key for key in running if key not in tried), None)):
            await mesh.changed()
            continue
        tried.add(generation)
        if layers := _worth_having(mesh.own(), status := running[generation]):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(
                    _fetch, transfers, status, layers, progress, tasks.cancel_scope.cancel
                )
                while generation in topologies():
                    await mesh.changed()
                tasks.cancel_scope.cancel()  # whatever is needed now must not wait behind it


def _worth_having(own: Advert, status: ModelStatus) -> range:
    """Every layer if it may take over. If it is an idle spare, the stages that it has room for."""
    if entry := own.served.get(status.id):
        return range(status.stages[-1].layer_end if entry.fetches else 0)
    if own.lent:
        return range(0)

    def fits(shares: Sequence[ShareStatus]) -> bool:
        return any(share.memory <= own.ram + own.vram for share in shares)

    # Whole blobs, even of a shared stage: its shares will depend on which nodes are left.
    first, *others = status.stages
    end = first.layer_end
    for stage in others:
        if fits(stage.shares) and end == stage.layer_start:
            end = stage.layer_end
    return range(0 if fits(first.shares[1:]) else first.layer_end, end)


async def _fetch(
    transfers: Transfers,
    status: ModelStatus,
    layers: range,
    progress: Progress,
    done: Callable[[], None],
) -> None:
    weights = await transfers.learn(status)
    if weights and await transfers.missing(blobs := weights.manifest.needed(layers), progress):
        try:
            await transfers.fetch_ahead(weights, blobs, progress, RESERVE)
        except MeshError as error:
            log.info("weights not fetched ahead of need", model=status.id, reason=str(error))
        else:
            log.info("weights fetched ahead of need", model=status.id)
    done()
