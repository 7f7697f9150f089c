"""A node whose stage has run out of memory lends less, until that is worth trying again.

If the memory that is free once the stage has gone explains the failure, another program has taken
it, and it is lent again soon after it is back. If not, the plan was wrong and would be again. Then
the node waits much longer, unless a model cannot run without that memory.
"""

import math
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import anyio
import structlog
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Machine
from stagemesh.config.values import format_size
from stagemesh.errors import DeviceError, NoMemoryError, UsageError
from stagemesh.placement.offload import lendable
from stagemesh.runtime import disk, records
from stagemesh.runtime.peers.adverts import Lease, Phase
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.resources import Ledger, free_memory
from stagemesh.runtime.wakeup import Wakeup

FILE = "shortages.json"
RAM = "RAM"

KEPT = 0.85
"""The most that the next stage gets, of what one had when it ran out."""
SOON_SECONDS, LATE_SECONDS = 20.0, 3600.0
"""The two waits. Each is four times as long whenever memory that was lent again has run out."""
LOOK_SECONDS = 120.0
"""Between looks at the free memory, while no model waits for it. A look at a GPU takes a second."""
ASK_SECONDS = 8.0
"""How long the devices have to say what is free. The other nodes of a stage are waiting."""
FORGET_SECONDS = 7 * 86400.0

log = structlog.get_logger()


class Shortage(Struct, frozen=True):
    """Of one kind of memory."""

    most: int | None
    """The bytes that are lent of it. None: all, again."""
    since: float
    """Seconds since 1970."""
    explained: bool
    times: int = 1
    eased: bool = False
    """More has been lent since."""
    reserve: int = 0
    """Further bytes, just short of what failed, that a model with no other plan gets at once."""

    def is_over(self, now: float, needed: bool) -> bool:
        first = SOON_SECONDS if self.explained or needed else LATE_SECONDS
        return not 0 <= now - self.since < first * 4 ** min(self.times - 1, 5)


class ShortagesRecord(records.Versioned, frozen=True, kw_only=True):
    shortages: dict[str, Shortage]
    """By `RAM`, or a GPU's name and description."""


def remembered(folder: Path | None) -> dict[str, Shortage]:
    """It blocks."""
    record = folder and records.read(folder / FILE, ShortagesRecord, "Delete it.")
    return record.shortages if record else {}


