"""Chooses among one node, layers, shares and mixtures. Values in, a value out."""

import math
from collections.abc import Sequence
from itertools import combinations, groupby

from msgspec.structs import replace

from stagemesh.backend import Manifest, Traits
from stagemesh.config.settings import SplitMode
from stagemesh.config.values import format_size
from stagemesh.errors import UsageError
from stagemesh.placement import reasons
from stagemesh.placement.costs import Candidate, Sizes, level_speeds, ring_seconds, rtt
from stagemesh.placement.layers import SLACK, at_most, by_layers, objection, plain
from stagemesh.placement.plans import Layout, NoPlanError, Plan
from stagemesh.placement.shares import Divider
from stagemesh.placement.teams import Team, obstacle

WORTH_MOVING = 0.75
"""A model leaves the nodes that it has only if a token would then take this part of its time."""

TWIN_NOISE = 1 / 3
"""How much slower a processor seems if it is probed while its memory is busy."""

PROMPT_TOKENS = 2
"""How many tokens of a prompt are taken to be computed for each one that is written."""


def plan(
    manifest: Manifest,
    traits: Traits,
    head: Candidate,
    others: Sequence[Candidate],
    *,
    split: bool,
    max_rtt: float,
    previous: Layout = (),
    mode: SplitMode = "auto",
) -> Plan:
    """With `split`, it has two nodes at least. The last topology, `previous`, stays unless it is
    clearly worse, since its nodes have the weights and saved prefixes fit no other."""
    sizes, forced = Sizes(manifest, traits), mode == "tensor"
    if forced and not traits.division:
        raise UsageError(
            f"--split-mode tensor cannot hold, since the layers of this {manifest.architecture}"
            " model cannot be divided among nodes. Use --split-mode layer or auto."
        )
    layered, problem = None, NoPlanError("")
    try:
        layered = by_layers(sizes, head, others, split=split, max_rtt=max_rtt, previous=previous)
    except NoPlanError as error:
        problem = error
        if split and traits.division and mode != "layer" and not (manifest.cuts or others):
            problem = NoPlanError("A split needs a peer: join one with `mesh invite`.")
    # An encoder computes only wide frames, in which layers keep every node as busy.
    wanted = forced or (mode == "auto" and manifest.purpose == "generate")
    peers = [node for node in others if not objection(head, node, max_rtt)]
    notes = [reasons.INDIVISIBLE] if wanted and peers else []
    if wanted and traits.division and peers:
        nodes = level([head, *peers])
        found, missing = _with_shares(
            manifest, traits, nodes, layered, forced=forced, max_rtt=max_rtt, previous=previous
        )
        notes = at_most(3, reasons.obstacles(head, peers, forced))
        kept = _kept(manifest, traits, previous, nodes, forced, max_rtt)
        chosen = _choose(found, layered, kept, previous, forced)
        if chosen and chosen.shares:
            spares = [f"{node.name} is a spare." for node in peers if node.id not in chosen.nodes]
            why = reasons.for_shares(chosen, layered, traits, forced, chosen is kept)
            return replace(chosen, reasons=(*why, *at_most(3, spares), *notes))
        if found and layered:
            notes.insert(0, reasons.against_shares(min(found, key=_burden), layered))
        if missing and (forced or not (layered or problem.missing)):
            lack = f"The model needs about {format_size(missing)} more memory to be shared."
            problem = NoPlanError(f"{lack} {reasons.MORE_MEMORY}", missing)
        elif forced:
            problem = NoPlanError(" ".join(["--split-mode tensor needs another peer.", *notes]))
    if not layered or (forced and split):
        raise problem
    return replace(layered, reasons=(*layered.reasons, *notes))


def level(nodes: Sequence[Candidate]) -> list[Candidate]:
    """The slowest node sets a shared stage's pace, so processors of a kind get a wider margin."""
    twins = {
        node.id: node
        for kind in {node.arithmetic for node in nodes} - {""}
        for node in level_speeds([n for n in nodes if n.arithmetic == kind], TWIN_NOISE)
    }
    return level_speeds([twins.get(node.id, node) for node in nodes])


