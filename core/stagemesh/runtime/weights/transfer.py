"""Weights from peers: from any that has them, resumable, and checked by hash."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Annotated

import anyio
import structlog
from msgspec import Meta, Struct

from stagemesh.backend import Blob, Manifest, Progress
from stagemesh.callers import Role
from stagemesh.errors import LinkError, MeshError
from stagemesh.runtime import disk
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.runtime.weights.hashing import pieces
from stagemesh.runtime.weights.library import Library, Weights
from stagemesh.runtime.weights.slice_hashes import SliceHashes
from stagemesh.runtime.weights.slices import Cut, Slice
from stagemesh.sharing import MAX_SHARES
from stagemesh.status import ModelStatus
from stagemesh.system import crowds_out
from stagemesh.transport import Link

PURPOSE = "weights"
PIECE = 1 << 20
PIECE_SECONDS = 60.0

_Hash = Annotated[str, Meta(pattern=r"^([0-9a-f]{64})?\Z")]
_MOST_CUTS = 8 * MAX_SHARES
"""Of one blob, to be hashed at once. Equal tensors are one blob, and may divide differently."""

log = structlog.get_logger()


class Ask(Struct, frozen=True):
    manifest: str
    """Its hash."""
    blobs: list[tuple[str, int]] = []
    """Each blob's hash, and the offset to start from."""
    doubt: bool = False
    """The model has misbehaved, so its blobs should be checked."""
    cuts: dict[str, Cut] = {}
    """By hash, those of `blobs` that are to be cut from a whole one."""
    hashes: list[Cut] = []
    """Slices whose hashes are wanted. A list of them is sent first, with "" for one unknown."""


class Holdings(Struct, frozen=True):
    """The first answer on a link. The blobs' bytes follow each later `Ask`."""

    manifest: Manifest | None
    blobs: frozenset[str] = frozenset()


