"""Plans for a model that is larger than its nodes' memory, and leaves some experts on their disks.

Each node is planned as if it had more memory, by its part of what is missing. What it then holds
beyond its real memory stays on its disk.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from msgspec.structs import replace

from stagemesh.backend import Manifest, Traits
from stagemesh.config.settings import SplitMode
from stagemesh.config.values import format_size
from stagemesh.placement.costs import Candidate, Sizes
from stagemesh.placement.plans import NoPlanError, Placement, Plan
from stagemesh.placement.teams import obstacle

SLOWEST = 2.0
"""A plan with more seconds for a token is refused, unless the disk has been asked for."""

TRIES = 8

Place = Callable[[Sequence[Candidate], SplitMode], Plan]
"""Plans in memory for these nodes, the head first."""


class Spiller:
    def __init__(self, manifest: Manifest, traits: Traits) -> None:
        assert traits.disk
        names = {*traits.disk.blobs}
        self._least, self._division = traits.disk.least, traits.division
        self._blobs = [blob for blob in manifest.blobs if blob.name in names]
        experts, others = [0] * manifest.layers, [0] * manifest.layers
        for blob in manifest.blobs:
            if blob.layers and blob.name not in traits.ram_blobs:
                (experts if blob.name in names else others)[max(blob.layers)] += blob.size
        layers = zip(traits.work_bytes, others, experts, strict=True)
        self._routed = max(median((work - rest) / own for work, rest, own in layers if own), 1e-3)
        """The part of the experts that one token reads."""
        self._whole = Sizes(manifest, traits).memory(0, manifest.layers)
        self._experts = sum(experts)
        self._layer = self._whole // manifest.layers
        self._scratch = traits.scratch_bytes

    def plan(self, nodes: Sequence[Candidate], place: Place, mode: SplitMode) -> Plan:
        """The quickest, however slow that is."""
        # Memory that a GPU shares is worth more as a cache of all layers than with a few whole.
        nodes = [
            replace(n, gpus=replace(n.gpus, cpu_moe=n.gpus.shared or n.gpus.cpu_moe)) for n in nodes
        ]
        if found := [*self._plans(nodes, place, mode)]:
            best = min(found, key=lambda plan: plan.seconds)
            if not best.on_disk:
                return best
            return replace(best, reasons=tuple(self._reasons(best, nodes)))
        if not any(node.disk_speed for node in nodes):
            raise NoPlanError("Experts could stay on a disk of known speed (disk_gb_s).", 1)
        least = self._whole - self._experts + self._least
        lent = sum(node.memory for node in nodes)
        raise NoPlanError(
            f"Even with its experts on disk it needs {format_size(least)} in one piece.",
            max(least - lent, 1),
        )

    def _plans(self, nodes: Sequence[Candidate], place: Place, mode: SplitMode) -> Iterator[Plan]:
        """The nodes of a shared stage read at the same time. By layers, they take turns."""
        speeds = [node.disk_speed for node in nodes]
        ways: list[tuple[Sequence[Candidate], SplitMode, Sequence[float]]] = []
        if mode != "tensor":
            ways.append((nodes, "layer", speeds))
            if len({*speeds}) > 1:  # the fastest disk first
                ways.append((nodes, "layer", [(each / max(speeds)) ** 16 for each in speeds]))
            if nodes[1:]:  # a small peer may cost more than it saves
                ways.append((nodes[:1], "layer", speeds[:1]))
        if mode == "tensor":
            ways.append((nodes, mode, speeds))
        elif mode == "auto" and self._division:
            wired = _wired(nodes)
            if any(node.wirables for node in wired):
                ways.append((wired, "tensor", speeds))
        for way in ways:
            if plan := self._plan(place, *way):
                yield plan

    def _plan(
        self, place: Place, nodes: Sequence[Candidate], mode: SplitMode, parts: Sequence[float]
    ) -> Plan | None:
        missing = max(self._whole - sum(node.memory for node in nodes), 0)
        most = self._most(nodes, self._least // (len(nodes) if mode == "tensor" else 1))
        for attempt in range(TRIES):
            more = _spread(missing, most, parts) if attempt < TRIES - 1 else most
            larger = [replace(n, ram=n.ram + each) for n, each in zip(nodes, more, strict=True)]
            try:
                plan = place(larger, mode)
                if mode == "tensor" and nodes[1:] and not plan.shares:
                    raise NoPlanError("Shares need a little more than layers.", 1)
            except NoPlanError as error:
                if not error.missing or more == most:
                    return None
                missing += max(error.missing, (self._layer << attempt) // 4)
                continue
            known = {node.id: node for node in nodes}
            stages = [self._charged(stage, known) for stage in plan.stages]
            if not all(stages):
                return None
            charged = tuple(filter(None, stages))
            return Plan(
                charged, plan.seconds + sum(stage.reading for stage in charged), plan.reasons
            )
        return None

    def _most(self, nodes: Sequence[Candidate], least: int) -> list[int]:
        """What each could leave on disk, if all else of as many layers is to stay in memory."""
        rest = max(self._whole - self._experts - self._scratch, 1)
        spare = (max(node.memory - self._scratch - least, 0) for node in nodes)
        most = (min(each * self._experts // rest, self._experts) for each in spare)
        return [each * bool(node.disk_speed) for each, node in zip(most, nodes, strict=True)]

    def _charged(self, stage: Placement, nodes: dict[str, Candidate]) -> Placement | None:
        """With each node's real memory, and its disk's time. None if one lacks even so."""
        members, reading = [], 0.0
        for rank, member in enumerate(stage.members):
            node, offload = nodes[member.node], member.offload
            if (on_disk := member.ram - node.ram) > 0:
                in_ram = range(
                    stage.start, stage.end - sum(offload.layers) + offload.cpu_expert_layers
                )
                blobs = [blob for blob in self._blobs if max(blob.layers) in in_ram]
                sliced = self._division.sliced if self._division and stage.members[1:] else {}
                share, whole = stage.share(rank), sum(blob.size for blob in blobs)
                own = sum(sliced[b.name].size(share) if b.name in sliced else b.size for b in blobs)
                if on_disk > own * (1 - self._least / max(whole, 1)):
                    return None
                reading = max(reading, on_disk * self._routed / node.disk_speed)
                member = replace(
                    member, memory=member.memory - on_disk, ram=node.ram, on_disk=on_disk
                )
            members.append(member)
        return replace(
            stage, members=tuple(members), seconds=stage.seconds + reading, reading=reading
        )

    def _reasons(self, plan: Plan, nodes: Sequence[Candidate]) -> Iterator[str]:
        speeds, lent = {n.id: n.disk_speed for n in nodes}, sum(node.memory for node in nodes)
        yield (
            f"The model needs {format_size(self._whole)}, and {format_size(lent)} is lent, so"
            f" {format_size(plan.on_disk)} of its experts stay on disk."
        )
        for member in (member for member in plan.members if member.on_disk):
            speed = speeds[member.node] / 1e9
            yield f"{member.name} reads {format_size(member.on_disk)} at {speed:.2f} GB/s."
        reading = sum(stage.reading for stage in plan.stages)
        yield (
            f"Disks take {reading * 1000:.1f} ms of each token if all experts are equally likely,"
            " and less where text keeps to some."
        )


def usable(plan: Plan) -> Plan:
    """Raises `NoPlanError` if it is too slow."""
    if plan.on_disk and plan.seconds > SLOWEST:
        raise NoPlanError(
            f"With {format_size(plan.on_disk)} of its experts on disk it would write about"
            f" {1 / plan.seconds:.2g} tokens a second. --experts-on-disk runs it all the same.",
            plan.on_disk,
        )
    return plan


def _spread(total: int, most: Sequence[int], parts: Sequence[float]) -> list[int]:
    """In proportion to `parts`, as far as `most` allows."""
    given = [0] * len(most)
    left = sorted((n for n, part in enumerate(parts) if part), key=lambda n: most[n] / parts[n])
    for done, n in enumerate(left):
        given[n] = min(most[n], math.ceil(total * parts[n] / sum(parts[m] for m in left[done:])))
        total -= given[n]
    return given


def _wired(nodes: Sequence[Candidate]) -> list[Candidate]:
    """With only the links across which a stage is shared unasked."""
    return [
        replace(
            a, wirables=frozenset(b.id for b in nodes if b is not a and not obstacle(a, b, False))
        )
        for a in nodes
    ]
