"""The cores and memory that a node lends."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from stagemesh.backend import Hardware, Machine
from stagemesh.config.settings import NodeSettings
from stagemesh.config.values import format_size
from stagemesh.errors import MeshError

HEADROOM = 0.9
"""The share of free memory that is lent, unless a limit is given."""


class Ledger:
    """Grants memory to stages. A grant is a lease: it ends with the block that took it."""

    def __init__(self, ram: int, vram: int, changed: Callable[[], None]) -> None:
        self.ram, self.vram = ram, vram
        """Free bytes."""
        self._changed = changed

    @classmethod
    def of(
        cls, settings: NodeSettings, machine: Machine | None, changed: Callable[[], None]
    ) -> "Ledger":
        if not machine:
            return cls(0, 0, changed)
        vram = int(HEADROOM * sum(device.free for device in machine.devices if device.gpu))
        if settings.max_vram is not None:
            vram = min(vram, settings.max_vram)
        ram = int(HEADROOM * free_memory()) if settings.max_memory is None else settings.max_memory
        return cls(ram, vram, changed)

    @contextmanager
    def grant(self, size: int) -> Iterator[int]:
        """Gives the part that is GPU memory, which is taken first."""
        vram = min(size, self.vram)
        ram = size - vram
        if not 0 <= ram <= self.ram or vram < 0:
            free = format_size(self.ram + self.vram)
            raise MeshError(f"it has {free} of memory left to lend, not {format_size(size)}")
        self._add(-ram, -vram)
        try:
            yield vram
        finally:
            self._add(ram, vram)

    def _add(self, ram: int, vram: int) -> None:
        self.ram += ram
        self.vram += vram
        self._changed()


def hardware_of(settings: NodeSettings) -> Hardware:
    return Hardware(
        threads=settings.threads or cores(),
        devices=settings.device,
        gpu_layers=settings.gpu_layers,
        cpu_moe=settings.cpu_moe,
        max_vram=settings.max_vram,
    )


def cores() -> int:
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    limits += [math.ceil(quota / period) for quota, period in _cgroup_limits("cpu.max")]
    return min(limits)


def free_memory() -> int:
    # A cgroup's own usage is mostly page cache, which it gives up when a stage needs the room.
    return min([psutil.virtual_memory().available, *(n for (n,) in _cgroup_limits("memory.max"))])


def _cgroup_limits(name: str) -> Iterator[list[int]]:
    """The numbers in this file, for each cgroup around this process that sets a limit."""
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip("/\n"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):
                yield [int(n) for n in Path("/sys/fs/cgroup", group, name).read_text().split()]
