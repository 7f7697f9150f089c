"""The sizes of cache to try, when the user has left them to be fitted to memory."""

from collections.abc import Sequence

from stagemesh.backend import Manifest
from stagemesh.placement.plans import Plan

CONTEXT_FLOOR = 8192
"""The context is shortened as far as this for speed, and further only so that a model fits."""

# Context, requests at once, and spare slots for the prefix cache. Context is given up late: a
# request can wait for a slot, but one that is too long can only be refused.
_LADDER = (
    (32768, 4, 2),
    (32768, 4, 1),
    (32768, 2, 1),
    (16384, 2, 1),
    (16384, 2, 0),
    (8192, 2, 1),
    (8192, 2, 0),
    (8192, 1, 0),
    (4096, 1, 0),
    (2048, 1, 0),
)


def choices(
    manifest: Manifest, ctx_size: int | None, parallel: int | None
) -> Sequence[tuple[int, int, int]]:
    """Each (context, parallel, slots) to try, the most generous first."""
    rungs = (
        (ctx_size or min(context, manifest.context), parallel or width, (parallel or width) + spare)
        for context, width, spare in _LADDER
    )
    return list(dict.fromkeys(rungs))


def quickest(plans: Sequence[Plan]) -> Plan:
    """Of those within 1% of the quickest, the first that is wholly on GPUs, or else the first."""
    limit = min(plan.seconds for plan in plans) * 1.01
    return max((plan for plan in plans if plan.seconds <= limit), key=lambda plan: plan.on_gpus)
