"""What a child process finds out about the devices. Any of it may abort that process."""

import hashlib
import os
import platform
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil
from msgspec.structs import replace

from stagemesh import Model
from stagemesh_llama.binding import FOLDER, checked, ffi, gpu_library, library, text
from stagemesh_llama.stage.devices import Found
from stagemesh_llama.stage.driver import examine_card
from stagemesh_llama.stage.survey import header_file, scratch_file

T = TypeVar("T")

_DRIVERS = re.compile(r"/lib[^/]*(cuda|cublas|nvidia|hip|hsa|rocblas|vulkan|amdvlk)[^/]*\.so")
_SETTINGS = "GGML_", "CUDA_", "HIP_", "HSA_", "ROCR_", "VK_", "RADV_"


def devices() -> list[Found]:
    found = _decoded(library().sm_devices(), list[Found])
    if not any(each.device.gpu for each in found):
        return found
    built, setup = gpu_library(), _setup()
    for number, each in enumerate(found):
        found[number] = each = replace(each, setup=setup)
        if built and each.device.name.startswith("CUDA"):
            found[number] = examine_card(each, built)
    return found


def memory(device: str) -> tuple[int, int]:
    return _decoded(library().sm_device_memory(device.encode()), tuple[int, int])


def speed(device: str, threads: int, lean: bool) -> float:
    return _decoded(library().sm_device_speed(device.encode(), threads, lean), float)


def weight_types(model: Model | None) -> list[str]:
    with header_file(model) if model else nullcontext() as header:
        path = os.fsencode(header) if header else ffi.NULL
        return _decoded(library().sm_weight_types(path), list[str])


def error(device: str, weights: str) -> float:
    with scratch_file() as path:
        found = checked(library().sm_device_test(device.encode(), weights.encode(), bytes(path)))
    return float(text(found).replace("null", "inf"))


def _setup() -> str:
    """It changes with the build, the system, a driver, or a variable that they read."""
    files = {*FOLDER.glob("lib*")}
    if sys.platform == "linux":
        mapped = (Path(each.path) for each in psutil.Process().memory_maps())
        files |= {path for path in mapped if _DRIVERS.search(str(path)) and path.exists()}
    stamps = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    system = platform.release(), platform.version()
    return hashlib.sha256(repr((stamps, settings, system)).encode()).hexdigest()


def _decoded(result: Any, kind: type[T]) -> T:
    return msgspec.json.decode(text(checked(result)), type=kind)
