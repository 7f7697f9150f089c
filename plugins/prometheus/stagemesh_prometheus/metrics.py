"""Histograms that measurements fill, and the figures that are read off the node's status."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from stagemesh import Measurement, ModelStatus, RequestEnded, Status, Usage

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
GONE_SECONDS = 900
"""How long a model's series outlast it, so that every scraper sees their last values."""
MAX_MODELS = 256
"""Only a scrape shows which models have gone, and there may never be one."""

_TOTALS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "generated_tokens": "Tokens in answers.",
    "windows": "Windows sent round the ring.",
    "windows_refilled": "Windows sent while another of their sequence was in flight.",
    "windows_wasted": "Windows that were stale when they came back.",
    "pauses": "Times that an answer gave its slot to another caller.",
    "tiles_encoded": "Images, or parts of one, that went through the projector.",
    "failovers": "Times that a stage was lost while the model was ready.",
}
_PROPOSER_TOTALS = {
    "drafted_tokens": "Drafted tokens that were put to the test.",
    "accepted_tokens": "Drafted tokens that were right.",
    "lookups": "Times that the proposer was asked for a draft.",
    "lookup_seconds": "Time spent waiting for the proposer.",
}
_KEY_TOTALS = {
    "requests": "A key's requests through this node.",
    "prompt_tokens": "Tokens in their prompts.",
    "completion_tokens": "Tokens in their answers.",
}

Rows = Iterable[tuple[Sequence[str], float]]


class Metrics:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._seen: dict[str, float] = {}
        """When each model that has series last ended a request or was in the status."""
        self._outcomes: dict[str, set[str]] = {}
        self._registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(
                name, meaning, ["model"], "stagemesh", registry=registry, buckets=buckets
            )

        self._first_token = histogram("first_token_seconds", "From a request to its first token.")
        self._token = histogram(
            "token_seconds",
            "The mean time for each later token of an answer.",
            (0.001, 0.0025, *_SECONDS[:9]),
        )
        self._request = histogram("request_seconds", "From a request to its end.")
        self._requests = Counter(
            "requests",
            "Requests that have ended.",
            ["model", "outcome"],
            "stagemesh",
            registry=registry,
        )

    def record(self, measurements: Sequence[Measurement]) -> None:
        with self._lock:
            for each in measurements:
                if isinstance(each, RequestEnded):
                    self._count(each)
            while len(self._seen) > MAX_MODELS:
                self._forget(min(self._seen, key=self._seen.__getitem__))

    def render(self, status: Status, usage: Sequence[Usage] = ()) -> bytes:
        present, now = {*status.stored, *(model.id for model in status.models)}, self._clock()
        with self._lock:
            for model, seen in list(self._seen.items()):
                if model in present:
                    self._seen[model] = now
                elif now - seen > GONE_SECONDS and not status.redacted:
                    self._forget(model)
        return generate_latest(_Snapshot(status, usage, self._registry))

    def _count(self, ended: RequestEnded) -> None:
        model = ended.model
        self._seen[model] = self._clock()
        self._outcomes.setdefault(model, set()).add(ended.outcome)
        self._requests.labels(model, ended.outcome).inc()
        self._request.labels(model).observe(ended.seconds)
        if ended.first_token_seconds is not None:
            self._first_token.labels(model).observe(ended.first_token_seconds)
        if ended.timings and ended.timings.predicted_per_second:
            self._token.labels(model).observe(1 / ended.timings.predicted_per_second)

    def _forget(self, model: str) -> None:
        del self._seen[model]
        for outcome in self._outcomes.pop(model):
            self._requests.remove(model, outcome)
        for histogram in (self._request, self._first_token, self._token):
            with suppress(KeyError):  # which older clients raise for a series that never began
                histogram.remove(model)


class _Snapshot:
    def __init__(self, status: Status, usage: Sequence[Usage], measured: CollectorRegistry) -> None:
        self._status = status
        self._usage = usage
        self._measured = measured

    def collect(self) -> Iterator[Metric]:
        status = self._status
        shown = {*status.stored, *(model.id for model in status.models)}
        for family in self._measured.collect():
            if status.redacted:
                family.samples = [each for each in family.samples if each.labels["model"] in shown]
            yield family
        yield _gauge("ready", "Whether /readyz succeeds.", [], [([], status.ready)])
        for name, meaning in _KEY_TOTALS.items():
            rows = [([row.name], getattr(row, name)) for row in self._usage]
            yield _counter(f"key_{name}", meaning, ["key"], rows)
        # Only a model's head reports it, so that a sum over nodes counts nothing twice.
        models = [model for model in status.models if model.head_id == status.node.id]
        yield from self._of_models(models)
        if not status.redacted:
            yield from self._of_machines(models)

    def _of_machines(self, models: Sequence[ModelStatus]) -> Iterator[Metric]:
        status = self._status
        yield _gauge(
            "memory_free_bytes",
            "Memory that this node would still lend.",
            ["kind"],
            [(["ram"], status.node.memory_free), (["vram"], status.node.vram_free)],
        )
        yield _gauge(
            "peer_rtt_seconds",
            "The round trip to a peer.",
            ["peer", "peer_id", "transport"],
            (([p.name, p.id, p.transport], p.rtt_ms / 1000) for p in status.peers),
        )
        yield _counter(
            "stage_busy_seconds",
            "Time that a stage has spent computing.",
            ["model", "node", "layers"],
            (
                ([model.id, s.node, f"{s.layer_start}-{s.layer_end}"], s.busy_seconds)
                for model in models
                for s in model.stages
            ),
        )

    def _of_models(self, models: Sequence[ModelStatus]) -> Iterator[Metric]:
        for name, meaning, values in (
            ("model_ready", "Whether the model is ready.", [m.state == "ready" for m in models]),
            ("active_requests", "Requests being served.", [m.active_requests for m in models]),
            ("queued_requests", "Requests that wait.", [m.queued_requests for m in models]),
        ):
            yield _gauge(
                name, meaning, ["model"], zip(([m.id] for m in models), values, strict=True)
            )
        counted = [(m.id, m.speculative_strategy, m.counters) for m in models if m.counters]
        for name, meaning in _TOTALS.items():
            rows = [([model], getattr(totals, name)) for model, _, totals in counted]
            yield _counter(name, meaning, ["model"], rows)
        for name, meaning in _PROPOSER_TOTALS.items():
            rows = [([model, by], getattr(totals, name)) for model, by, totals in counted]
            yield _counter(name, meaning, ["model", "proposer"], rows)


def _gauge(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"stagemesh_{name}", meaning, labels=labels), rows)


def _counter(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"stagemesh_{name}", meaning, labels=labels), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        family.add_metric(labels, value)
    return family
