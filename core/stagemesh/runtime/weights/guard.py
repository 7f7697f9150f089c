"""Ends a stage whose weights turn out to be damaged, even while it has no frames."""

from collections.abc import Sequence
from functools import partial

import anyio

from stagemesh.backend import Blob, Model, Progress
from stagemesh.errors import StageError
from stagemesh.runtime import disk
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.runtime.weights.library import Library
from stagemesh.runtime.weights.records import paths_of
from stagemesh.runtime.weights.stamps import WatchedFile

IDLE_SECONDS = 10.0


class Guard:
    """All but `run` blocks."""

    def __init__(self, library: Library, blobs: Sequence[Blob], model: Model) -> None:
        self._library = library
        self._blobs = blobs
        self.failed = False
        """If so, what the stage has computed is not to be trusted."""
        try:
            self._files = [WatchedFile(str(path)) for path in paths_of(model)]
        except OSError as error:
            raise StageError(f"{error.filename}: {error.strerror}") from error

    def loaded(self) -> None:
        """A backend opens files by their paths, and may take minutes over it."""
        for file in self._files:
            if file.written or file.where() != file.path:
                raise StageError(f"{file.path} changed while it was being read")

    async def run(self, doubts: Wakeup, heard: int) -> None:
        """Weights that are only in doubt are checked while the stage goes on."""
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
