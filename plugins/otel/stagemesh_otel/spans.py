"""Gathers a request's frames by stage, and writes its spans once it has ended."""

from collections.abc import Sequence

from msgspec import Struct
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

from stagemesh import FrameTraced, Measurement, RequestEnded

_OPEN_REQUESTS = (
    4096  # Stale frames come back after their request has ended, and are never claimed.
)
_FINE = {"stop", "length", "tool_calls", "cancelled"}


class _Work(Struct):
    start: float
    end: float = 0.0
    busy: float = 0.0
    frames: int = 0
    wasted: int = 0


class SpanSink:
    def __init__(self, url: str, service: str) -> None:
        # No flush at exit: a collector that is down must not keep a node from stopping.
        provider = TracerProvider(
            resource=Resource.create({"service.name": service}), shutdown_on_exit=False
        )
        exporter = OTLPSpanExporter(url)
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
        self._tracer = provider.get_tracer("stagemesh")
        self._work: dict[str, dict[tuple[int, str], _Work]] = {}

    def record(self, measurements: Sequence[Measurement]) -> None:
        for each in measurements:
            if isinstance(each, FrameTraced):
                self._gather(each)
            elif isinstance(each, RequestEnded):
                self._write(each)
        while len(self._work) > _OPEN_REQUESTS:
            del self._work[next(iter(self._work))]

    def _gather(self, frame: FrameTraced) -> None:
        for request in filter(None, frame.requests):
            stages = self._work[request] = self._work.pop(request, {})
            for span in frame.spans:
                work = stages.setdefault((span.stage, span.node), _Work(span.start))
                work.end = span.start + span.seconds
                work.busy += span.seconds
                work.frames += 1
                work.wasted += frame.wasted

    def _write(self, ended: RequestEnded) -> None:
        about = {"gen_ai.request.model": ended.model, "stagemesh.request": ended.request}
        root = self._tracer.start_span(
            "request", kind=SpanKind.SERVER, start_time=_nanoseconds(ended.start), attributes=about
        )
        root.set_attribute("stagemesh.outcome", ended.outcome)
        if ended.outcome not in _FINE:
            root.set_status(StatusCode.ERROR, ended.outcome)
        if ended.first_token_seconds is not None:
            at = ended.start + ended.first_token_seconds
            root.add_event("first token", timestamp=_nanoseconds(at))
        if timings := ended.timings:
            root.set_attributes(
                {
                    "gen_ai.usage.input_tokens": timings.prompt_n + timings.cache_n,
                    "gen_ai.usage.output_tokens": timings.predicted_n,
                    "stagemesh.cached_tokens": timings.cache_n,
                    "stagemesh.drafted_tokens": timings.draft_n,
                    "stagemesh.accepted_tokens": timings.draft_n_accepted,
                    "stagemesh.strategy": timings.speculative_strategy,
                }
            )
        for (_, node), work in self._work.pop(ended.request, {}).items():
            self._tracer.start_span(
                "stage",
                set_span_in_context(root),
                start_time=_nanoseconds(work.start),
                attributes={
                    "stagemesh.node": node,
                    "stagemesh.busy_seconds": work.busy,
                    "stagemesh.frames": work.frames,
                    "stagemesh.frames_wasted": work.wasted,
                },
            ).end(_nanoseconds(work.end))
        root.end(_nanoseconds(ended.start + ended.seconds))


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
