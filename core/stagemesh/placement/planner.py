"""Which nodes hold which layers. Values in, a value out: no clocks, links or files."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from msgspec import Struct

from stagemesh.backend import Manifest, Traits
from stagemesh.config.values import format_size
from stagemesh.errors import MeshError
from stagemesh.placement.costs import (
    Candidate,
    Sizes,
    level_speeds,
    ring_seconds,
    rtt,
)
from stagemesh.placement.offload import Offload
from stagemesh.placement.routes import routes
from stagemesh.sharing import Share

SLACK = 0.10
"""How much of a token's time may be given up for a faster slowest stage."""

LOYALTY = 1.5
"""Speeds that are measured on a busy machine differ by this much from one start to the next."""

Layout = Sequence[tuple[str, int]]
"""Each stage's node and first layer."""


class Member(Struct, frozen=True):
    """One node of a stage."""

    node: str
    """The node's id."""
    name: str
    weight: int
    """Its share of the stage, in proportion to the others'."""
    memory: int
    ram: int = 0
    offload: Offload = Offload()


class Placement(Struct, frozen=True):
    """A stage. Its `node`, `name`, `memory`, `ram` and `offload` are those of its leader."""

    members: tuple[Member, ...]
    """The leader first. A plain stage has no other."""
    start: int
    end: int
    seconds: float
    alike: bool = True
    """Whether all compute on CPUs with equal arithmetic."""

    def share(self, rank: int) -> Share:
        return Share(tuple(member.weight for member in self.members), rank, self.alike)

    @property
    def node(self) -> str:
        return self.members[0].node

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def memory(self) -> int:
        return self.members[0].memory

    @property
    def ram(self) -> int:
        return self.members[0].ram

    @property
    def offload(self) -> Offload:
        return self.members[0].offload


class Plan(Struct, frozen=True):
    stages: tuple[Placement, ...]
    seconds: float
    """For one token: every stage, and one trip around the ring."""
    reasons: tuple[str, ...]

    @property
    def members(self) -> tuple[Member, ...]:
        """Every node of every stage, the head first."""
        return tuple(member for stage in self.stages for member in stage.members)

    @property
    def layout(self) -> tuple[tuple[str, int], ...]:
        return tuple((stage.node, stage.start) for stage in self.stages)

    @property
    def on_gpus(self) -> bool:
        """Whether no layer and no expert is computed from RAM."""
        return all(m.offload.whole(s.end - s.start) for s in self.stages for m in s.members)


class NoPlanError(MeshError):
    """The nodes that are here now cannot run the model."""

    def __init__(self, message: str, missing: int = 0) -> None:
        super().__init__(message)
        self.missing = missing
        """Bytes of memory. 0 when memory is not the cause."""


