"""Gets a stage its weights, and ends it if they turn out to be damaged, even while it is idle."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio

from stagemesh.backend import Blob, Manifest, Model, Progress
from stagemesh.errors import StageError
from stagemesh.runtime import disk
from stagemesh.runtime.weights.slices import Portion, Slice
from stagemesh.runtime.weights.stamps import WatchedFile
from stagemesh.runtime.weights.store import NoRoomError
from stagemesh.runtime.weights.transfer import Transfers

IDLE_SECONDS = 10.0


@asynccontextmanager
async def guarded(
    transfers: Transfers,
    model: str,
    manifest: Manifest,
    layers: range,
    portion: Portion,
    progress: Progress,
    head: str = "",
) -> AsyncIterator["Guard"]:
    """Fetches what this node lacks of its portion. None of that is evicted until the block ends."""
    library, least = transfers.library, portion.select(manifest.needed(layers))
    weights = library.know(model, manifest)

    async def take(blobs: list[Blob]) -> AsyncExitStack:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(disk.within(library.using(blobs)))
            await transfers.fetch(weights, blobs, progress, head)
            return stack.pop_all()

    blobs = await _nearest(transfers, least, progress)
    try:
        taken = await take(blobs)
    except NoRoomError:  # whole blobs from an earlier topology may take what the slices need
        own = await disk.run(library.in_sources, [*least])
        earlier, blobs = blobs, [b if b.sha256 in own else part for b, part in least.items()]
        if blobs == earlier:
            raise
        taken = await take(blobs)
    async with taken:
        yield await disk.run(Guard, transfers, manifest, blobs)


async def _nearest(
    transfers: Transfers, least: Mapping[Blob, Blob], progress: Progress
) -> list[Blob]:
    """A blob that is here whole stands in for a slice that is not here."""
    if not (slices := {b: part for b, part in least.items() if isinstance(part, Slice)}):
        return [*least]
    absent = {each.sha256 for each in await transfers.missing([*slices.values()], progress)}
    whole = [blob for blob, part in slices.items() if part.sha256 in absent]
    here = {b.sha256 for b in whole} - {b.sha256 for b in await transfers.missing(whole, progress)}
    return [blob if blob.sha256 in here else part for blob, part in least.items()]


class Guard:
    """All but `run` blocks."""

    def __init__(self, transfers: Transfers, manifest: Manifest, blobs: Sequence[Blob]) -> None:
        self._library = transfers.library
        self._doubts, self._heard = transfers.doubts, transfers.doubts.count
        self._blobs = blobs
        self.failed = False
        """If so, what the stage has computed is not to be trusted."""
        found = self._library.located(blobs)
        for blob in (blob for blob in blobs if blob.sha256 not in found):
            raise StageError(f"its copy of {blob.name} has gone")
        self.model = Model(
            manifest,
            {b.sha256: found[b.sha256] for b in blobs if not isinstance(b, Slice)},
            slices={b.name: found[b.sha256] for b in blobs if isinstance(b, Slice)},
        )
        try:
            self._files = [WatchedFile(path) for path in sorted({e.path for e in found.values()})]
        except OSError as error:
            raise StageError(f"{error.filename}: {error.strerror}") from error

    def loaded(self) -> None:
        """A backend opens files by their paths, and may take minutes over it."""
        for file in self._files:
            if file.written or file.where() != file.path:
                raise StageError(f"{file.path} changed while it was being read")

    async def run(self) -> None:
        """Weights that are only in doubt are checked while the stage goes on."""
        doubts, heard = self._doubts, self._heard
        while True:
            if heard == doubts.count:
                with anyio.move_on_after(IDLE_SECONDS):
                    await doubts.wait()
            doubted, heard = heard != doubts.count, doubts.count
            await disk.run_long(partial(self._look, doubted), lambda *_: None)

    def _look(self, doubted: bool, progress: Progress) -> None:
        for file in self._files:
            if file.written:
                self.failed = True
                raise StageError(f"{file.path} was written to while it was in use")
        touched = [file for file in self._files if file.touched]
        for file in touched:
            file.accept()
        if touched or doubted:
            self._library.check(self._blobs, progress)
            if missing := self._library.missing(self._blobs):
                self.failed = True
                raise StageError(f"its copy of {missing[0].name} is damaged")
