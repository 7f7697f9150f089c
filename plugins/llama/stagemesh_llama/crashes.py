"""Why a child process has failed, and whether that was for want of memory."""

import os
import re
import resource
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from stagemesh import NoMemoryError, StageError

_NO_MEMORY = re.compile(
    r"out of memory|OutOf\w*Memory|MemoryError|bad_alloc|ALLOC_FAILED|allocation failed"
    r"|(failed to|cannot|can't) (allocate|map segment|start new thread)|Thread creation failed"
    r"|insufficient memory|mem_buffer != NULL|Segmentation fault.*`ulimit",
    re.IGNORECASE,
)
"""In the words of llama.cpp, the drivers, the C and C++ runtimes, and Python. Not all of llama.cpp
checks what `malloc` returns."""
_ON_SOME_GPU = re.compile(r"OutOfDeviceMemory|kIOGPU|Metal|ggml_metal|current device")
_LONGEST_LINE = 1000


class Witness:
    """Passes on what a child writes to its standard error, and keeps the last line."""

    def __init__(self, errors: IO[bytes]) -> None:
        self._kills = _kills_for_memory()
        self._last = b""
        self._reader = threading.Thread(target=self._read, args=[errors], daemon=True)
        self._reader.start()

    def _read(self, errors: IO[bytes]) -> None:
        with errors:
            for line in errors:
                self._last = line.strip() or self._last
                with suppress(OSError):
                    os.write(2, line)

    def cause(self, code: int) -> str:
        """For a child that has ended with this code. It blocks."""
        self._reader.join(1)
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        if code == -signal.SIGBUS:
            cause = f"{cause}: a file of its weights was cut short, or cannot be read"
        elif code == -signal.SIGKILL and _kills_for_memory() > self._kills:
            cause = f"{cause} by the kernel, which was out of memory"
        elif self._last and (code == -signal.SIGABRT or code > 0):
            cause = f"{cause}: {self._last[:_LONGEST_LINE].decode(errors='replace')}"
        return f"llama.cpp crashed ({cause}){_limit_on_memory()}"


def with_limits(cause: str) -> str:
    return cause + _limit_on_memory() * is_for_memory(cause)


def is_for_memory(cause: str) -> bool:
    return bool(_NO_MEMORY.search(cause))


def stage_error(cause: str, gpus: Sequence[str]) -> StageError:
    if not is_for_memory(cause):
        return StageError(cause)
    number = re.search(r"current device: (\d+)", cause)
    named = [
        name
        for name in gpus
        if re.search(rf"\b{name}\b", cause) or (number and re.sub(r"\D", "", name) == number[1])
    ]
    return NoMemoryError(cause, named or (gpus if _ON_SOME_GPU.search(cause) else ()))


def _kills_for_memory() -> int:
    """Linux counts them, a cgroup's too."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0


def _limit_on_memory() -> str:
    """Under one, an allocation can fail although the machine has memory to spare."""
    limits = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}
    return "".join(
        f". `ulimit {flag}` holds each process to {most >> 20:,} MiB"
        for flag, limit in limits.items()
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY
    )
