"""Gives the planner its nodes: the mesh as it is now, or machines that are only described."""

import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from stagemesh.backend import Backend, Footprint, Manifest, Model, Traits
from stagemesh.config.settings import SplitMode
from stagemesh.placement.costs import Candidate
from stagemesh.placement.disks import Spiller
from stagemesh.placement.lock import Lock, follow
from stagemesh.placement.planner import lay_out, plan
from stagemesh.placement.plans import Layout, Plan
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.measuring import Sizing

Measure = Callable[[str, Model, Sizing], Awaitable[Footprint | None]]
AskDisks = Callable[[Backend, Model], Awaitable[float]]


class Held(NamedTuple):
    """Memory that a stage has on a node."""

    node: str
    ram: int
    vram: Sequence[int]


def held_by(plan: Plan | None) -> list[Held]:
    return [Held(s.node, s.ram, s.offload.memory) for s in plan.members] if plan else []


async def _unmeasured(node: str, model: Model, sizing: Sizing) -> None:
    """Machines that are only described."""


class Placer:
    """Plans topologies that have this node as their head."""

    def __init__(
        self,
        offer: Callable[[], Advert],
        nodes: Callable[[bool], Sequence[Candidate]],
        lock: Lock | None = None,
        max_rtt: float = math.inf,
        gauged: Callable[[], Awaitable[None]] = checkpoint,
        measure: Measure = _unmeasured,
        ask_disks: AskDisks | None = None,
    ) -> None:
        self.offer = offer
        """What this node has left to lend."""
        self.nodes = nodes
        """This node, then the peers that could take a stage. If told to, only those as exact."""
        self.lock = lock
        self.gauged = gauged
        """Returns once `nodes` has the bandwidth of their links, or has waited long enough."""
        self.measure = measure
        """Has a node size a stage on its own devices."""
        self._ask_disks = ask_disks
        self._max_rtt = max_rtt

    @classmethod
    def of_mesh(
        cls,
        mesh: MeshView,
        offer: Callable[[], Advert],
        lock: Lock | None,
        max_rtt: float,
        measure: Measure,
        ask_disks: AskDisks,
    ) -> "Placer":
        def nodes(exact: bool) -> list[Candidate]:
            own, members = offer(), mesh.members().values()
            head = replace(
                _candidate(mesh.id, mesh.name, own),
                rtts={peer.id: peer.rtt for peer, _ in members},
                rates={peer.id: peer.rate for peer, _ in members if peer.rate},
                wirables=frozenset(peer.id for peer, _ in members if peer.wirable),
                wifis=frozenset(peer.id for peer, _ in members if peer.wifi),
            )
            return [head] + [
                replace(
                    _candidate(peer.id, peer.name, advert),
                    rtts=dict(peer.rtts),
                    rates=dict(peer.rates),
                    wirables=peer.wirables,
                    wifis=peer.wifis,
                )
                for peer, advert in members
                if peer.settled and advert.computes and not advert.draining and advert.speed > 0
                if not exact or advert.arithmetic == own.arithmetic
            ]

        return cls(offer, nodes, lock, max_rtt, mesh.gauged, measure, ask_disks)

    @classmethod
    def of_described(cls, machines: Sequence[Candidate]) -> "Placer":
        offer = Advert(gpus=machines[0].gpus, arithmetic="" if machines[0].vram else "described")
        return cls(lambda: offer, lambda _: machines)

    async def disk_speed(self, backend: Backend, model: Model) -> float:
        """Of the head's disk with that model. `nodes` then has the speeds of the others'."""
        if not self._ask_disks:
            return self.nodes(False)[0].disk_speed
        return await self._ask_disks(backend, model)

    def frozen(self, exact: bool) -> "Placer":
        """For the nodes as they are now, so that it can place from any thread."""
        nodes = self.nodes(exact)
        return Placer(self.offer, lambda _: nodes, self.lock, self._max_rtt)

    def rewired(self, rtt: float, rate: float) -> "Placer":
        """For the same nodes with no lock, if cables at least this good joined them all."""

        def nodes(exact: bool) -> list[Candidate]:
            ids = frozenset(node.id for node in self.nodes(exact))
            return [
                replace(
                    node,
                    rtts={key: min(rtt, node.rtts.get(key, rtt)) for key in ids},
                    rates={key: max(rate, node.rates.get(key, rate)) for key in ids},
                    wirables=ids,
                    wifis=frozenset(),
                )
                for node in self.nodes(exact)
            ]

        return Placer(self.offer, nodes)

    def place(
        self,
        manifest: Manifest,
        traits: Traits,
        *,
        alone: bool,
        freed: Sequence[Held],
        exact: bool = False,
        split: bool = False,
        shunned: Collection[str] = (),
        previous: Layout = (),
        mode: SplitMode = "auto",
        corrected: Callable[[Plan], Plan] = lambda plan: plan,
        disk_speed: float | None = None,
    ) -> Plan:
        """`freed` is counted as free. With the head's `disk_speed`, experts stay on disks."""
        head, *others = self._lent(traits, exact, freed)
        others = [] if alone else [node for node in others if node.id not in shunned]

        def in_memory(nodes: Sequence[Candidate], way: SplitMode) -> Plan:
            given = manifest, traits, nodes[0], nodes[1:]
            if self.lock and not alone:
                return corrected(follow(self.lock, *given, mode))
            max_rtt = self._max_rtt
            return corrected(
                plan(*given, split=split, max_rtt=max_rtt, previous=previous, mode=way)
            )

        if disk_speed is None:
            return in_memory([head, *others], mode)
        nodes = [replace(head, disk_speed=disk_speed), *others]
        return Spiller(manifest, traits).plan(nodes, in_memory, mode)

    def seconds_now(self, manifest: Manifest, traits: Traits, running: Plan) -> float:
        """A token's time on a plan that is running, with its links as they were last measured."""
        nodes = self._lent(traits, False, held_by(running))
        if running.nodes <= {node.id for node in nodes} and not running.on_disk:
            return lay_out(manifest, traits, running.layout, nodes).seconds
        return running.seconds

    def _lent(self, traits: Traits, exact: bool, freed: Sequence[Held]) -> list[Candidate]:
        def lent(node: Candidate) -> Candidate:
            for held in freed:
                if held.node == node.id:
                    node = replace(node, ram=node.ram + held.ram, gpus=node.gpus.plus(held.vram))
            gpus = replace(node.gpus, free=tuple(max(free, 0) for free in node.gpus.free))
            return replace(node, gpus=gpus).running(traits)

        return list(map(lent, self.nodes(exact)))


def _candidate(node: str, name: str, advert: Advert) -> Candidate:
    return Candidate(
        id=node,
        name=name,
        ram=advert.ram,
        gpus=advert.gpus,
        speed=advert.speed,
        cpu_speed=advert.cpu_speed,
        lean_speed=advert.lean_speed,
        disk_speed=advert.disk_speed or 0,
        arithmetic=advert.arithmetic,
        rtts={},
    )
