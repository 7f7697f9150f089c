"""Gives the planner the mesh as it is now."""

from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from stagemesh.backend import Manifest, Traits
from stagemesh.placement.lock import Lock, follow
from stagemesh.placement.planner import Candidate, Plan, plan
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.view import MeshView


class Placer:
    """Plans topologies that have this node as their head."""

    def __init__(
        self, mesh: MeshView, offer: Callable[[], Advert], lock: Lock | None, max_rtt: float
    ) -> None:
        self.offer = offer
        """What this node has left to lend."""
        self.lock = lock
        self._mesh = mesh
        self._max_rtt = max_rtt

    def place(
        self,
        manifest: Manifest,
        traits: Traits,
        *,
        exact: bool,
        alone: bool,
        split: bool,
        shunned: Collection[str],
        freed: Plan | None,
        previous: Sequence[str],
    ) -> Plan:
        """The memory of `freed`, a plan that is running now, is counted as free."""
        head, others = self._candidates(exact)
        others = [] if alone else [node for node in others if node.id not in shunned]
        held = {stage.node: stage.memory for stage in freed.stages} if freed else {}
        head, *others = (replace(n, ram=n.ram + held.get(n.id, 0)) for n in (head, *others))
        if self.lock and not alone:
            return follow(self.lock, manifest, traits, head, others)
        max_rtt = self._max_rtt
        return plan(manifest, traits, head, others, split=split, max_rtt=max_rtt, previous=previous)

    def _candidates(self, exact: bool) -> tuple[Candidate, list[Candidate]]:
        """This node, and the peers that could take a stage now."""
        own, members = self.offer(), self._mesh.members().values()
        rtts = {peer.id: peer.rtt for peer, _ in members}
        return _candidate(self._mesh.id, self._mesh.name, own, rtts), [
            _candidate(peer.id, peer.name, advert, peer.rtts)
            for peer, advert in members
            if peer.settled and advert.computes and not advert.draining and advert.speed > 0
            if not exact or advert.arithmetic == own.arithmetic
        ]


def _candidate(node: str, name: str, advert: Advert, rtts: Mapping[str, float]) -> Candidate:
    return Candidate(
        id=node,
        name=name,
        ram=advert.ram,
        vram=advert.vram,
        speed=advert.speed,
        cpu_speed=advert.cpu_speed,
        rtts=dict(rtts),
    )
