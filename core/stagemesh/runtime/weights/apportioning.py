"""A head says what each node of a shared stage needs of its blobs, and names the slices' hashes."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from stagemesh.backend import Blob, Manifest, Progress
from stagemesh.errors import MeshError
from stagemesh.runtime import disk
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.slices import Cut, Portion
from stagemesh.runtime.weights.transfer import Transfers
from stagemesh.sharing import Division, Share

BATCH = 1 << 28
"""Of the blobs that a head lacks, the bytes that it fetches at a time, or has a peer read."""


async def apportion(
    transfers: Transfers,
    model: str,
    manifest: Manifest,
    layers: range,
    division: Division,
    nodes: Sequence[str],
    proportions: tuple[int, ...],
    progress: Progress,
) -> list[Portion]:
    """By rank. No slice is hashed for a node that has all those blobs whole."""
    if not manifest.hashed:
        raise MeshError(f"The weights of {model} have not been hashed.")
    weights, blobs = transfers.library.know(model, manifest), manifest.needed(layers)
    shares = [_divide(blobs, division, Share(proportions, rank)) for rank in range(len(nodes))]
    every = {cut for cuts, _ in shares for cut in cuts.values()}
    hashes = await disk.run(transfers.slice_hashes.recall, weights, every)
    unknown: set[Cut] = set()
    for node, (cuts, _) in zip(nodes, shares, strict=True):
        if new := {*cuts.values()} - hashes.keys():
            whole = await transfers.held_by(node, weights)
            if not all(cut.blob in whole for cut in cuts.values()):
                unknown |= new
    if unknown:
        hashes |= await _hash(transfers, weights, unknown, progress)
    return [
        Portion({name: (cut, hashes[cut]) for name, cut in cuts.items() if cut in hashes}, unneeded)
        for cuts, unneeded in shares
    ]


def _divide(
    blobs: Sequence[Blob], division: Division, share: Share
) -> tuple[dict[str, Cut], frozenset[str]]:
    """By name, the blobs of which it needs a slice, and those of which it needs nothing."""
    cuts, unneeded = {}, set()
    for blob in (blob for blob in blobs if not division.needs_whole(blob.name, share)):
        slicing = division.sliced.get(blob.name)
        if not (slicing and (own := share.of(slicing.units))):
            unneeded.add(blob.name)
        elif len(own) < slicing.units:
            cuts[blob.name] = cut = Cut(blob.sha256, slicing, own.start, own.stop)
            if not cut.fits(blob):
                raise MeshError(f"The backend's {slicing} does not divide {blob.name}.")
    return cuts, frozenset(unneeded)


async def _hash(
    transfers: Transfers, weights: Weights, cuts: set[Cut], progress: Progress
) -> dict[Cut, str]:
    """From the blobs that are here. For the rest it asks a peer, or else fetches them."""
    library, hashes = transfers.library, transfers.slice_hashes
    found = await disk.run_long(partial(hashes.compute, weights, cuts), progress)
    lacking = {cut.blob for cut in cuts - found.keys()}
    blobs = {blob.sha256: blob for blob in weights.manifest.blobs if blob.sha256 in lacking}
    done, total = 0, sum(blob.size for blob in blobs.values())

    def note(*_: object) -> None:
        progress(f"Hashing the shares of {weights.model} with a peer", done, total)

    for batch in _batches(blobs.values()):
        note()
        names = {blob.sha256 for blob in batch}
        wanted = {cut for cut in cuts if cut.blob in names}
        if vouched := await transfers.vouched(weights, wanted):
            await disk.run(hashes.remember, weights, vouched)
            found |= vouched
        rest = wanted - found.keys()
        needed = [blobs[sha256] for sha256 in sorted({cut.blob for cut in rest})]
        async with disk.within(library.using(needed)):
            await transfers.fetch(weights, needed, note)
            found |= await disk.run_long(partial(hashes.compute, weights, rest), note)
        for cut in rest - found.keys():
            raise MeshError(f"This node's copy of {blobs[cut.blob].name} is damaged.")
        done += sum(blob.size for blob in batch)
    return found


def _batches(blobs: Collection[Blob]) -> Iterator[list[Blob]]:
    batch: list[Blob] = []
    for blob in blobs:
        if batch and sum(each.size for each in batch) + blob.size > BATCH:
            yield batch
            batch = []
        batch.append(blob)
    if batch:
        yield batch
