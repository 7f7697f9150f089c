"""Says why a plan has shares, or has none."""

from collections.abc import Iterator, Sequence

from stagemesh.backend import Traits
from stagemesh.placement.costs import Candidate
from stagemesh.placement.plans import Plan
from stagemesh.placement.teams import obstacle

INDIVISIBLE = "This model's layers cannot be divided, so no stage is shared."
MORE_MEMORY = (
    "Add a node, raise --max-memory, lower --ctx-size or --parallel, or use a smaller model."
)


def obstacles(head: Candidate, peers: Sequence[Candidate], forced: bool) -> list[str]:
    return [
        f"{peer.name} shares no stage with {head.name}, since their link {cause}."
        for peer in peers
        if (cause := obstacle(head, peer, forced))
    ]


def for_shares(
    plan: Plan, layered: Plan | None, traits: Traits, forced: bool, kept: bool
) -> Iterator[str]:
    if forced:
        yield "Shares were asked for."
    if layered:
        yield f"With shares a token takes {_ms(plan.seconds)}, and {_other(layered)}."
    else:
        yield "The model cannot be placed by layers alone."
    if kept:
        yield "It keeps its last shares, since no others are clearly better."
    exchanging = sum(stage.exchanging for stage in plan.stages)
    yield f"Exchanges within stages take {_ms(exchanging)} of each token."
    if len(plan.stages) > 1:
        between = plan.seconds - sum(stage.seconds for stage in plan.stages)
        yield f"Links between stages take {_ms(between)}."
    if traits.division and traits.division.undivided:
        yield f"Every node of a stage computes these whole: {', '.join(traits.division.undivided)}."
    if bound := _link_bound(plan):
        yield f"{bound} If long prompts matter most, --split-mode layer may be quicker."


def against_shares(plan: Plan, layered: Plan) -> str:
    exchanging = sum(stage.exchanging for stage in plan.stages)
    text = f"With shares a token would take {_ms(plan.seconds)}, {_ms(exchanging)} in exchanges."
    if plan.seconds >= layered.seconds:
        return text
    if bound := _link_bound(plan):
        return f"{text} {bound}"
    return f"{text} A model moves only if that saves a quarter of a token's time."


def _link_bound(plan: Plan) -> str:
    sending = max(stage.sending for stage in plan.stages)
    if sending <= max(stage.prompting for stage in plan.stages):
        return ""
    return f"With shares, the links hold a prompt to about {1 / sending:.0f} tokens a second."


def _other(layered: Plan) -> str:
    how = "by layers" if len(layered.stages) > 1 else f"on {layered.stages[0].name} alone"
    return f"{_ms(layered.seconds)} {how}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"
