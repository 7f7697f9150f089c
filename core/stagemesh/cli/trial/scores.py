"""Turns the benchmark's samples into one row for each workload and strategy."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from msgspec import Struct

from stagemesh import ModelStatus
from stagemesh.cli.completion import Answer


class Sample(Struct, frozen=True):
    """An answer, and its model's status on either side, if the server is a stagemesh head."""

    answer: Answer
    before: ModelStatus | None = None
    after: ModelStatus | None = None


class Score(Struct, frozen=True, kw_only=True):
    """Speeds and times are medians over the runs, and the rest is over all of them together."""

    workload: str
    strategy: str
    runs: int
    tokens: int
    decode_tok_s: float
    request_tok_s: float
    first_token_ms: float
    acceptance: float | None
    lookup_us: float | None
    windows: int | None
    windows_refilled: int | None
    windows_wasted: int | None
    stage_busy: tuple[float, ...]
    """For each stage, the share of the requests' time in which it computed."""
    node_waiting: tuple[float, ...]
    """For each node of a shared stage, the share of that time in which it waited for the others."""
    matched: int | None
    """How many answers equal the first strategy's. None for that strategy itself."""


def score(
    workload: str, strategy: str, samples: Sequence[Sample], reference: Sequence[Sample] | None
) -> Score:
    answers = [sample.answer for sample in samples]
    spans = [(s.before, s.after) for s in samples if s.before and s.after]
    counters = [(a.counters, b.counters) for a, b in spans if a.counters and b.counters]

    def grown(name: str) -> Any:
        return sum(getattr(b, name) - getattr(a, name) for a, b in counters) if counters else None

    drafted = sum(answer.timings.draft_n for answer in answers)
    seconds = sum(answer.seconds for answer in answers)
    accepted = sum(answer.timings.draft_n_accepted for answer in answers)
    return Score(
        workload=workload,
        strategy=strategy,
        runs=len(answers),
        tokens=sum(answer.tokens for answer in answers),
        decode_tok_s=median(answer.decode_speed for answer in answers),
        request_tok_s=median(answer.tokens / answer.seconds for answer in answers),
        first_token_ms=1000 * median(answer.first_token_seconds for answer in answers),
        acceptance=accepted / drafted if drafted else None,
        lookup_us=1e6 * grown("lookup_seconds") / grown("lookups") if grown("lookups") else None,
        windows=grown("windows"),
        windows_refilled=grown("windows_refilled"),
        windows_wasted=grown("windows_wasted"),
        stage_busy=_parts(spans, _busy, seconds),
        node_waiting=_parts(spans, _waiting, seconds),
        matched=None
        if reference is None
        else sum(a.text == b.answer.text for a, b in zip(answers, reference, strict=True)),
    )


def _busy(status: ModelStatus) -> list[float]:
    return [stage.busy_seconds for stage in status.stages if stage.node]  # unless it is redacted


def _waiting(status: ModelStatus) -> list[float]:
    shared = (stage for stage in status.stages if len(stage.shares) > 1)
    return [share.waiting_seconds for stage in shared for share in stage.shares]


def _parts(
    spans: Sequence[tuple[ModelStatus, ModelStatus]],
    read: Callable[[ModelStatus], list[float]],
    seconds: float,
) -> tuple[float, ...]:
    """How much each of some clocks ran. Nothing, if the topology changed on the way."""
    if len({status.generation for span in spans for status in span}) != 1:
        return ()
    grown = ([b - a for a, b in zip(*map(read, span), strict=True)] for span in spans)
    return tuple(sum(each) / seconds for each in zip(*grown, strict=True))
