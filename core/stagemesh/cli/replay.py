"""`mesh replay`."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import StageOptions
from stagemesh.cli.fetching import fetch
from stagemesh.cli.flags import configured
from stagemesh.cli.output import Json, out, print_json, table
from stagemesh.config.settings import DEFAULT_MODEL, NodeSettings, Strategy
from stagemesh.config.strategy import resolve_strategy
from stagemesh.config.values import read_template
from stagemesh.decoding.simulation import SimulatedRing
from stagemesh.errors import UsageError
from stagemesh.proposer import BatchSpec, ProposerSpec
from stagemesh.runtime.models.assessing import CPU_WIDTH
from stagemesh.runtime.models.draft_model import DraftModel
from stagemesh.runtime.models.speculation import bounds_for, hire
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.replay.scoring import Score, score, turns_of
from stagemesh.runtime.replay.traces import read_trace
from stagemesh.runtime.resources import hardware_of
from stagemesh.runtime.serving.ring import LocalStage
from stagemesh.runtime.serving.watchdog import Watchdog

MEMORY_SPEED = 12e9
"""Bytes a second that a small machine reads. A plain token reads every weight once."""


class Report(Struct, frozen=True, kw_only=True):
    answers: int
    tokens: int
    stages: int
    rtt_ms: float
    token_ms: float
    proposers: Sequence[Score]


@configured("model", "chat_template_file", "speculative", "cache_dir", "threads")
async def replay(
    settings: NodeSettings,
    plugins: Plugins,
    trace: Path,
    /,
    *,
    proposer: Annotated[Sequence[str], Parameter(metavar="NAME", show_default=False)] = (),
    rtt: Annotated[float, Parameter(metavar="MS")] = 0,
    stages: Annotated[int | None, Parameter(metavar="N")] = None,
    token_ms: Annotated[float | None, Parameter(metavar="MS")] = None,
    json: Json = False,
) -> None:
    """Score proposers on recorded conversations. Of the model, only its tokenizer is loaded.

    Parameters
    ----------
    trace
        JSON Lines of OpenAI messages, such as `mesh serve --record FILE` writes.
    proposer
        A proposer to score. Repeatable. By default, every one that needs no model to run and,
        with `--speculative-draft-model`, that model alone and under `auto`.
    rtt
        The round-trip time between nodes.
    stages
        How many nodes share the model. By default two with `--rtt`, and otherwise one.
    token_ms
        The time to compute one plain token. By default, estimated from the model's size.
    """
    stages = (2 if rtt else 1) if stages is None else stages
    _check_ring(stages, rtt, token_ms)
    if len(settings.models) > 1:
        raise UsageError("mesh replay uses one model's tokenizer. Choose it with --model.")
    (chosen,) = settings.models or [replace(settings.defaults, model=DEFAULT_MODEL)]
    strategies = _strategies(proposer, chosen.strategy, plugins)
    conversations = list(read_trace(trace))  # A broken line is reported before any download.

    backend, record = await fetch(chosen.model, settings, plugins)
    model = record.model
    tokenizer = await backend.tokenizer(model, read_template(chosen.chat_template_file))
    turns = await turns_of(conversations, tokenizer)
    if not turns:
        raise UsageError(f"The trace {trace} is empty. Record one with mesh serve --record FILE.")

    token_ms = token_ms or max(model.manifest.size / MEMORY_SPEED * 1000, 1)
    scores, vocabulary = [], tokenizer.size
    async with AsyncExitStack() as stack:
        small = None
        if (ref := chosen.strategy.draft_model) and any(each.batch for each in strategies.values()):
            longest = max(len(job.prompt) + len(answer) for job, answer in turns)
            small = await _start(ref, longest, settings, plugins, stack)
        for name, each in strategies.items():
            proposers = [hire(each.proposer, each, tokenizer)] if each.proposer else []
            proposers += [hire(each.batch, each, tokenizer, small)] if each.batch else []
            ring = SimulatedRing(bounds_for(each), vocabulary, stages, token_ms / 1000, rtt / 1000)
            scores.append(await score(name, proposers, turns, ring, vocabulary))
    report = Report(
        answers=len(turns),
        tokens=sum(len(answer) for _, answer in turns),
        stages=stages,
        rtt_ms=rtt,
        token_ms=token_ms,
        proposers=sorted(scores, key=lambda each: -each.speedup),
    )
    (print_json if json else _show)(report)


def _check_ring(stages: int, rtt: float, token_ms: float | None) -> None:
    for flag, value, low, high in (
        ("--stages", stages, 1, 64),
        ("--rtt", rtt, 0, 60_000),
        ("--token-ms", 1 if token_ms is None else token_ms, 0.01, 60_000),
    ):
        if not low <= value <= high:
            raise UsageError(f"{flag} is {value:g}, but must be from {low} to {high:,}.")
    if rtt and stages == 1:
        raise UsageError("--rtt has no effect on one stage. Raise --stages, or leave one out.")


def _strategies(names: Sequence[str], given: Strategy, plugins: Plugins) -> dict[str, Strategy]:
    """The window's bounds hold for all. N-gram bounds are those of the proposer they were for."""
    if not names and given.sources and not given.auto:
        names = [given.strategy]
    kinds = ProposerSpec | BatchSpec if given.draft_model else ProposerSpec
    able = [spec.name for spec in plugins.proposers.values() if isinstance(spec, kinds)]
    needy = plugins.proposers.keys() - able
    strategies = {}
    for name in names or [*able, *["auto"] * bool(given.draft_model)]:
        spec = plugins.proposers.get(name.lower())
        modelled = given.draft_model and (name.lower() == "auto" or isinstance(spec, BatchSpec))
        table = {"strategy": name} | ({"draft_model": given.draft_model} if modelled else {})
        usual = Strategy(sources=()) if name.lower() in needy else resolve_strategy(table, plugins)
        sources = tuple(filter(None, (usual.proposer, usual.batch if modelled else None)))
        if not sources or (usual.attached and not usual.auto):
            raise UsageError(
                f"{name} cannot be replayed with a tokenizer alone. Choose from {', '.join(able)}, "
                "give a --speculative-draft-model, or measure it with mesh bench."
            )
        bounded = given if given.proposer is usual.proposer else usual
        label = "auto" if usual.auto and modelled else (usual.proposer or usual.sources[-1]).name
        strategies[label] = replace(
            given, sources=sources, ngram_min=bounded.ngram_min, ngram_max=bounded.ngram_max
        )
    return strategies


