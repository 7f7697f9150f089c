"""What every part of a node shares: its settings, memory, weights and view of the mesh."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from stagemesh.backend import Backend, Blob, Machine, Progress
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import UsageError
from stagemesh.placement.planner import Candidate
from stagemesh.runtime.adverts import Advert
from stagemesh.runtime.peers.membership import Membership, Peer
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.resources import Ledger, hardware_of
from stagemesh.runtime.serving.watchdog import Watchdog
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.runtime.weights.library import Library
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.telemetry import Measurement


class Site:
    membership: Membership

    def __init__(
        self,
        settings: NodeSettings,
        plugins: Plugins,
        machine: Machine | None,
        progress: Progress,
        record: Callable[[Measurement], None],
    ) -> None:
        self.settings = settings
        self.plugins = plugins
        self.machine = machine
        """None on a node that computes nothing."""
        self.progress = progress
        self.record = record
        self.hardware = hardware_of(settings)
        self.library = Library(ModelStore(settings.cache_dir, settings.max_peer_cache))
        self.ledger = (
            Ledger.of(settings, machine, self.announce) if machine else Ledger(0, 0, self.announce)
        )
        self.leased: dict[str, list[Blob]] = {}
        """The blobs of each stage that is loading or running here, by generation."""
        self.watchdogs: dict[str, Watchdog] = {}
        """For those of them that have their weights."""
        self.draining = False
        self._change = Wakeup()

    def announce(self) -> None:
        """Something about this node has changed."""
        self.membership.announce()
        self.notify()

    def notify(self) -> None:
        self._change.notify()

    async def changed(self) -> None:
        """Wait for a change here or at a peer."""
        await self._change.wait()

    def members(self) -> dict[str, tuple[Peer, Advert]]:
        """The peers that this node can work with."""
        found = {}
        for peer in self.membership.peers().values():
            with suppress(msgspec.DecodeError):
                if not peer.problem:
                    found[peer.id] = peer, msgspec.msgpack.decode(peer.advert, type=Advert)
        return found

    def offer(self) -> Advert:
        """The part of this node's advert that is about the machine."""
        if not self.machine:
            return Advert(draining=self.draining)
        return Advert(
            computes=True,
            draining=self.draining,
            ram=self.ledger.ram,
            vram=self.ledger.vram,
            speed=self.machine.speed,
            cpu_speed=self.machine.cpu_speed or self.machine.speed,
            arithmetic=self.machine.arithmetic,
            holds=tuple(self.library.shelves),
            leases=tuple(self.leased),
        )

    def candidates(self, arithmetic: str | None = None) -> tuple[Candidate, list[Candidate]]:
        """This node, and the peers that could take a stage now."""
        members = self.members().values()
        rtts = {peer.id: peer.rtt for peer, _ in members}
        own = _candidate(self.membership.id, self.settings.name, self.offer(), rtts)
        return own, [
            _candidate(peer.id, peer.name, advert, dict(peer.rtts))
            for peer, advert in members
            if peer.settled and advert.computes and not advert.draining and advert.speed > 0
            if arithmetic in (None, advert.arithmetic)
        ]

    def backend_for(self, ref: str) -> tuple[Backend, str]:
        """The backend that reads this REF, and the model's id."""
        backend = self.plugins.backend_for(ref)
        return backend, backend.identify(ref) or ref

    def backend_named(self, name: str) -> Backend:
        for backend in self.plugins.backends:
            if backend.name == name:
                return backend
        raise UsageError(f"the {name} backend is not installed there")


def _candidate(node: str, name: str, advert: Advert, rtts: dict[str, float]) -> Candidate:
    return Candidate(
        id=node,
        name=name,
        ram=advert.ram,
        vram=advert.vram,
        speed=advert.speed,
        cpu_speed=advert.cpu_speed,
        rtts=rtts,
    )
