"""Files that appear in the store whole or not at all, whoever else is writing there."""

import errno
import fcntl
import hashlib
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedRandom
from pathlib import Path

from stagemesh.errors import UsageError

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

    def sweep(self) -> None:
        ours = (
            f"{name}.{end}" for name in (NAMED, HASHED, "version") for end in ("part", "resume")
        )
        for path in (path for pattern in ours for path in self.folder.glob(pattern)):
            with suppress(BlockingIOError), _locked(path, wait=False):
                if path.suffix != ".resume" or path.stat().st_mtime < time.time() - RESUME_SECONDS:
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
        path = self.folder / (target.name + (".resume" if resume else ".part"))
        try:
            with ExitStack() as stack:
                try:
                    file = stack.enter_context(_locked(path, wait=wait))
                except BlockingIOError:
                    path, resume = self.folder / f"{secrets.token_hex(32)}.part", False
                    file = stack.enter_context(_locked(path, wait=True))
                if not resume:
                    file.truncate()
                try:
                    yield path, file
                    file.flush()
                    os.fsync(file.fileno())
                except BaseException as error:
                    if not resume or _is_full(error):
                        path.unlink(missing_ok=True)
                    raise
                if target.exists() and not path.stat().st_size:
                    path.unlink()
                else:
                    publish(path, target)
        except OSError as error:
            if not _is_full(error):
                raise
            raise StoreFullError(
                f"The model store {self.folder.parent} cannot grow: {error.strerror}. "
                "Free some space, or name another folder with --cache-dir."
            ) from error


def file_name(key: str) -> str:
    """Unique by its hash, and recognizable by its end. It is never as long as a blob's name."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", key)[-44:]
    return f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}-{readable}"


@contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[BufferedRandom]:
    while True:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                current = False
            # Otherwise the previous holder has published or removed the file that we locked.
            if current:
                yield file
                return


def _is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
