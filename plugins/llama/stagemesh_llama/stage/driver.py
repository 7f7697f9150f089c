"""Why a GPU cannot be used. ggml passes over a backend that does not start, in silence."""

import ctypes
import re
from pathlib import Path

from msgspec.structs import replace

from stagemesh_llama.stage.devices import Found

_OLDEST_DRIVER = {12: 525, 13: 580}
_CAPABILITY = 75, 76
"""`cudaDevAttrComputeCapabilityMajor`, and the minor one."""


def why_no_gpu(backend: Path) -> str:
    try:
        library = ctypes.CDLL(str(backend))
    except OSError as error:
        return f"Its backend does not load ({error}). Install that library, or the driver."
    if not hasattr(library, "cudaGetDeviceCount"):
        return "Check that the card's driver is installed, and that this user may open the card."

    driver, needed = (version // 1000 for version in _versions(library))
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


def examine_card(card: Found, backend: Path) -> Found:
    """Asks CUDA only what needs no kernel."""
    library, number = ctypes.CDLL(str(backend)), int(card.device.name.removeprefix("CUDA"))
    major, minor = (_ask(library, "cudaDeviceGetAttribute", each, number) for each in _CAPABILITY)
    built = [int(each) // 10 for each in re.findall(r"\d+", card.features.get("ARCHS", ""))]
    own, (driver, runtime) = 10 * major + minor, _versions(library)
    versions = f"it runs CUDA {_dotted(driver)}, and this build is of CUDA {_dotted(runtime)}"
    update = f"Update NVIDIA's driver: {versions}."
    if not (own and built) or any(each // 10 == major and each <= own for each in built):
        return replace(card, advice=update) if driver < runtime else card

    # The driver can still compile an older card's PTX, if the build has some and is no newer.
    names = ", ".join(f"sm{each}" for each in built)
    lacks = f"this build has code for {names}, and the card is sm{own}"
    advice = "Build on this machine, with STAGEMESH_BACKEND=cuda and a toolkit that knows the card."
    if own < min(built):
        return replace(card, obstacle=lacks, advice=advice)
    if driver < runtime:
        obstacle = f"{lacks}. NVIDIA's driver is too old to make up for that: {versions}"
        return replace(card, obstacle=obstacle, advice=advice)
    return replace(card, advice=f"{lacks.capitalize()}. {advice}")


def _versions(library: ctypes.CDLL) -> tuple[int, int]:
    return _ask(library, "cudaDriverGetVersion"), _ask(library, "cudaRuntimeGetVersion")


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _ask(library: ctypes.CDLL, function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    library[function](ctypes.byref(answer), *arguments)
    return answer.value
