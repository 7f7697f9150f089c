"""Loads the native library through cffi. The interface is declared in `native/include`."""

import os
import re
import threading
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cffi import FFI

from stagemesh import LinkError, MeshError, SilenceError

FOLDER = Path(str(files("stagemesh_llama") / "lib"))
_GPU_BACKENDS = {"cuda": "CUDA", "hip": "ROCm", "metal": "Metal", "vulkan": "Vulkan"}
_LOST, _SILENT = 3, 4

ffi = FFI()
_loading = threading.Lock()


class NativeError(MeshError):
    """A native call has failed, and has left the process sound."""


def library() -> Any:
    with _loading:  # `cache` alone would let two threads declare the same types at once
        return _load()


@cache
def _load() -> Any:
    for header in sorted(FOLDER.glob("*.h")):
        ffi.cdef(re.sub(r"(?m)^#.*", "", header.read_text(encoding="utf-8")))
    loaded: Any = ffi.dlopen(str(next(FOLDER.glob("libstagemesh-llama.*"))))
    if not loaded.sm_init(os.fsencode(FOLDER)):
        raise NativeError(text(loaded.sm_error()))
    if (spec := find_spec("llguidance")) and spec.origin:  # importing it would be slower
        for engine in Path(spec.origin).parent.glob("_lib.*so"):
            loaded.sm_locate_llguidance(os.fsencode(engine))
    return loaded


def gpu_backend() -> str | None:
    """The kind of GPU that this build can use."""
    built = gpu_library()
    return _GPU_BACKENDS[built.stem.removeprefix("libggml-")] if built else None


def gpu_library() -> Path | None:
    return next((path for key in _GPU_BACKENDS for path in FOLDER.glob(f"libggml-{key}.*")), None)


def checked(result: Any) -> Any:
    """The result of a native call, unless it is false or NULL."""
    if not result:
        raise NativeError(text(library().sm_error()))
    return result


def failure(kind: int, cause: str) -> MeshError:
    """For a stage's reply of this kind: see `sm_stage_failure`."""
    if kind >= _SILENT:
        return SilenceError(kind - _SILENT)
    return LinkError(cause) if kind == _LOST else NativeError(cause)


def text(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", "replace")  # type: ignore[arg-type]
