"""The one change to iroh's generated binding, and the reason that its version is pinned."""

import ctypes
from typing import Any

from iroh import iroh_ffi


def _write(builder: Any, value: bytes) -> None:
    with builder._reserve(len(value)):
        start = ctypes.addressof(builder.rbuf.data.contents)
        ctypes.memmove(start + builder.rbuf.len, bytes(value), len(value))


def copy_in_bulk() -> None:
    """As shipped, the binding copies each outgoing byte in a Python loop."""
    iroh_ffi._UniffiRustBufferBuilder.write = _write  # type: ignore[method-assign]
