"""Corrects the planner's arithmetic by what nodes have measured on their own GPUs.

The arithmetic proposes a plan. What a node then measures beyond it is taken from what that node
seems to lend, and the plan is made again. So a plan whose stages have all been measured fits.
"""

from collections import defaultdict
from collections.abc import Iterable

import structlog
from msgspec.structs import replace

from stagemesh.backend import Model, StageOptions
from stagemesh.errors import MeshError
from stagemesh.placement.plans import Member, Placement, Plan
from stagemesh.runtime.models.placing import Held, Placer
from stagemesh.runtime.serving.measuring import Sizing
from stagemesh.runtime.serving.projecting import KEPT_BYTES

_RAM = -1
"""In place of a GPU's number."""

log = structlog.get_logger()


class Measures:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._found: dict[tuple[str, Sizing], tuple[int, int, tuple[int, ...]]] = {}
        """By node and stage: a member's memory in all, in RAM, and on each GPU."""
        self._excess = defaultdict[StageOptions, dict[tuple[str, int], int]](dict)
        """By node and GPU, the most that any stage took beyond its estimate."""

    def debits(self, options: StageOptions) -> list[Held]:
        return [
            Held(node, -excess, ()) if gpu == _RAM else Held(node, 0, (*[0] * gpu, -excess))
            for (node, gpu), excess in self._excess[options].items()
        ]

    def corrected(self, options: StageOptions, plan: Plan) -> Plan:
        """With the bytes that were measured in place of those that were estimated."""

        def measured(stage: Placement, rank: int, member: Member) -> Member:
            if not (found := self._found.get((member.node, _sizing(options, stage, rank)))):
                return member
            offload = replace(member.offload, memory=found[2])
            return replace(member, memory=found[0], ram=found[1], offload=offload)

        stages = (
            replace(stage, members=tuple(measured(stage, *m) for m in enumerate(stage.members)))
            for stage in plan.stages
        )
        return replace(plan, stages=tuple(stages))

    async def learn(self, model: Model, options: StageOptions, stages: Iterable[Placement]) -> bool:
        """Whether anything was learnt. On a CPU alone, the traits are already such a measure."""
        learnt = False
        for stage in stages:
            for rank, member in enumerate(stage.members):
                sizing = _sizing(options, stage, rank)
                if member.offload.layers and (member.node, sizing) not in self._found:
                    learnt |= await self._learn(model, sizing, member)
        return learnt

    async def _learn(self, model: Model, sizing: Sizing, member: Member) -> bool:
        ram, vram, found = member.ram, member.offload.memory, None
        try:
            found = await self._placer.measure(member.node, model, sizing)
        except MeshError as error:
            why = "a stage could not be measured, so its memory is estimated"
            log.warning(why, node=member.name, reason=str(error))
        if found:
            first = not (sizing.start or sizing.share.rank)
            ram, vram = found.ram + KEPT_BYTES * (first and sizing.options.images), found.vram
            memory = ram + sum(vram)
            nodes = self._placer.nodes(False)
            if any(node.id == member.node and node.gpus.shared for node in nodes):
                ram = memory
            self._found[member.node, sizing] = memory, ram, vram
            log.debug("stage measured", node=member.name, ram=ram, vram=vram)

        # RAM gets no credit, since a stage that left the GPUs would then take more than is lent.
        beyond = {_RAM: max(ram - member.ram, 0)}
        for gpu, (taken, estimate) in enumerate(zip(vram, member.offload.memory, strict=False)):
            beyond |= {gpu: taken - estimate} if estimate else {}
        excess = self._excess[sizing.options]
        credited = any(excess.get((member.node, gpu), 0) < 0 for gpu in beyond)
        for gpu, size in beyond.items():
            excess[member.node, gpu] = max(size, excess.get((member.node, gpu), size))
        return bool(found) or credited


def _sizing(options: StageOptions, stage: Placement, rank: int) -> Sizing:
    offload = replace(stage.members[rank].offload, memory=())
    return Sizing(options, stage.start, stage.end, stage.share(rank), offload)