class Transfers:
    def __init__(self, library: Library, mesh: MeshView) -> None:
        self.library = library
        self.slice_hashes = SliceHashes(library)
        self.doubts = Wakeup()
        """Some blobs of this node's are to be checked."""
        self._mesh = mesh
        self._fetching = defaultdict[str | None, anyio.Lock](anyio.Lock)
        self._ahead: anyio.CancelScope | None = None

    async def doubt(self, manifest: Manifest) -> None:
        await disk.run(self.library.doubt, self.library.blobs_of(manifest))
        self.doubts.notify()

    async def give(self, link: Link) -> None:
        """Only the blobs of a model that the mesh is serving can be asked for, and their slices."""
        channel = Channel[Ask](link, Ask)
        first = await channel.receive()
        served = (model for advert in self._mesh.adverts().values() for model in advert.served)
        known = (self.library.known.get((first.manifest, model)) for model in served)
        weights = next(filter(None, known), None)
        blobs = self.library.blobs_of(weights.manifest) if weights else ()
        asker = self._mesh.standing(link.peer)
        if weights and first.doubt and asker and asker.role is Role.OWNER:
            await self.doubt(weights.manifest)
        located = await disk.run(self.library.located, blobs, abandon=True)
        held = {blob.sha256: blob for blob in blobs if blob.sha256 in located}
        await channel.send(Holdings(weights.manifest if weights else None, frozenset(held)))
        while True:
            _check(link, ask := await channel.receive(), held)
            if weights and ask.hashes:
                await channel.send(await self._vouch(weights, ask.hashes))
            for sha256, offset in ask.blobs:
                cut = ask.cuts.get(sha256)
                blob = held[cut.blob if cut else sha256]
                try:
                    await self._send(
                        link, blob, cut.ranges() if cut else [range(blob.size)], offset
                    )
                except OSError as error:
                    log.warning("weights cannot be read", reason=str(error))
                    return

    async def _vouch(self, weights: Weights, cuts: Sequence[Cut]) -> list[str]:
        found = await disk.run(self.slice_hashes.recall, weights, cuts)
        compute = partial(self.slice_hashes.compute, weights, {*cuts} - found.keys())
        found |= await disk.run_long(compute, lambda *_: None)
        return [found.get(cut, "") for cut in cuts]

    async def _send(self, link: Link, blob: Blob, ranges: Iterable[range], offset: int) -> None:
        """It is found anew, since its file may have been replaced while others were being sent."""
        if not (extent := (await disk.run(self.library.located, [blob])).get(blob.sha256)):
            raise FileNotFoundError(f"{blob.name} has gone")
        async with disk.within(closing(pieces(extent, ranges, PIECE, offset))) as read:
            while piece := await disk.run(lambda: next(read, b"")):
                await link.send(piece)

    async def holdings(self, peer: str, manifest: str, doubt: bool = False) -> Holdings:
        try:
            async with aclosing(await self._mesh.connect(peer, PURPOSE)) as link:
                return await _ask(link, manifest, doubt)
        except LinkError:
            return Holdings(None)

    async def held_by(self, node: str, weights: Weights) -> Collection[str]:
        """The hashes of the blobs that a node says it has. It may be this one."""
        if node == self._mesh.id:
            return await disk.run(self.library.located, weights.manifest.blobs, abandon=True)
        if (member := self._mesh.members().get(node)) and weights.sha256 in member[1].holds:
            return (await self.holdings(node, weights.sha256 or "")).blobs
        return ()

    async def vouched(self, weights: Weights, cuts: Collection[Cut]) -> dict[Cut, str]:
        """Slices' hashes, from peers that could head the model too. Their word is taken."""
        found: dict[Cut, str] = {}
        sha256 = weights.sha256 or ""
        for peer, advert in sorted(self._mesh.members().values(), key=lambda m: m[0].rtt):
            if len(found) < len(cuts) and weights.model in advert.served and sha256 in advert.holds:
                with suppress(LinkError), anyio.move_on_after(PIECE_SECONDS):
                    async with aclosing(await self._mesh.connect(peer.id, PURPOSE)) as link:
                        found |= await _hashes(link, sha256, [c for c in cuts if c not in found])
        return found

    async def learn(self, status: ModelStatus) -> Weights | None:
        """The weights that a peer is serving, if it can say."""
        key = status.manifest_sha256, status.id
        known = self.library.known
        if key not in known and (got := await self.holdings(status.head_id, key[0])).manifest:
            self.library.know(status.id, got.manifest)
        return known.get(key)

    async def missing(self, blobs: Sequence[Blob], progress: Progress) -> list[Blob]:
        """Those that are not here, or are damaged."""
        await disk.run_long(partial(self.library.check, blobs), progress)
        return await disk.run(self.library.missing, blobs, abandon=True)

    async def fetch_ahead(
        self, weights: Weights, blobs: Sequence[Blob], progress: Progress, reserve: int
    ) -> None:
        """For blobs that nobody needs yet, one lot at a time. Any other fetch goes first."""
        while True:
            with anyio.CancelScope() as self._ahead:
                return await self.fetch(weights, blobs, progress, reserve=reserve)

    async def fetch(
        self,
        weights: Weights,
        blobs: Sequence[Blob],
        progress: Progress,
        first: str = "",
        reserve: int | None = None,
    ) -> None:
        """Get those of the blobs that are not here, from the peer `first` or else the nearest."""
        library, sha256 = self.library, weights.sha256
        if not await self.missing(blobs, progress):
            if any(isinstance(blob, Slice) for blob in blobs):  # it may have forgotten whose
                await disk.run(library.learn, weights, blobs)
            return
        if not sha256:
            raise MeshError(f"The files of {weights.model} have changed or gone.")
        if self._ahead and reserve is None:
            self._ahead.cancel()
        async with self._fetching[sha256]:
            missing = await disk.run(library.missing, blobs)
            await disk.run(library.make_room, missing, blobs, reserve or 0)
            await disk.run(library.learn, weights, blobs)
            total, cause = sum(blob.size for blob in missing), "no member has them"

            def note(left: int) -> None:
                progress(f"Fetching {weights.model} from a peer", total - left, total)

            members = sorted(
                self._mesh.members().values(), key=lambda m: (m[0].id != first, m[0].rtt)
            )
            for peer, advert in members:
                if missing and (peer.id == first or sha256 in advert.holds):
                    try:
                        async with aclosing(await self._mesh.connect(peer.id, PURPOSE)) as link:
                            await self._receive(link, sha256, missing, note)
                    except (MeshError, OSError) as error:
                        cause = f"from {peer.name}: {error}"
                    missing = await disk.run(library.missing, missing)
        if missing:
            raise MeshError(f"{len(missing)} blobs of {weights.model} did not arrive ({cause})")

    async def _receive(
        self, link: Link, manifest: str, missing: Sequence[Blob], note: Callable[[int], None]
    ) -> None:
        store, left = self.library.store, sum(blob.size for blob in missing)
        offered = (await _ask(link, manifest)).blobs
        slices = (b for b in missing if isinstance(b, Slice) and b.sha256 not in offered)
        cuts = {each.sha256: each.cut for each in slices if each.cut.blob in offered}
        blobs = [blob for blob in missing if blob.sha256 in offered or blob.sha256 in cuts]
        # All are asked for at once, so that a long link costs one round trip and not one for each.
        wanted = await disk.run(lambda: [(blob.sha256, store.received(blob)) for blob in blobs])
        await Channel[Ask](link, Ask).send(Ask(manifest, wanted, cuts=cuts))
        passing = await disk.run(crowds_out, left)
        for blob, (_, offset) in zip(blobs, wanted, strict=True):
            async with disk.within(store.receive(blob)) as receiver:
                if receiver.offset != offset:
                    raise MeshError(f"another process is writing {blob.name}")
                while receiver.offset < blob.size:
                    piece = b""
                    with anyio.move_on_after(PIECE_SECONDS):
                        piece = await link.receive()
                    if not piece:
                        raise LinkError(f"the rest of {blob.name} did not come")
                    await disk.run(receiver.write, piece)
                    note(left - receiver.offset)
                if passing:
                    await disk.run(receiver.uncache)
            left -= blob.size