class Shortages:
    def __init__(
        self,
        ledger: Ledger,
        machine: Machine | None,
        ask_gpus: Callable[[], Awaitable[Mapping[str, int]]],
        state: State,
    ) -> None:
        """`ask_gpus` gives the bytes that are free on each now, by name."""
        self._ledger, self._ask_gpus, self._folder = ledger, ask_gpus, state.folder
        gpus = [device for device in machine.devices if device.gpu] if machine else []
        self._names = {RAM: RAM} | {f"{gpu.name} ({gpu.description})": gpu.name for gpu in gpus}
        self._whole = dict(zip(self._names, ledger.totals, strict=True))
        self._epoch = state.clock() - anyio.current_time()
        self._known = remembered(state.folder) if machine else {}
        self._unfit: dict[str, int] = {}
        """What earlier stages still hold of each GPU that has been left out."""
        self._change = Wakeup()
        for memory, shortage in self._short().items():
            if shortage.is_over(self._now(), needed=False):  # a start has measured what is free
                self._known[memory] = replace(shortage, most=None, eased=True)
            elif shortage.most is not None and shortage.most < self._whole[memory]:
                log.warning(
                    f"{memory} ran out before this start, so this node lends "
                    f"{format_size(shortage.most)} of it for now. To lend it all at once, delete "
                    f"{FILE} in the state folder and start again."
                )
        self._apply()

    @property
    def on_gpus(self) -> bool:
        return bool(self._unfit or self._short().keys() - {RAM})

    async def met(self, error: NoMemoryError | DeviceError, lease: Lease) -> bool:
        """Call it between a stage's end and its lease's. False if nothing can be given up."""
        free: Mapping[str, int] = {}
        if isinstance(error, NoMemoryError):
            with anyio.move_on_after(ASK_SECONDS, shield=True):
                free = await self._lendable(gpus=bool(error.gpus))
        leased = dict(zip(self._names, (lease.ram, *lease.vram), strict=False))
        lent, forced = self._lent(), self._ledger.gpus.most_layers is not None and not self.on_gpus
        at_fault = [key for key, name in self._names.items() if name in (error.gpus or (RAM,))]
        at_fault = [memory for memory in at_fault if leased.get(memory) or forced]
        tight = [each for each in at_fault if free.get(each, math.inf) < leased.get(each, 0)]
        for memory in tight or at_fault:
            own = leased.get(memory, 0)
            if isinstance(error, DeviceError):
                self._unfit[memory] = lent[memory] - own
                log.warning(str(error))
                continue
            most = lent[memory] - own + min(int(KEPT * own), free.get(memory, own))
            reserve = max(lent[memory] - own + min(own - 1, free.get(memory, own)) - most, 0)
            times = self._times(memory)
            self._known[memory] = Shortage(most, self._now(), bool(tight), times, reserve=reserve)
            log.warning(
                f"{memory} has run out, so this node lends {format_size(most)} of it, "
                f"where {format_size(lent[memory])} was planned.",
                model=lease.model,
                reason=str(error),
            )
        if forced and self.on_gpus:
            log.warning("--gpu-layers is only an upper limit for now.")
        self._apply()
        self._change.notify()
        return bool(at_fault)

    async def run(self, mesh: MeshView) -> None:
        """Keeps the file, and lends memory again."""
        saved, looked = dict(self._known), -math.inf
        while True:
            if self._known != saved:
                await disk.run(self._save, saved := dict(self._known))
                continue
            await (mesh.changed(within=1) if self._short() else self._change.wait())
            entries = (e for advert in mesh.adverts().values() for e in advert.models.values())
            needed, now = any(entry.phase is Phase.WAITING for entry in entries), self._now()
            if needed and any(each.reserve for each in self._short().values()):
                for memory, each in self._short().items():
                    most = (each.most or 0) + each.reserve
                    self._known[memory] = replace(each, most=most, reserve=0)
                self._apply()
                mesh.announce()
            due = {key: each for key, each in self._short().items() if each.is_over(now, needed)}
            if due and now >= looked + (SOON_SECONDS if needed else LOOK_SECONDS):
                looked = now
                await self._ease(due)
                mesh.announce()

    async def _ease(self, due: Mapping[str, Shortage]) -> None:
        with anyio.move_on_after(ASK_SECONDS):
            free, lent = await self._lendable(gpus=bool(due.keys() - {RAM})), self._lent()
            for memory, shortage in due.items():
                most = min(lent[memory] + free.get(memory, 0), self._whole[memory])
                whole, more = most == self._whole[memory], KEPT * most > (shortage.most or 0)
                if self._known[memory] is shortage and (whole or more):
                    eased = replace(shortage, since=self._now(), eased=True, reserve=0)
                    self._known[memory] = replace(eased, most=None if whole else most)
                    log.info(f"This node lends {format_size(most)} of {memory} again.")
                    self._apply()

    async def _lendable(self, gpus: bool) -> dict[str, int]:
        on_gpus = await self._ask_gpus() if gpus else {}
        return {RAM: lendable(await disk.run(free_memory))} | {
            memory: lendable(on_gpus[name], gpu=True)
            for memory, name in self._names.items()
            if name in on_gpus
        }

    def _times(self, memory: str) -> int:
        earlier = self._known.get(memory)
        if not earlier or (earlier.most is None and self._now() > earlier.since + FORGET_SECONDS):
            return 1
        return earlier.times + earlier.eased

    def _short(self) -> dict[str, Shortage]:
        known = self._known.items()
        return {key: each for key, each in known if key in self._names and each.most is not None}

    def _lent(self) -> dict[str, int]:
        return dict(zip(self._names, self._ledger.lent, strict=True))

    def _apply(self) -> None:
        limits = {key: each.most or 0 for key, each in self._short().items()} | self._unfit
        self._ledger.resize([min(n, limits.get(key, n)) for key, n in self._whole.items()])

    def _save(self, shortages: dict[str, Shortage]) -> None:
        try:
            if self._folder:
                records.write(self._folder / FILE, ShortagesRecord(shortages=shortages))
        except UsageError as error:
            log.warning("a change will be lost at a restart", reason=str(error))

    def _now(self) -> float:
        return self._epoch + anyio.current_time()
