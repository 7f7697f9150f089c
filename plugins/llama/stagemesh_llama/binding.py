"""Loads the native library through cffi. The interface is declared in `native/include`."""

import os
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from cffi import FFI

from stagemesh import MeshError

ffi = FFI()


class NativeError(MeshError):
    """A native call has failed, and has left the process sound."""


@cache
def library() -> Any:
    folder = Path(str(files("stagemesh_llama") / "lib"))
    for header in sorted(folder.glob("*.h")):
        ffi.cdef(re.sub(r"(?m)^#.*", "", header.read_text(encoding="utf-8")))
    loaded: Any = ffi.dlopen(str(next(folder.glob("libstagemesh-llama.*"))))
    if not loaded.sm_init(os.fsencode(folder)):
        raise NativeError(text(loaded.sm_error()))
    return loaded


def checked(result: Any) -> Any:
    """The result of a native call, unless it is false or NULL."""
    if not result:
        raise NativeError(text(library().sm_error()))
    return result


def text(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", "replace")  # type: ignore[arg-type]
