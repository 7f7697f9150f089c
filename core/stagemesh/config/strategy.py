"""Turns a `[speculative]` table into a strategy that will run, or says why it cannot."""

import math
from collections.abc import Mapping

import structlog

from stagemesh.config.installed import Plugins
from stagemesh.config.settings import SPECULATIVE_SETTINGS, Strategy
from stagemesh.config.sources import Given, Layer, Rank, from_flags
from stagemesh.config.spelling import suggest
from stagemesh.errors import UsageError
from stagemesh.proposer import AttachedSpec, BatchSpec, ProposerSpec, SourceSpec

_BOUNDS = ("ngram_min", "ngram_max")


def resolve_strategy(table: Mapping[str, object], plugins: Plugins) -> Strategy:
    """The strategy of a table such as `{"strategy": "suffix", "ngram_min": 5}`."""
    return resolve(from_flags(table), plugins)


def resolve(layer: Layer, plugins: Plugins) -> Strategy:
    keys = {name: given for name, given in layer.items() if name in SPECULATIVE_SETTINGS}
    chosen = keys.pop("strategy", Given("auto", "strategy", Rank.FILE))
    name = chosen.value.lower()
    if name == "disabled":
        if idle := [given.origin for given in keys.values() if given.rank >= chosen.rank]:
            structlog.get_logger().warning(
                f"{chosen.origin} is disabled, which turns off {', '.join(idle)}."
            )
        return Strategy(strategy=name, sources=())

    def rule_out(key: str, advice: str) -> None:
        """A strategy overrides what it inherits, but not what is set beside or above it."""
        given = keys.pop(key, None)
        if given and given.rank >= chosen.rank:
            raise UsageError(
                f"{given.origin} has no effect when {chosen.origin} is {name}. {advice}"
            )

    auto = name == "auto"
    offered = sorted(plugins.proposers.values(), key=lambda spec: -spec.automatic)
    offered = [spec for spec in offered if spec.automatic > 0]
    lookups = [spec for spec in offered if isinstance(spec, ProposerSpec)]
    named = [] if auto else [_find(each, chosen, plugins) for each in name.split("+", 1)]
    attached = [spec for spec in (offered if auto else named[:1]) if isinstance(spec, AttachedSpec)]
    if named[1:] and (not attached or isinstance(named[1], AttachedSpec)):
        raise UsageError(
            f"{chosen.origin} is {name}, but only a drafter that is attached to the model can be "
            f'extended, and by no other. Use "auto" to combine {named[0].name} with others.'
        )
    own = next((spec for spec in named if not isinstance(spec, AttachedSpec)), None)
    picked, bound = keys.get("ngram_proposer"), keys.get("ngram_max") or keys.get("ngram_min")
    if picked and own and _find(picked.value, picked, plugins) is not own:
        rule_out("ngram_proposer", f"{picked.value} contradicts it: remove one of the two.")
    elif picked and not own:
        if isinstance(found := _find(picked.value, picked, plugins), AttachedSpec):
            raise UsageError(f"{picked.origin} cannot be {picked.value}. Make that the strategy.")
        own = found
    # Bounds that an attached drafter's strategy merely inherits do not ask for an extension.
    elif bound and not own and (auto or bound.rank >= chosen.rank):
        own = _implied(keys, bound, lookups, plugins)
    elif auto:
        own = next(iter(lookups), None)

    batched = [spec for spec in offered if auto and isinstance(spec, BatchSpec)][:1]
    sources = tuple(dict.fromkeys(filter(None, (*attached, own, *batched))))
    proposer = own if isinstance(own, ProposerSpec) else None
    if isinstance(own, BatchSpec) and "draft_model" not in keys:
        raise UsageError(
            f"The {own.name} proposer needs a model. "
            "Set speculative.draft_model, or --speculative-draft-model."
        )
    if all(isinstance(spec, ProposerSpec) for spec in sources):
        rule_out("draft_model", 'Use strategy = "auto", or remove it.')
    if not (auto or (attached and own)):
        rule_out("extension_max_tokens", "It is for `auto`, and for one that extends a drafter.")
    if not (proposer and proposer.ngram):
        for key in _BOUNDS:
            rule_out(key, "That proposer matches no n-grams, so remove it.")

    _check_order(keys, "verify_window_min_tokens", "verify_window_max_tokens")
    _check_order(keys, "verify_window_min_tokens", "ngram_max_proposal_tokens")
    values = {key: given.value for key, given in keys.items()}
    values |= _bounds(keys, proposer, plugins) if proposer else {}
    return Strategy(strategy=name, sources=sources, auto=auto, **values)


def _find(name: str, given: Given, plugins: Plugins) -> SourceSpec:
    known = {
        alias.lower(): spec
        for spec in plugins.proposers.values()
        for alias in (spec.name, *spec.aliases)
    }
    if name.lower() in known:
        return known[name.lower()]
    advice = " ".join(plugins.skipped) or suggest(name, [*known, "auto", "disabled"])
    raise UsageError(
        f"{given.origin} asks for the proposer {name!r}, which is not installed. {advice}"
    )


def _implied(
    keys: Layer, bound: Given, lookups: list[ProposerSpec], plugins: Plugins
) -> ProposerSpec:
    """The proposer that n-gram bounds mean: the one for the shortest matches that they allow."""
    reach = {spec.name: spec.ngram.highest for spec in lookups if spec.ngram}
    if not reach:
        advice = " ".join(plugins.skipped) or "Name one with ngram_proposer."
        raise UsageError(f"{bound.origin} is set, but no proposer of n-grams is at hand. {advice}")
    longest = keys["ngram_max"].value if "ngram_max" in keys else math.inf
    fitting = [name for name in reach if longest <= reach[name]]
    best = min(fitting, key=reach.__getitem__, default=next(iter(reach)))
    return next(spec for spec in lookups if spec.name == best)


def _bounds(keys: Layer, proposer: ProposerSpec, plugins: Plugins) -> dict[str, int]:
    if not (allowed := proposer.ngram):
        return {}
    for given in filter(None, map(keys.get, reversed(_BOUNDS))):
        if allowed.lowest <= given.value <= allowed.highest:
            continue
        too_long = given.value > allowed.highest
        limit = f"at most {allowed.highest}" if too_long else f"at least {allowed.lowest}"
        change = "lower it" if too_long else "raise it"
        others = [
            f'Use ngram_proposer = "{spec.name}" or {change}'
            for spec in plugins.proposers.values()
            if isinstance(spec, ProposerSpec)
            and spec.ngram
            and spec.ngram.lowest <= given.value <= spec.ngram.highest
        ]
        raise UsageError(
            f"{given.origin} is {given.value}, but the {proposer.name} proposer matches {limit} "
            f"tokens. {others[0] if others else change.capitalize()}."
        )
    _check_order(keys, *_BOUNDS)
    low, high = (keys[key].value if key in keys else None for key in _BOUNDS)
    # An omitted bound gives way to the one that was written.
    return {
        "ngram_min": low or min(allowed.default_min, high or allowed.highest),
        "ngram_max": high or max(allowed.default_max, low or allowed.lowest),
    }


def _check_order(keys: Layer, lesser: str, greater: str) -> None:
    low, high = keys.get(lesser), keys.get(greater)
    if low and high and low.value > high.value:
        raise UsageError(
            f"{low.origin} is {low.value}, which is more than {high.origin}, {high.value}. "
            "Lower the one or raise the other."
        )