async def _start(
    ref: str, longest: int, settings: NodeSettings, plugins: Plugins, stack: AsyncExitStack
) -> DraftModel:
    """The draft model runs for real, for texts of up to so many tokens."""
    backend, record = await fetch(ref, settings, plugins)
    model, layers = record.model, range(record.model.manifest.layers)
    small = DraftModel(record.id, backend, model, await backend.tokenizer(model))
    fit = await small.fit(StageOptions(context=longest + 2 * CPU_WIDTH, slots=1, width=CPU_WIDTH))
    opening = backend.stage(model, layers, fit.options, hardware_of(settings))
    stage = await stack.enter_async_context(opening)
    await small.use(fit, LocalStage(stage, model.manifest, layers, fit.options, Watchdog()))
    return small


def _show(report: Report) -> None:
    ring = f"{report.stages} stages, {report.rtt_ms:g} ms apart" if report.stages > 1 else "1 stage"
    out.print(f"Answers: {report.answers:,}. Tokens: {report.tokens:,}.")
    out.print(f"Ring: {ring}, computing a plain token in {report.token_ms:,.1f} ms.\n")
    rows = table("proposer", ">drafted", ">accepted", ">tokens a trip", ">lookup", ">speed-up")
    for each in report.proposers:
        rows.add_row(
            each.proposer,
            f"{each.drafted:,}",
            f"{each.acceptance:.1%}",
            f"{each.tokens_per_round_trip:.2f}",
            f"{each.lookup_microseconds:,.1f} µs",
            f"{each.speedup:.2f}x",
        )
    out.print(rows)
