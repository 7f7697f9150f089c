"""`mesh replay`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.cli.flags import configured
from stagemesh.cli.output import Json, out, print_json, table
from stagemesh.config.settings import DEFAULT_MODEL, NodeSettings, Strategy
from stagemesh.config.strategy import resolve_strategy
from stagemesh.config.values import read_text
from stagemesh.errors import UsageError
from stagemesh.runtime.answering.scoring import Score, score, turns_of
from stagemesh.runtime.answering.traces import read_trace
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.progress import show_progress
from stagemesh.runtime.weights import resolving
from stagemesh.runtime.weights.store import ModelStore

MEMORY_SPEED = 12e9
"""Bytes a second that a small machine reads. A plain token reads every weight once."""


class Report(Struct, frozen=True, kw_only=True):
    answers: int
    tokens: int
    stages: int
    rtt_ms: float
    token_ms: float
    proposers: Sequence[Score]


@configured("model", "chat_template_file", "speculative", "cache_dir")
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
    """Score proposers on recorded conversations. Only the model's tokenizer is loaded.

    Parameters
    ----------
    trace
        JSON Lines of OpenAI messages, such as `mesh serve --record FILE` writes.
    proposer
        A proposer to score. Repeatable. By default, every one that needs no model to run.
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

    backend, store = plugins.backend_for(chosen.model), ModelStore(settings.cache_dir)
    with show_progress() as progress:
        model = (await resolving.resolve(backend, chosen.model, store, progress)).model
    file = chosen.chat_template_file
    tokenizer = await backend.tokenizer(model, read_text(file, "chat template") if file else None)
    turns = await turns_of(conversations, tokenizer)
    if not turns:
        raise UsageError(f"The trace {trace} is empty. Record one with mesh serve --record FILE.")

    token_ms = token_ms or max(sum(b.size for b in model.manifest.blobs) / MEMORY_SPEED * 1000, 1)
    scores = [
        score(each, turns, tokenizer, stages=stages, step_seconds=token_ms / 1000, rtt=rtt / 1000)
        for each in strategies
    ]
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


def _strategies(names: Sequence[str], given: Strategy, plugins: Plugins) -> list[Strategy]:
    """The window's bounds hold for all. N-gram bounds are those of the proposer they were for."""
    if not names and given.proposer and not given.auto:
        names = [given.strategy]
    able = [s.name for s in plugins.proposers.values() if not (s.native or s.needs_draft_model)]
    needy = {name for name in plugins.proposers if name not in able}
    strategies = {}
    for name in names or able:
        usual = None if name.lower() in needy else resolve_strategy({"strategy": name}, plugins)
        if not (usual and usual.proposer) or usual.mtp:
            raise UsageError(
                f"{name} cannot be replayed with a tokenizer alone. Choose from {', '.join(able)}, "
                "or measure it with mesh bench."
            )
        bounded = given if given.proposer is usual.proposer else usual
        strategies[usual.proposer.name] = replace(
            given, proposer=usual.proposer, ngram_min=bounded.ngram_min, ngram_max=bounded.ngram_max
        )
    return list(strategies.values())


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
