"""Fetches weights ahead of need, so that stepping in for a lost node is a short pause."""

from collections.abc import Callable, Container

import anyio
import structlog

from stagemesh.backend import Progress
from stagemesh.errors import MeshError
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights.transfer import Transfers
from stagemesh.status import ModelStatus

log = structlog.get_logger()


async def stock_up(
    mesh: MeshView,
    transfers: Transfers,
    offer: Callable[[], Advert],
    wanted: Container[str],
    progress: Progress,
) -> None:
    """Once for each topology in the mesh. `wanted` holds the models that this node may head."""
    tried: set[str] = set()

    def topologies() -> dict[str, tuple[str, ModelStatus]]:
        return {
            status.generation: (peer.id, status)
            for peer, advert in mesh.members().values()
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
        head, status = running[generation]
        if layers := _worth_having(offer(), status, status.id in wanted):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(
                    _fetch, transfers, head, status, layers, progress, tasks.cancel_scope.cancel
                )
                while generation in topologies():
                    await mesh.changed()
                tasks.cancel_scope.cancel()  # whatever is needed now must not wait behind it


def _worth_having(own: Advert, status: ModelStatus, may_head: bool) -> range:
    """Every layer if it may take over. If it is an idle spare, the stages that it has room for."""
    if may_head:
        return range(status.stages[-1].layer_end)
    if own.leases:
        return range(0)
    start = end = status.stages[0].layer_end
    for stage in status.stages[1:]:
        if stage.memory <= own.ram + own.vram and end == stage.layer_start:
            end = stage.layer_end
    return range(start, end)


async def _fetch(
    transfers: Transfers,
    head: str,
    status: ModelStatus,
    layers: range,
    progress: Progress,
    done: Callable[[], None],
) -> None:
    weights = await transfers.learn(head, status)
    if weights and transfers.library.missing(blobs := weights.manifest.needed(layers)):
        try:
            await transfers.fetch(weights, blobs, progress)
        except MeshError as error:
            log.info("weights not fetched ahead of need", model=status.id, reason=str(error))
        else:
            log.info("weights fetched ahead of need", model=status.id)
    done()
