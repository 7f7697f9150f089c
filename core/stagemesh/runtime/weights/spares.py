"""Fetches weights ahead of need, so that stepping in for a lost node is a short pause."""

from collections.abc import Callable, Container

import anyio
import structlog

from stagemesh.errors import MeshError
from stagemesh.runtime.site import Site
from stagemesh.runtime.weights import transfer
from stagemesh.status import ModelStatus

log = structlog.get_logger()


async def stock_up(site: Site, wanted: Container[str]) -> None:
    """Once for each topology in the mesh. `wanted` holds the models that this node may head."""
    tried: set[str] = set()

    def topologies() -> dict[str, tuple[str, ModelStatus]]:
        return {
            status.generation: (peer.id, status)
            for peer, advert in site.members().values()
            for status in advert.heads
            if status.state == "ready"
        }

    while True:
        running = topologies()
        tried.intersection_update(running)
        if not (generation := next((key for key in running if key not in tried), None)):
            await site.changed()
            continue
        tried.add(generation)
        head, status = running[generation]
        if layers := _worth_having(site, status, status.id in wanted):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_fetch, site, head, status, layers, tasks.cancel_scope.cancel)
                while generation in topologies():
                    await site.changed()
                tasks.cancel_scope.cancel()  # whatever is needed now must not wait behind it


def _worth_having(site: Site, status: ModelStatus, may_head: bool) -> range:
    """Every layer if it may take over. If it is an idle spare, the stages that it has room for."""
    if may_head:
        return range(status.stages[-1].layer_end)
    if site.leased:
        return range(0)
    start = end = status.stages[0].layer_end
    for stage in status.stages[1:]:
        if stage.memory <= site.ledger.ram + site.ledger.vram and end == stage.layer_start:
            end = stage.layer_end
    return range(start, end)


async def _fetch(
    site: Site, head: str, status: ModelStatus, layers: range, done: Callable[[], None]
) -> None:
    shelf = await transfer.learn(site, head, status)
    if shelf and site.library.missing(blobs := shelf.manifest.needed(layers)):
        try:
            await transfer.fetch(site, shelf, blobs, site.progress)
        except MeshError as error:
            log.info("weights not fetched ahead of need", model=status.id, reason=str(error))
        else:
            log.info("weights fetched ahead of need", model=status.id)
    done()