def lay_out(
    manifest: Manifest, traits: Traits, layout: Layout, nodes: Sequence[Candidate], *why: str
) -> Plan:
    """That very layout, whether or not it fits."""
    sizes, known = Sizes(manifest, traits), {node.id: node for node in nodes}
    groups = [list(seats) for _, seats in groupby(layout, lambda seat: seat.start)]
    ends, stages = [*(seats[0].start for seats in groups[1:]), sizes.layers], []
    for seats, end in zip(groups, ends, strict=True):
        if seats[1:]:
            assert traits.division
            members = level([known[seat.node] for seat in seats])
            team = Team(Divider(manifest, traits, traits.division), members)
            stages.append(team.stage(tuple(seat.weight for seat in seats), seats[0].start, end))
        else:
            stages.append(plain(sizes, known[seats[0].node], seats[0].start, end))
    links = ring_seconds([known[stage.node] for stage in stages])
    return Plan(tuple(stages), sum(stage.seconds for stage in stages) + links, why)


def _with_shares(
    manifest: Manifest,
    traits: Traits,
    nodes: Sequence[Candidate],
    layered: Plan | None,
    *,
    forced: bool,
    max_rtt: float,
    previous: Layout,
) -> tuple[list[Plan], int]:
    """The plans that fit, and the least memory that one of the others lacks."""
    if not any(node.wirables for node in nodes):
        return [], 0
    # numpy takes a tenth of a second to import, which a node's start does not wait for.
    from stagemesh.placement.grouping import Grouper

    assert traits.division
    sizes, divider = Sizes(manifest, traits), Divider(manifest, traits, traits.division)
    grouper = Grouper(
        sizes, divider, nodes[0], nodes[1:], forced=forced, max_rtt=max_rtt, previous=previous
    )
    return grouper.plans(layered.seconds if layered and not forced else math.inf), grouper.missing


def _choose(
    found: Sequence[Plan], layered: Plan | None, kept: Plan | None, previous: Layout, forced: bool
) -> Plan | None:
    if forced:
        best = min(found, key=lambda plan: (*_spread(plan), _burden(plan)), default=kept)
        kept = kept if kept and best and _spread(kept) <= _spread(best) else None
    else:
        alone = layered if layered and len(layered.members) == 1 else None
        if layered and (alone or layered.layout == tuple(previous)):
            found = [plan for plan in found if plan.seconds <= WORTH_MOVING * layered.seconds]
        plans = [layered, *found] if layered else found
        limit = min(map(_burden, plans), default=0) * (1 + SLACK / 2)
        near = [plan for plan in plans if _burden(plan) <= limit]
        best = min(near, key=lambda p: (p is layered, len(p.members), _burden(p)), default=kept)
        if best and layered and _burden(layered) <= _burden(best):
            best = layered
        kept = None if kept and alone and _burden(kept) > _burden(alone) else kept
    return kept if kept and best and _burden(best) >= WORTH_MOVING * _burden(kept) else best


def _spread(plan: Plan) -> tuple[int, int]:
    """Least for the most nodes in shares, and then for the fewest stages."""
    return -plan.sharers, len(plan.stages)


def _burden(plan: Plan) -> float:
    """A token's time, and the time for which its part of a prompt is held up by links."""
    held_up = (max(0, stage.sending - stage.prompting) for stage in plan.stages)
    return plan.seconds + PROMPT_TOKENS * sum(held_up)


def _kept(
    manifest: Manifest,
    traits: Traits,
    layout: Layout,
    nodes: Sequence[Candidate],
    forced: bool,
    max_rtt: float,
) -> Plan | None:
    """That layout's plan, if it has shares and can still be had."""
    known, starts = {node.id: node for node in nodes}, {seat.start for seat in layout}
    if len(starts) == len(layout) or layout[0].node != nodes[0].id:
        return None
    if not all(seat.node in known and seat.start in (0, *manifest.cuts) for seat in layout):
        return None
    for one, other in combinations(layout, 2):
        a, b = known[one.node], known[other.node]
        if one.start == other.start and (obstacle(a, b, forced) or rtt(a, b) > max_rtt):
            return None
    again = lay_out(manifest, traits, layout, nodes)
    linked = ring_seconds([known[stage.node] for stage in again.stages], max_rtt) < math.inf
    return again if linked and all(m.ram <= known[m.node].ram for m in again.members) else None
