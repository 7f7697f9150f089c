"""Ends a stage whose weights change under it."""

from collections.abc import Sequence

import anyio

from stagemesh.backend import Blob, Model
from stagemesh.errors import StageError
from stagemesh.runtime.weights.library import Library
from stagemesh.runtime.weights.records import paths_of
from stagemesh.runtime.weights.stamps import WatchedFile

IDLE_SECONDS = 10.0
SECONDS_A_FILE = 0.005
"""Between looks at the files while there are frames. A head has a few, and a worker hundreds."""


class Guard:
    def __init__(self, library: Library, blobs: Sequence[Blob], model: Model) -> None:
        self._library = library
        self._blobs = blobs
        self._doubts = library.doubts.count
        self._next = 0.0
        self.failed = False
        """If so, what the stage has computed is not to be trusted."""
        try:
            self._files = [WatchedFile(str(path)) for path in paths_of(model)]
        except OSError as error:
            raise StageError(f"{error.filename}: {error.strerror}") from error

    def loaded(self) -> None:
        """A backend opens files by their paths, and may take minutes over it."""
        for file in self._files:
            if file.where() != file.path:
                raise StageError(f"{file.path} was replaced while it was being read")
        self._look()

    def before_frame(self, now: float) -> None:
        if now >= self._next:
            self._next = now + SECONDS_A_FILE * len(self._files)
            self._look()

    async def run(self) -> None:
        """Weights that are only in doubt are checked while the stage goes on."""
        library = self._library
        while True:
            if self._doubts == library.doubts.count:
                with anyio.move_on_after(IDLE_SECONDS):
                    await library.doubts.wait()
            self._look()
            touched = [file for file in self._files if file.touched]
            if touched or self._doubts != library.doubts.count:
                self._doubts = library.doubts.count
                for file in touched:
                    file.accept()
                await library.check(self._blobs, lambda *_: None)
                if missing := library.missing(self._blobs):
                    self.failed = True
                    raise StageError(f"its copy of {missing[0].name} is damaged")

    def _look(self) -> None:
        for file in self._files:
            if file.written:
                self.failed = True
                raise StageError(f"{file.path} was written to while it was in use")
