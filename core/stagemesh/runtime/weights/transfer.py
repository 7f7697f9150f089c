"""Weights from peers: from any that has them, resumable, and checked by hash."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import structlog
from anyio import to_thread
from msgspec import Struct

from stagemesh.backend import Blob, Manifest, Progress
from stagemesh.errors import LinkError, MeshError
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights.library import Library, Weights
from stagemesh.runtime.weights.records import Learnt
from stagemesh.status import ModelStatus
from stagemesh.transport import Link

PURPOSE = "weights"
PIECE = 1 << 20
PIECE_SECONDS = 60.0

T = TypeVar("T")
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
        self._mesh = mesh

    async def give(self, served: frozenset[str], link: Link) -> None:
        """Only the blobs of a model that the mesh is serving can be asked for."""
        channel = Channel[Ask](link, Ask)
        first = await channel.receive()
        weights = self.library.known.get(first.manifest)
        manifest = weights.manifest if weights and weights.model in served else None
        blobs = manifest.blobs if manifest else ()
        if first.doubt:
            self.library.doubt(blobs)
        located = self.library.located(blobs)
        held = {blob.sha256: blob for blob in blobs if blob.sha256 in located}
        await channel.send(Holdings(manifest, frozenset(held)))
        while True:
            for sha256, offset in (await channel.receive()).blobs:
                if sha256 not in held or offset < 0:
                    raise LinkError(f"node {link.peer[:8]} asked for a blob that was not offered")
                if not await self._send(held[sha256], offset, link):
                    return

    async def _send(self, blob: Blob, offset: int, link: Link) -> bool:
        """It is found anew, since its file may have been replaced while others were being sent."""
        if not (extent := self.library.located([blob]).get(blob.sha256)):
            return False
        try:
            with Path(extent.path).open("rb") as file:  # noqa: ASYNC230
                file.seek(extent.offset + offset)
                for start in range(offset, blob.size, PIECE):
                    size = min(PIECE, blob.size - start)
                    await link.send(await _on_disk(blob.size, partial(file.read, size)))
        except OSError as error:
            log.warning("weights cannot be read", path=extent.path, reason=error.strerror)
            return False
        return True

    async def holdings(self, peer: str, manifest: str, doubt: bool = False) -> Holdings:
        try:
            async with aclosing(await self._mesh.connect(peer, PURPOSE)) as link:
                return await _ask(link, manifest, doubt)
        except LinkError:
            return Holdings(None)

    async def learn(self, head: str, status: ModelStatus) -> Weights | None:
        """The weights that a peer is serving, if it can say."""
        sha256 = status.manifest_sha256
        if sha256 not in self.library.known and (got := await self.holdings(head, sha256)).manifest:
            self.library.know(status.id, got.manifest)
        return self.library.known.get(sha256)

    async def fetch(
        self, weights: Weights, blobs: Sequence[Blob], progress: Progress, first: str = ""
    ) -> None:
        """Get those of the blobs that are not here, from the peer `first` or else the nearest."""
        library = self.library
        await library.check(blobs, progress)
        if not library.missing(blobs):
            return
        async with weights.fetching:
            missing = library.missing(blobs)
            in_use = {*library.in_use, *(blob.sha256 for blob in blobs)}
            library.store.make_room(missing, in_use)
            if weights.sha256:
                library.store.learnt.put(Learnt(weights.model, weights.manifest))
            total, cause = sum(blob.size for blob in missing), "no member has them"
            members = sorted(
                self._mesh.members().values(), key=lambda m: (m[0].id != first, m[0].rtt)
            )
            for peer, advert in members:
                if missing and (peer.id == first or weights.sha256 in advert.holds):
                    try:
                        async with aclosing(await self._mesh.connect(peer.id, PURPOSE)) as link:
                            await self._receive(link, weights, missing, total, progress)
                    except (MeshError, OSError) as error:
                        cause = f"from {peer.name}: {error}"
                    missing = library.missing(missing)
        if missing:
            raise MeshError(f"{len(missing)} blobs of {weights.model} did not arrive ({cause})")

    async def _receive(
        self, link: Link, weights: Weights, missing: Sequence[Blob], total: int, progress: Progress
    ) -> None:
        store, channel = self.library.store, Channel[Ask](link, Ask)
        done = total - sum(blob.size for blob in missing)
        offered = (await _ask(link, weights.sha256)).blobs
        blobs = [blob for blob in missing if blob.sha256 in offered]
        # All are asked for at once, so that a long link costs one round trip and not one for each.
        offsets = [store.received(blob) for blob in blobs]
        wanted = [(blob.sha256, offset) for blob, offset in zip(blobs, offsets, strict=True)]
        await channel.send(Ask(weights.sha256, wanted))
        for blob, offset in zip(blobs, offsets, strict=True):
            with ExitStack() as stack:
                receiver = await _on_disk(offset, partial(stack.enter_context, store.receive(blob)))
                if receiver.offset != offset:
                    raise MeshError(f"another process is writing {blob.name}")
                while receiver.offset < blob.size:
                    piece = b""
                    with anyio.move_on_after(PIECE_SECONDS):
                        piece = await link.receive()
                    if not piece:
                        raise LinkError(f"the rest of {blob.name} did not come")
                    receiver.write(piece)
                    progress(f"Fetching {weights.model} from a peer", done + receiver.offset, total)
                    await anyio.lowlevel.checkpoint()
                await _on_disk(blob.size, stack.close)
            done += blob.size


async def _ask(link: Link, manifest: str, doubt: bool = False) -> Holdings:
    channel = Channel[Holdings](link, Holdings)
    await channel.send(Ask(manifest, doubt=doubt))
    return await channel.receive()


async def _on_disk(size: int, work: Callable[[], T]) -> T:
    """Reading, hashing or syncing a large blob can take seconds, in which heartbeats must go on."""
    return await to_thread.run_sync(work) if size > 1 << 20 else work()
