"""The store's files while they are being written, and the names that it gives them."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedRandom
from pathlib import Path

from stagemesh.errors import UsageError
from stagemesh.runtime.writing import is_full, locked, writing

RESUME_SECONDS = 7 * 24 * 3600
"""How long an interrupted download or transfer is kept, to be continued."""

NAMED, HASHED = "[0-9a-f]" * 16 + "-*", "[0-9a-f]" * 64
"""The names that the store gives its files. A user's folder may hold others, which it leaves."""


class StoreFullError(UsageError):
    pass


class Unfinished:
    """Files being written, each locked by its writer and renamed once it is whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def sweep(
        self, seconds: float = RESUME_SECONDS, names: Sequence[str] = (NAMED, HASHED, "version")
    ) -> None:
        ours = (f"{name}.{end}" for name in names for end in ("part", "resume"))
        for path in (path for pattern in ours for path in self.folder.glob(pattern)):
            with suppress(BlockingIOError), locked(path, wait=False):
                if path.suffix != ".resume" or path.stat().st_mtime <= time.time() - seconds:
                    path.unlink()

    @contextmanager
    def writing(
        self,
        target: Path,
        *,
        resume: bool = False,
        wait: bool = True,
        publish: Callable[[Path, Path], object] = Path.replace,
    ) -> Iterator[tuple[Path, BufferedRandom]]:
        """A file that becomes `target` once the block has ended well."""
        try:
            with writing(
                target, self.folder, mode=0o666, resume=resume, wait=wait, publish=publish
            ) as opened:
                yield opened
        except OSError as error:
            if not is_full(error):
                raise
            raise StoreFullError(
                f"The model store {self.folder.parent} cannot grow: {error.strerror}. "
                "Free some space, or name another folder with --cache-dir."
            ) from error


def file_name(key: str) -> str:
    """Unique by its hash, and recognizable by its end. It is never as long as a blob's name."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", key)[-44:]
    return f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}-{readable}"
