"""The cores and memory that a node lends."""

import math
import platform
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import sub
from pathlib import Path

import psutil
from msgspec.structs import replace

from stagemesh.backend import Hardware, Machine
from stagemesh.config.settings import NodeSettings
from stagemesh.config.values import format_size
from stagemesh.errors import MeshError
from stagemesh.placement.offload import Gpus, lendable
from stagemesh.system import available_memory, sysctl

PROCESS_BYTES, THREAD_BYTES = 256 << 20, 8 << 20
"""The address space of a stage's libraries and headers, and of each thread's stack."""


class Ledger:
    """Grants memory to stages. A grant is a lease: it ends with the block that took it."""

    def __init__(self, ram: int, gpus: Gpus, changed: Callable[[], None]) -> None:
        self.ram, self.gpus = ram, gpus
        """What is free."""
        self.totals: Sequence[int] = ram, *gpus.free
        """What it lends in all: of RAM, and then of each GPU."""
        self._changed = changed

    @classmethod
    def of(
        cls, settings: NodeSettings, machine: Machine | None, changed: Callable[[], None]
    ) -> "Ledger":
        if not machine:
            return cls(0, Gpus(), changed)
        cards = [device for device in machine.devices if device.gpu]
        free = [lendable(card.free, gpu=True) for card in cards]
        if settings.max_vram is not None and settings.max_vram < (total := sum(free)):
            free = [size * settings.max_vram // total for size in free]
        shared = any(card.shared for card in cards)
        ram = lendable(free_memory()) if settings.max_memory is None else settings.max_memory
        ram = min([ram, *_addressable(settings.threads or cores())])
        overhead = max((card.overhead for card in cards), default=0)
        gpus = Gpus(tuple(free), shared, settings.gpu_layers, settings.cpu_moe, overhead)
        return cls(ram, gpus, changed)

    @contextmanager
    def grant(self, ram: int, vram: Sequence[int]) -> Iterator[None]:
        """`vram` has the bytes on each GPU."""
        asked = [("memory", ram, self.ram)]
        asked += [("a GPU's memory", *pair) for pair in zip(vram, self.gpus.free, strict=False)]
        if len(vram) > len(self.gpus.free):
            raise MeshError(f"it has {len(self.gpus.free)} GPUs, not {len(vram)}")
        for what, size, free in asked:
            if not 0 <= size <= free:
                raise MeshError(
                    f"it has {format_size(free)} of {what} left to lend, not {format_size(size)}"
                )
        self._add(-ram, [-size for size in vram])
        try:
            yield
        finally:
            self._add(ram, vram)

    @property
    def lent(self) -> list[int]:
        return list(map(sub, self.totals, (self.ram, *self.gpus.free)))

    def resize(self, totals: Sequence[int]) -> None:
        """The caller announces it."""
        ram, *vram = map(sub, totals, self.lent)
        self.ram, self.gpus, self.totals = ram, replace(self.gpus, free=tuple(vram)), totals

    def _add(self, ram: int, vram: Sequence[int]) -> None:
        self.ram += ram
        self.gpus = self.gpus.plus(vram)
        self._changed()


def hardware_of(settings: NodeSettings) -> Hardware:
    return Hardware(
        threads=settings.threads or cores(),
        devices=settings.device,
        gpu_layers=settings.gpu_layers,
        cpu_moe=settings.cpu_moe,
        max_vram=settings.max_vram,
        folder=str(settings.cache_dir / "devices"),
    )


def cores() -> int:
    limits = [psutil.cpu_count(logical=False) or 1]
    if sys.platform == "darwin" and platform.machine() == "arm64":
        # Threads wait for each other at every step, so an efficiency core would set the pace.
        limits += sysctl("hw.perflevel0.physicalcpu")
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    for group in _cgroups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            limits.append(math.ceil(quota / period))
    return min(limits)


def free_memory() -> int:
    limits = [available_memory()]
    for group in _cgroups():
        with suppress(OSError, ValueError):
            # The rest of its usage is page cache, which it gives up when a stage needs the room.
            usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            taken = int(usage["anon"]) + int(usage["shmem"])
            limits.append(max(int((group / "memory.max").read_text()) - taken, 0))
    return min(limits)


def _addressable(threads: int) -> list[int]:
    """What `ulimit -v` and `ulimit -d` leave for the weights and caches of a stage's process."""
    own = PROCESS_BYTES + threads * THREAD_BYTES
    # Weights take addresses twice: their file stays mapped beside the copy that the kernels pack.
    kinds = (resource.RLIMIT_AS, 2), (resource.RLIMIT_DATA, 1)
    limits = ((resource.getrlimit(kind)[0], times) for kind, times in kinds)
    return [max(n - own, 0) // times for n, times in limits if n != resource.RLIM_INFINITY]


def _cgroups() -> list[Path]:
    """The folders of those around this process."""
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip("/\n"))
        return [Path("/sys/fs/cgroup", group) for group in (own, *own.parents)]
    return []
