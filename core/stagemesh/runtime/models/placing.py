"""Gives the planner its nodes: the mesh as it is now, or machines that are only described."""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from stagemesh.backend import Manifest, Traits
from stagemesh.placement.costs import Candidate
from stagemesh.placement.described import Described
from stagemesh.placement.lock import Lock, follow
from stagemesh.placement.planner import Layout, Plan, plan
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.view import MeshView


class Held(NamedTuple):
    """Memory that a stage has on a node."""

    node: str
    ram: int
    vram: Sequence[int]


def held_by(plan: Plan | None) -> list[Held]:
    return [Held(s.node, s.ram, s.offload.memory) for s in plan.members] if plan else []


class Placer:
    """Plans topologies that have this node as their head."""

    def __init__(
        self,
        offer: Callable[[], Advert],
        nodes: Callable[[bool], Sequence[Candidate]],
        lock: Lock | None = None,
        max_rtt: float = math.inf,
        bytes_a_second: float = math.inf,
        gauged: Callable[[], Awaitable[None]] = checkpoint,
    ) -> None:
        self.offer = offer
        """What this node has left to lend."""
        self.nodes = nodes
        """This node, then the peers that could take a stage. If told to, only those as exact."""
        self.lock = lock
        self.gauged = gauged
        """Returns once `nodes` has the bandwidth of their links, or has waited long enough."""
        self._max_rtt = max_rtt
        self._bytes_a_second = bytes_a_second

    @classmethod
    def of_mesh(
        cls, mesh: MeshView, offer: Callable[[], Advert], lock: Lock | None, max_rtt: float
    ) -> "Placer":
        def nodes(exact: bool) -> list[Candidate]:
            own, members = offer(), mesh.members().values()
            rtts = {peer.id: peer.rtt for peer, _ in members}
            rates = {peer.id: peer.rate for peer, _ in members if peer.rate}
            return [_candidate(mesh.id, mesh.name, own, rtts, rates)] + [
                _candidate(peer.id, peer.name, advert, peer.rtts, peer.rates)
                for peer, advert in members
                if peer.settled and advert.computes and not advert.draining and advert.speed > 0
                if not exact or advert.arithmetic == own.arithmetic
            ]

        return cls(offer, nodes, lock, max_rtt, gauged=mesh.gauged)

    @classmethod
    def of_described(cls, described: Described) -> "Placer":
        head = described.nodes[0]
        offer = Advert(gpus=head.gpus, arithmetic="" if head.vram else "described")
        return cls(
            lambda: offer, lambda _: described.nodes, None, math.inf, described.bytes_a_second
        )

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
    ) -> Plan:
        """`freed` is counted as free."""

        def lent(node: Candidate) -> Candidate:
            for held in freed:
                if held.node == node.id:
                    node = replace(node, ram=node.ram + held.ram, gpus=node.gpus.plus(held.vram))
            row_seconds = traits.row_bytes / self._bytes_a_second
            return replace(node, row_seconds=row_seconds, row_bytes=traits.row_bytes)

        head, *others = map(lent, self.nodes(exact))
        others = [] if alone else [node for node in others if node.id not in shunned]
        if self.lock and not alone:
            return follow(self.lock, manifest, traits, head, others)
        return plan(
            manifest,
            traits,
            head,
            others,
            split=split,
            max_rtt=self._max_rtt,
            previous=previous,
        )


def _candidate(
    node: str, name: str, advert: Advert, rtts: Mapping[str, float], rates: Mapping[str, float]
) -> Candidate:
    return Candidate(
        id=node,
        name=name,
        ram=advert.ram,
        gpus=advert.gpus,
        speed=advert.speed,
        cpu_speed=advert.cpu_speed,
        rtts=dict(rtts),
        rates=dict(rates),
    )
