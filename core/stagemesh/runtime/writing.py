"""Files that appear whole or not at all, whoever else is writing them. All of it blocks."""

import errno
import fcntl
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedRandom
from pathlib import Path

PART, RESUME = ".part", ".resume"


@contextmanager
def writing(
    target: Path,
    folder: Path | None = None,
    *,
    mode: int = 0o600,
    resume: bool = False,
    wait: bool = True,
    publish: Callable[[Path, Path], object] = Path.replace,
) -> Iterator[tuple[Path, BufferedRandom]]:
    """A locked file in `folder`, or beside `target`, which becomes that if the block ends well.

    With `resume`, it starts with what an interrupted writer left. Without `wait`, it is another
    file if that one is taken. An empty one replaces nothing.
    """
    path = (folder or target.parent) / (target.name + (RESUME if resume else PART))
    with ExitStack() as stack:
        try:
            file = stack.enter_context(locked(path, mode, wait=wait))
        except BlockingIOError:
            path, resume = path.with_name(secrets.token_hex(32) + PART), False
            file = stack.enter_context(locked(path, mode, wait=True))
        if not resume:
            file.truncate()
        try:
            yield path, file
            file.flush()
            os.fsync(file.fileno())
        except BaseException as error:
            if not resume or is_full(error):
                path.unlink(missing_ok=True)
            raise
        if target.exists() and not path.stat().st_size:
            path.unlink()
        else:
            publish(path, target)


@contextmanager
def locked(path: Path, mode: int = 0o600, *, wait: bool) -> Iterator[BufferedRandom]:
    while True:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, mode), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                current = False
            # Otherwise the previous holder has published or removed the file that we locked.
            if current:
                yield file
                return


@contextmanager
def sharing(folder: Path) -> Iterator[None]:
    """Any number of processes may be in such a block at once."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


@contextmanager
def if_unshared(folder: Path) -> Iterator[bool]:
    """Whether no process is `sharing` it. If so, none will be until the block ends."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            alone = False
        else:
            alone = True
        yield alone


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
