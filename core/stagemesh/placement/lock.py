"""The topology lock: a placement that is followed exactly, or not at all."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stagemesh.backend import Manifest, Traits
from stagemesh.config.values import format_size
from stagemesh.errors import UsageError
from stagemesh.placement.costs import Candidate, Sizes, rtt
from stagemesh.placement.planner import NoPlanError, Plan, lay_out

VERSION = 1

_Name = Annotated[str, Meta(min_length=1)]


class LockedStage(Struct, frozen=True, forbid_unknown_fields=True):
    node: _Name
    """A node's name or id."""
    layer_start: int
    layer_end: int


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
        _check_stages(lock.stages)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(
            f"The topology lock {source} is not valid: {error}. `mesh plan REF --lock` writes one."
        ) from None
    return lock


def follow(
    lock: Lock, manifest: Manifest, traits: Traits, head: Candidate, others: Sequence[Candidate]
) -> Plan:
    """Raise `UsageError` if the lock can never fit the model, `NoPlanError` if it cannot now."""
    _check_model(lock, manifest)
    route = [_find(stage.node, [head, *others]) for stage in lock.stages]
    if route[0].id != head.id:
        raise NoPlanError(
            f"The topology lock gives the first stage to {route[0].name}, so the model must be"
            f" served from there, not from {head.name}."
        )
    for a, b in pairwise([*route, head]):
        if sum(node.id == a.id for node in route) > 1:
            raise NoPlanError(f"The topology lock names {a.name} twice, by name and by id.")
        if rtt(a, b) == math.inf:
            raise NoPlanError(f"The topology lock needs a link from {a.name} to {b.name}.")
    bounds = [0, *(stage.layer_end for stage in lock.stages)]
    locked = lay_out(Sizes(manifest, traits), route, bounds, ["The topology lock sets the stages."])
    for node, stage in zip(route, locked.stages, strict=True):
        if (missing := stage.ram - node.ram) > 0:
            raise NoPlanError(
                f"{node.name} needs {format_size(missing)} more memory for layers {stage.start} to"
                f" {stage.end - 1}, which the topology lock gives it. Raise its --max-memory,"
                " lower --ctx-size or --parallel, or give it fewer layers.",
                missing,
            )
    return locked


def lock_for(model_id: str, manifest: Manifest, plan: Plan) -> Lock:
    """The lock that pins a plan of two or more stages."""
    names = Counter(stage.name.casefold() for stage in plan.stages)
    stages = tuple(
        LockedStage(s.name if names[s.name.casefold()] == 1 else s.node, s.start, s.end)
        for s in plan.stages
    )
    sha256 = manifest.bare_sha256
    assert isinstance(sha256, str)
    return Lock(version=VERSION, model=model_id, manifest_sha256=sha256, stages=stages)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the field {key!r} is given twice")
    return dict(pairs)


def _check_stages(stages: Sequence[LockedStage]) -> None:
    if len(stages) < 2:
        raise ValueError("`stages` needs at least two entries")
    reached, seen = 0, set()
    for index, stage in enumerate(stages):
        if stage.layer_start != reached:
            raise ValueError(
                f"stages[{index}].layer_start is {stage.layer_start}, but must be {reached} so that"
                " every layer is held once"
            )
        if stage.layer_end <= reached:
            raise ValueError(f"stages[{index}].layer_end must be above its layer_start")
        if stage.node.casefold() in seen:
            raise ValueError(f"stages[{index}].node is {stage.node!r}, which already has a stage")
        reached = stage.layer_end
        seen.add(stage.node.casefold())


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
