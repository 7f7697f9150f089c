"""Files in RAM, which a node's child processes can open by their paths. Only Linux has them."""

import ctypes
import os
from pathlib import Path

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> tuple[int, Path]:
    """Its descriptor and its path. It lasts until the descriptor is closed."""
    # Conda's Python, built for an old glibc, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor, Path(f"/proc/{os.getpid()}/fd/{descriptor}")
