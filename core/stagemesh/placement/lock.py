"""The topology lock: a placement that is followed exactly, or not at all."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stagemesh.backend import Manifest, Traits
from stagemesh.config.settings import SplitMode
from stagemesh.config.values import format_size
from stagemesh.errors import UsageError
from stagemesh.placement.costs import Candidate, rtt
from stagemesh.placement.planner import lay_out
from stagemesh.placement.plans import NoPlanError, Plan, Seat
from stagemesh.placement.teams import is_wirable
from stagemesh.sharing import MAX_SHARES

VERSION = 2
"""Version 1 has no shares."""

_Name = Annotated[str, Meta(min_length=1)]


class LockedStage(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    node: _Name
    """A node's name or id."""
    layer_start: int
    layer_end: int
    shares: dict[_Name, Annotated[int, Meta(ge=1, le=1000)]] | None = None
    """The proportions of all the nodes that compute it, of which `node` leads."""

    @property
    def weights(self) -> dict[str, int]:
        """By node, the leader first."""
        return {self.node: 1} | (self.shares or {})


class Lock(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    version: Annotated[int, Meta(ge=1)]
    model: _Name
    """A model id or REF."""
    manifest_sha256: Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")] | None = None
    stages: tuple[LockedStage, ...]


def parse_lock(text: str, source: str) -> Lock:
    """Check all that can be checked without the model. `source` names the file in errors."""
    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats)
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(f"it has version {version}, which needs a newer stagemesh")
        lock = msgspec.convert(fields, Lock)
        if lock.version < 2 and any(stage.shares for stage in lock.stages):
            raise ValueError("`shares` needs version 2")
        _check_stages(lock.stages)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(
            f"The topology lock {source} is not valid: {error}. `mesh plan REF --lock` writes one."
        ) from None
    return lock


def follow(
    lock: Lock,
    manifest: Manifest,
    traits: Traits,
    head: Candidate,
    others: Sequence[Candidate],
    mode: SplitMode = "auto",
) -> Plan:
    """Raise `UsageError` if the lock can never fit the model, `NoPlanError` if it cannot now."""
    _check_model(lock, manifest)
    _check_shares(lock, traits, mode)
    teams = [[_find(name, [head, *others]) for name in stage.weights] for stage in lock.stages]
    nodes = [node for team in teams for node in team]
    if nodes[0].id != head.id:
        raise NoPlanError(
            f"The topology lock gives the first stage to {nodes[0].name}, so the model must be"
            f" served from there, not from {head.name}."
        )
    for a, b in combinations(nodes, 2):
        if a.id == b.id:
            raise NoPlanError(f"The topology lock names {a.name} twice, by name and by id.")
    for a, b in pairwise([*(team[0] for team in teams), head]):
        if a.id != b.id and rtt(a, b) == math.inf:
            raise NoPlanError(f"The topology lock needs a link from {a.name} to {b.name}.")
    for a, b in (pair for team in teams for pair in combinations(team, 2)):
        if not is_wirable(a, b):
            raise NoPlanError(
                f"The topology lock has {a.name} and {b.name} share a stage, which needs a direct"
                " TCP link between them."
            )
    seats = [
        Seat(node.id, stage.layer_start, weight)
        for stage, team in zip(lock.stages, teams, strict=True)
        for node, weight in zip(team, stage.weights.values(), strict=True)
    ]
    locked = lay_out(manifest, traits, seats, nodes, "The topology lock sets the stages.")
    for team, stage in zip(teams, locked.stages, strict=True):
        for node, member in zip(team, stage.members, strict=True):
            if (missing := member.ram - node.ram) > 0:
                less = "a smaller share" if team[1:] else "fewer layers"
                raise NoPlanError(
                    f"{node.name} needs {format_size(missing)} more memory for layers {stage.start}"
                    f" to {stage.end - 1}, which the topology lock gives it. Raise its"
                    f" --max-memory, lower --ctx-size or --parallel, or give it {less}.",
                    missing,
                )
    return locked


