"""Weights from peers: from any that has them, resumable, and checked by hash."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import anyio
import structlog
from msgspec import Struct

from stagemesh.backend import Blob, Manifest, Progress
from stagemesh.errors import LinkError, MeshError
from stagemesh.runtime import disk
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.runtime.weights.library import Library, Weights
from stagemesh.runtime.weights.records import Learnt
from stagemesh.status import ModelStatus
from stagemesh.transport import Link

PURPOSE = "weights"
PIECE = 1 << 20
PIECE_SECONDS = 60.0

log = structlog.get_logger()


class Ask(Struct, frozen=True):
    manifest: str
    """Its hash."""
    blobs: list[tuple[str, int]] = []
    """Each blob's hash, and the offset to start from."""
    doubt: bool = False
    """The model has misbehaved, so its blobs should be checked."""


class Holdings(Struct, frozen=True):
    """The first answer on a link. The blobs' bytes follow each later `Ask`."""

    manifest: Manifest | None
    blobs: frozenset[str] = frozenset()


class Transfers:
    def __init__(self, library: Library, mesh: MeshView) -> None:
        self.library = library
        self.doubts = Wakeup()
        """Some blobs of this node's are to be checked."""
        self._mesh = mesh
        self._fetching = defaultdict[str | None, anyio.Lock](anyio.Lock)

    async def doubt(self, blobs: Sequence[Blob]) -> None:
        await disk.run(self.library.doubt, blobs)
        self.doubts.notify()

    async def give(self, link: Link) -> None:
        """Only the blobs of a model that the mesh is serving can be asked for."""
        channel = Channel[Ask](link, Ask)
        first = await channel.receive()
        served = (model for advert in self._mesh.adverts().values() for model in advert.served)
        known = (self.library.known.get((first.manifest, model)) for model in served)
        manifest = next((weights.manifest for weights in known if weights), None)
        blobs = manifest.blobs if manifest else ()
        if first.doubt:
            await self.doubt(blobs)
        located = await disk.run(self.library.located, blobs, abandon=True)
        held = {blob.sha256: blob for blob in blobs if blob.sha256 in located}
        await channel.send(Holdings(manifest, frozenset(held)))
        while True:
            for sha256, offset in (await channel.receive()).blobs:
                if sha256 not in held or offset < 0:
                    raise LinkError(f"node {link.peer[:8]} asked for a blob that was not offered")
                try:
                    async with disk.within(self._opened(held[sha256], offset)) as file:
                        for left in range(held[sha256].size - offset, 0, -PIECE):
                            await link.send(await disk.run(file.read, min(PIECE, left)))
                except OSError as error:
                    log.warning("weights cannot be read", reason=str(error))
                    return

    @contextmanager
    def _opened(self, blob: Blob, offset: int) -> Iterator[BinaryIO]:
        """It is found anew, since its file may have been replaced while others were being sent."""
        if not (extent := self.library.located([blob]).get(blob.sha256)):
            raise FileNotFoundError(f"{blob.name} has gone")
        with Path(extent.path).open("rb") as file:
            file.seek(extent.offset + offset)
            yield file

    async def holdings(self, peer: str, manifest: str, doubt: bool = False) -> Holdings:
        try:
            async with aclosing(await self._mesh.connect(peer, PURPOSE)) as link:
                return await _ask(link, manifest, doubt)
        except LinkError:
            return Holdings(None)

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

    async def fetch(
        self,
        weights: Weights,
        blobs: Sequence[Blob],
        progress: Progress,
        first: str = "",
        reserve: int = 0,
    ) -> None:
        """Get those of the blobs that are not here, from the peer `first` or else the nearest."""
        library, sha256 = self.library, weights.sha256
        if not await self.missing(blobs, progress):
            return
        if not sha256:
            raise MeshError(f"The files of {weights.model} have changed or gone.")
        async with self._fetching[sha256]:
            missing = await disk.run(library.missing, blobs)
            await disk.run(library.make_room, missing, blobs, reserve)
            await disk.run(library.store.learnt.put, Learnt(weights.model, weights.manifest))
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
        blobs = [blob for blob in missing if blob.sha256 in offered]
        # All are asked for at once, so that a long link costs one round trip and not one for each.
        wanted = await disk.run(lambda: [(blob.sha256, store.received(blob)) for blob in blobs])
        await Channel[Ask](link, Ask).send(Ask(manifest, wanted))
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
            left -= blob.size


async def _ask(link: Link, manifest: str, doubt: bool = False) -> Holdings:
    channel = Channel[Holdings](link, Holdings)
    await channel.send(Ask(manifest, doubt=doubt))
    return await channel.receive()