async def _hashes(link: Link, manifest: str, cuts: Iterable[Cut]) -> dict[Cut, str]:
    offered = (await _ask(link, manifest)).blobs
    if not (asked := [cut for cut in cuts if cut.blob in offered]):
        return {}
    channel = Channel[list[_Hash]](link, list[_Hash])
    await channel.send(Ask(manifest, hashes=asked))
    if len(hashes := await channel.receive()) != len(asked):
        raise LinkError(f"node {link.peer[:8]} sent {len(hashes)} hashes for {len(asked)} slices")
    return {cut: sha256 for cut, sha256 in zip(asked, hashes, strict=True) if sha256}


def _check(link: Link, ask: Ask, held: Mapping[str, Blob]) -> None:
    cuts = (*ask.cuts.values(), *ask.hashes)
    if not (
        all(cut.blob in held and cut.fits(held[cut.blob]) for cut in cuts)
        and all((key in held or key in ask.cuts) and offset >= 0 for key, offset in ask.blobs)
    ):
        raise LinkError(f"node {link.peer[:8]} asked for a blob that was not offered")
    if max(Counter(cut.blob for cut in ask.hashes).values(), default=0) > _MOST_CUTS:
        raise LinkError(f"node {link.peer[:8]} asked for too many slices of one blob")


async def _ask(link: Link, manifest: str, doubt: bool = False) -> Holdings:
    channel = Channel[Holdings](link, Holdings)
    await channel.send(Ask(manifest, doubt=doubt))
    return await channel.receive()