def lock_for(model_id: str, manifest: Manifest, plan: Plan) -> Lock:
    """The lock that pins a plan of two or more nodes."""
    names = Counter(member.name.casefold() for member in plan.members)
    stages = []
    for stage in plan.stages:
        shares = {
            m.name if names[m.name.casefold()] == 1 else m.node: m.weight for m in stage.members
        }
        leader, *rest = shares
        stages.append(LockedStage(leader, stage.start, stage.end, shares if rest else None))
    sha256 = manifest.bare_sha256
    assert isinstance(sha256, str)
    return Lock(version=VERSION, model=model_id, manifest_sha256=sha256, stages=tuple(stages))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the field {key!r} is given twice")
    return dict(pairs)


def _check_stages(stages: Sequence[LockedStage]) -> None:
    if len(stages) < 2 and not any(stage.shares is not None for stage in stages):
        raise ValueError("`stages` needs at least two entries, or one with `shares`")
    reached, seen = 0, set()
    for index, stage in enumerate(stages):
        if stage.layer_start != reached:
            raise ValueError(
                f"stages[{index}].layer_start is {stage.layer_start}, but must be {reached} so that"
                " every layer is held once"
            )
        if stage.layer_end <= reached:
            raise ValueError(f"stages[{index}].layer_end must be above its layer_start")
        if stage.shares is not None and not 2 <= len(stage.shares) <= MAX_SHARES:
            raise ValueError(f"stages[{index}].shares needs from 2 to {MAX_SHARES} nodes")
        if stage.shares and stage.node not in stage.shares:
            raise ValueError(f"stages[{index}].shares lacks its leader, {stage.node!r}")
        for node in stage.weights:
            if node.casefold() in seen:
                raise ValueError(f"stages[{index}] names {node!r}, which already has a stage")
            seen.add(node.casefold())
        reached = stage.layer_end


def _check_shares(lock: Lock, traits: Traits, mode: SplitMode) -> None:
    shares = any(stage.shares for stage in lock.stages)
    if shares and not traits.division:
        raise UsageError(
            f"The topology lock has `shares`, but the layers of {lock.model} cannot be divided."
            " Write a new one with `mesh plan REF --lock`."
        )
    if mode == ("layer" if shares else "tensor"):
        raise UsageError(
            f"--split-mode is {mode}, but the topology lock has {'' if shares else 'no '}`shares`."
            " Leave one of them out."
        )


def _check_model(lock: Lock, manifest: Manifest) -> None:
    again = "Correct it, or write a new one with `mesh plan REF --lock`."
    if lock.manifest_sha256 and lock.manifest_sha256.lower() not in (
        manifest.bare_sha256,
        manifest.sha256,
    ):
        raise UsageError(
            f"The topology lock's manifest_sha256 is {lock.manifest_sha256}, but the weights of"
            f" {lock.model} have {manifest.bare_sha256}. {again}"
        )
    if (end := lock.stages[-1].layer_end) != manifest.layers:
        raise UsageError(
            f"The topology lock's last layer_end is {end}, but {lock.model} has {manifest.layers}"
            f" layers. {again}"
        )
    for stage in lock.stages[1:]:
        if stage.layer_start not in manifest.cuts:
            legal = ", ".join(map(str, manifest.cuts)) or "none"
            raise UsageError(
                f"The topology lock starts a stage at layer {stage.layer_start}, where {lock.model}"
                f" cannot be cut (legal cuts: {legal}). {again}"
            )


def _find(wanted: str, nodes: Sequence[Candidate]) -> Candidate:
    key = wanted.casefold()
    found = [node for node in nodes if key in (node.id.casefold(), node.name.casefold())]
    if not found:
        raise NoPlanError(f"The topology lock needs the node {wanted!r}, which is not available.")
    if len(found) > 1:
        ids = ", ".join(node.id for node in found)
        raise NoPlanError(
            f"The topology lock names {wanted!r}, but {len(found)} nodes have that name. Rename"
            f" one with --name, or lock by id: {ids}."
        )
    return found[0]
