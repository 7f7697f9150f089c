"""Why a GPU build finds no GPU. ggml passes over a backend that does not start, in silence."""

import ctypes
from pathlib import Path

_OLDEST_DRIVER = {12: 525, 13: 580}


def why_no_gpu(backend: Path) -> str:
    try:
        library = ctypes.CDLL(str(backend))
    except OSError as error:
        return f"Its backend does not load ({error}). Install that library, or the driver."
    if not hasattr(library, "cudaGetDeviceCount"):
        return "Check that the card's driver is installed, and that this user may open the card."

    driver, needed = (_major(library, f"cuda{part}GetVersion") for part in ("Driver", "Runtime"))
    if 0 < driver < needed:
        oldest = _OLDEST_DRIVER.get(needed, "a newer one")
        other = ", or use the `cuda` build, which needs only CUDA 12" if driver == 12 else ""
        return (
            f"NVIDIA's driver is too old: it runs CUDA {driver}, and this build needs CUDA"
            f" {needed}. Update it to {oldest} or later{other}."
        )
    library.cudaGetErrorString.restype = ctypes.c_char_p
    said = library.cudaGetErrorString(library.cudaGetDeviceCount(ctypes.byref(ctypes.c_int())))
    return f"CUDA says: {said.decode()}. Check that `nvidia-smi` lists the card."


def _major(library: ctypes.CDLL, function: str) -> int:
    version = ctypes.c_int()
    library[function](ctypes.byref(version))
    return version.value // 1000
