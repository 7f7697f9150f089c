"""A model as it lies in the files that were resolved on this node. All of it blocks."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from stagemesh.backend import Blob, Extent, Model, Progress
from stagemesh.errors import UsageError
from stagemesh.runtime.weights.hashing import CHECKING, digests, true_hashes, with_hashes
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import Stamp, WatchedFile, stamp


class Source:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.hashing = threading.Lock()
        self.doubted: set[str] = set()
        """Files to check, whatever their stamps say."""
        self.damaged: dict[str, Stamp | None] = {}
        """The files that have failed a check, with their stamps then."""
        try:
            self.files = {str(path): WatchedFile(str(path)) for path in paths_of(record.model)}
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}.") from error
        self._extents = dict(record.model.extents)
        """By hash and by stand-in, since a stage that was loaded before the hashing goes on."""

    def __contains__(self, blob: Blob) -> bool:
        return blob.sha256 in self._extents

    @property
    def whole(self) -> bool:
        return self.extents().keys() >= self.record.model.extents.keys()

    @property
    def suspect(self) -> list[WatchedFile]:
        """The files that may have changed."""
        files = self.files.values()
        return [file for file in files if file.path in self.doubted or file.written or file.touched]

    def give_up_touched(self) -> None:
        """With no hashes, nothing can vouch for a file that is in its place with another stamp."""
        for path in self.record.changed():
            if not self.record.model.manifest.hashed and self.files[path].where() == path:
                self.give_up(path)

    def give_up(self, path: str) -> None:
        self._extents = {key: e for key, e in self._extents.items() if e.path != path}

    @contextmanager
    def pinned(self) -> Iterator[None]:
        with ExitStack() as stack:
            for file in self.files.values():
                stack.enter_context(file.pinned())
            yield

    def extents(self) -> dict[str, Extent]:
        """Where the blobs can be read now. None lies in a file that has been written to since."""
        paths = {path: not file.written and file.where() for path, file in self.files.items()}
        return {
            key: Extent(path, extent.offset)
            for key, extent in self._extents.items()
            if (path := paths[extent.path])
        }

    def hash(self, progress: Progress) -> bool:
        """Give the record its true hashes, unless the weights have changed or gone."""
        model = self.record.model
        with self.pinned():
            if not self.whole:
                return False
            extents = self.extents()
            try:
                hashes = true_hashes(Model(model.manifest, extents), progress)
            except UsageError:
                hashes = {}
            if self.extents() != extents:  # a file that was only replaced can still be read
                return self.hash(progress)
        if hashes:
            self.record = replace(self.record, model=with_hashes(model, hashes))
            self._extents = {**self._extents, **self.record.model.extents}
        return bool(hashes)

    def check(self, progress: Progress) -> list[str]:
        """Read the files that may have changed, give up their bad blobs, and name those files."""
        failed = []
        for file in self.suspect:
            with file.checking():
                bad = self._bad_extents(file, progress)
            self.doubted.discard(file.path)
            if bad:
                self._extents = {key: e for key, e in self._extents.items() if e not in bad}
                self.damaged[file.path] = stamp(file.path)
                failed.append(file.path)
        return failed

    def _bad_extents(self, file: WatchedFile, progress: Progress) -> set[Extent]:
        manifest, where = self.record.model.manifest, file.where() or ""
        held = [(blob, self._extents[blob.sha256]) for blob in manifest.blobs if blob in self]
        parts = [(blob, extent) for blob, extent in held if extent.path == file.path]
        if not manifest.hashed:
            return {extent for _, extent in parts if file.written}
        reachable = [(blob, Extent(where, extent.offset)) for blob, extent in parts]
        found = digests(reachable, CHECKING, progress)
        return {extent for blob, extent in parts if found[blob.sha256] != blob.sha256}
