"""Gets a model's weights to its head: from the mesh if that has them all, else from the source."""

from contextlib import suppress

from stagemesh.backend import Progress
from stagemesh.errors import MeshError
from stagemesh.runtime.site import Site
from stagemesh.runtime.weights import transfer
from stagemesh.runtime.weights.library import Shelf


async def obtain(site: Site, ref: str, served: Shelf | None, progress: Progress) -> Shelf:
    """Afterwards the tokenizer's blobs are on this node, and all the others are in the mesh.

    `served` is what the mesh has been serving under this REF, if anything.
    """
    if served and await _held_by_mesh(site, served):
        with suppress(MeshError):
            await transfer.fetch(site, served, served.manifest.needed(range(0)), progress)
            return served
    backend, model_id = site.backend_for(ref)
    model = await backend.resolve(ref, site.library.store, progress)
    site.library.store.remember(model_id, ref, model)
    return site.library.add(model_id, model)


async def _held_by_mesh(site: Site, shelf: Shelf) -> bool:
    missing = {blob.sha256 for blob in site.library.missing(shelf.manifest.blobs)}
    for peer, advert in site.members().values():
        if missing and shelf.sha256 in advert.holds:
            missing -= (await transfer.holdings(site, peer.id, shelf.sha256)).blobs
    return not missing