def plan(
    manifest: Manifest,
    traits: Traits,
    head: Candidate,
    others: Sequence[Candidate],
    *,
    split: bool,
    max_rtt: float,
    previous: Layout = (),
) -> Plan:
    """Of the plans within `SLACK` of the least time a token, that with the fastest slowest stage.

    The head holds the first stage. Unless `split` is set, it keeps a model that it can hold,
    except where a peer's GPU would be quicker than the head's RAM. Ties keep nodes in their places
    in `previous`, the last topology, where they have the weights. Its cuts stay too
    unless they are clearly worse, since saved prefixes fit no others.
    """
    sizes = Sizes(manifest, traits)
    whole = sizes.memory(0, sizes.layers)
    alone = (
        f"The model needs {format_size(whole)}, and {head.name} lends {format_size(head.memory)}"
    )
    single = lay_out(sizes, [head], [0, sizes.layers], [f"{alone}, so it stays on one node."])
    fits = single.stages[0].ram <= head.ram
    if fits and not split and (single.on_gpus or not any(node.vram for node in others)):
        return single

    # numpy takes a tenth of a second to import, which a node's start does not wait for.
    from stagemesh.placement.cutting import Cutter

    objections = {node.id: _objection(head, node, max_rtt) for node in others}
    left_out = _at_most(3, [text for text in objections.values() if text])
    head, *peers = level_speeds([head, *(node for node in others if not objections[node.id])])
    rings = routes(sizes, head, peers, max_rtt)
    if split and not rings:
        cause = "needs a peer: join one with `mesh invite`" if manifest.cuts else "is impossible"
        detail = left_out if manifest.cuts else ["This model has no layer at which it can be cut."]
        raise NoPlanError(" ".join([f"A split {cause}.", *detail]))

    cutter = Cutter(sizes)
    timed = [(cutter.fastest(ring)[0] + ring_seconds(ring), ring) for ring in rings]
    least = min((seconds for seconds, _ in timed), default=math.inf)
    if fits and not split and single.seconds <= least * (1 + SLACK):
        return single
    if least == math.inf:
        missing = cutter.shortfall(rings if split else [(head,), *rings])
        lent = format_size(sum(node.memory for node in (head, *peers)))
        problem = (
            f"The model needs {format_size(missing)} more memory: it takes {format_size(whole)} in"
            f" one piece, and {'the nodes lend' if peers else f'{head.name} lends'} {lent}. Add a"
            " node, raise --max-memory, lower --ctx-size or --parallel, or use a smaller model."
        )
        raise NoPlanError(" ".join([problem, *left_out]), missing)

    def moved(ring: Sequence[Candidate]) -> int:
        return len(
            {*enumerate(node for node, _ in previous)} - {*enumerate(node.id for node in ring)}
        )

    slowest, limit = math.inf, least * (1 + SLACK)
    near = [(moved(ring), seconds, ring) for seconds, ring in timed if seconds <= limit]
    for *_, ring in sorted(near, key=lambda entry: entry[:2]):
        budget = limit - ring_seconds(ring)
        # A later ring has to be clearly better balanced.
        if cutter.fastest(ring, slowest * 0.99)[0] <= budget:
            route = ring
            slowest, bounds = cutter.balanced(ring, budget)
    why = f"{alone}, so it is split."
    if fits:
        why = "A split was asked for." if split else f"GPUs are quicker than {head.name}'s RAM."
    reasons = [
        why,
        f"The quickest plan takes {least * 1000:.1f} ms a token. Of those within {SLACK:.0%} of"
        f" that, this one has the fastest slowest stage ({slowest * 1000:.1f} ms), which sets the"
        " pace when windows are pipelined.",
        f"Links take {ring_seconds(route) * 1000:.1f} ms of each token.",
    ]
    known, before = {node.id: node for node in (head, *peers)}, dict(previous)
    new_gpu = any(node.vram and node.id not in before for node in route)
    if (
        before.get(head.id) == 0
        and not new_gpu
        and (kept := _again(sizes, previous, known, max_rtt))
    ):
        paces = kept.seconds / least, max(stage.seconds for stage in kept.stages) / slowest
        if max(paces) <= LOYALTY and list(before.values()) != bounds[:-1]:
            route, bounds = tuple(map(known.__getitem__, before)), [*before.values(), sizes.layers]
            reasons[1:] = ["It keeps its last cuts, since no others are clearly better."]
    used = {node.id for node in route}
    spares = [f"{node.name} is a spare." for node in peers if node.id not in used]
    return lay_out(sizes, route, bounds, [*reasons, *_at_most(3, spares), *left_out])


def _again(
    sizes: Sizes, layout: Layout, nodes: Mapping[str, Candidate], max_rtt: float
) -> Plan | None:
    """That layout's plan, if it is a split that can still be had."""
    bounds = [*(start for _, start in layout), sizes.layers]
    if len(layout) < 2 or not all(n in nodes and at in sizes.bounds[:-1] for n, at in layout):
        return None
    route = [nodes[node] for node, _ in layout]
    again = lay_out(sizes, route, bounds, ())
    fits = all(stage.ram <= node.ram for stage, node in zip(again.stages, route, strict=True))
    return again if fits and ring_seconds(route, max_rtt) < math.inf else None


def lay_out(
    sizes: Sizes, route: Sequence[Candidate], bounds: Sequence[int], reasons: Sequence[str]
) -> Plan:
    """The plan in which these nodes hold the layers between these bounds."""
    stages = []
    for node, (start, end) in zip(route, pairwise(bounds), strict=True):
        memory, cost = sizes.memory(start, end), sizes.cost(node, start, end)
        member = Member(node.id, node.name, 1, memory, cost.ram, cost.offload)
        stages.append(Placement((member,), start, end, cost.seconds))
    seconds = sum(stage.seconds for stage in stages) + ring_seconds(route)
    return Plan(tuple(stages), seconds, tuple(reasons))


def _objection(head: Candidate, node: Candidate, max_rtt: float) -> str:
    seconds = rtt(head, node)
    if seconds == math.inf:
        return f"{node.name} has no link to {head.name}."
    if seconds > max_rtt:
        return f"{node.name} is {seconds * 1000:.0f} ms away; --max-rtt-ms is {max_rtt * 1000:.0f}."
    return "" if node.memory > 0 else f"{node.name} has no memory left to lend."


def _at_most(count: int, sentences: list[str]) -> list[str]:
    more = len(sentences) - count
    return [*sentences[:count], f"So it is with {more} more."] if more > 1 else sentences
