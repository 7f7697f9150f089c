"""Gets a model to its head: from the mesh if that has every blob, else from the source."""

from stagemesh.backend import Backend, Manifest, Model, Progress
from stagemesh.errors import MeshError
from stagemesh.runtime import transfer
from stagemesh.runtime.site import Site


async def obtain(site: Site, ref: str, progress: Progress) -> tuple[Backend, Model]:
    """The model, with at least its tokenizer's blobs on this node."""
    backend, model_id = site.backend_for(ref)
    library = site.library
    if manifest := await _held_by_mesh(site, model_id):
        library.know(model_id, manifest)
        try:
            await transfer.fetch(site, model_id, manifest.needed(range(0)), progress)
        except MeshError:
            pass
        else:
            return backend, library.model(manifest, range(0))
    return backend, await resolve(site, ref, progress)


async def resolve(site: Site, ref: str, progress: Progress) -> Model:
    backend, model_id = site.backend_for(ref)
    model = await backend.resolve(ref, site.library.store, progress)
    site.library.store.remember(model_id, ref, model)
    site.library.add(model_id, model)
    site.announce()
    return model


async def mesh_holds(site: Site, model_id: str) -> bool:
    manifest = site.library.manifests[model_id]
    return not site.library.missing(manifest.blobs) or bool(await _held_by_mesh(site, model_id))


async def _held_by_mesh(site: Site, model_id: str) -> Manifest | None:
    """Only a model that this node has seen served counts: an id alone may name other weights."""
    if not (manifest := site.library.manifests.get(model_id)):
        return None
    missing = {blob.sha256 for blob in site.library.missing(manifest.blobs)}
    for peer, advert in site.members().values():
        if missing and advert.holds.get(model_id) == site.library.hashes[model_id]:
            missing -= (await transfer.holdings(site, peer.id, model_id)).blobs
    return None if missing else manifest
