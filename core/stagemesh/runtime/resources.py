"""The cores and memory that a node lends."""

import math
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from stagemesh.backend import Hardware, Machine
from stagemesh.config.settings import NodeSettings
from stagemesh.config.values import format_size
from stagemesh.errors import MeshError
from stagemesh.placement.offload import Gpus, lendable


class Ledger:
    """Grants memory to stages. A grant is a lease: it ends with the block that took it."""

    def __init__(self, ram: int, gpus: Gpus, changed: Callable[[], None]) -> None:
        self.ram, self.gpus = ram, gpus
        """What is free."""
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
        return cls(ram, Gpus(tuple(free), shared, settings.gpu_layers, settings.cpu_moe), changed)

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
    )


def cores() -> int:
    limits = [psutil.cpu_count(logical=False) or 1]
    if sys.platform == "darwin" and platform.machine() == "arm64":
        # Threads wait for each other at every step, so an efficiency core would set the pace.
        count = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        limits.append(int(subprocess.check_output(count)))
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
