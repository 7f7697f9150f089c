"""`/metrics`, in Prometheus's text format."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from anyio import to_thread
from msgspec import Struct

from stagemesh import FrontendSpec, Measurement, Mesh, SinkSpec, hookimpl

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

    from stagemesh_prometheus.metrics import Metrics


class Exporter(Struct, dict=True):
    """It has no keys. Both hooks get the same settings, so the sink and the route meet here."""

    @cached_property
    def metrics(self) -> "Metrics":
        from stagemesh_prometheus.metrics import Metrics

        return Metrics()

    def record(self, measurements: Sequence[Measurement]) -> None:
        self.metrics.record(measurements)

    def routes(self, mesh: Mesh) -> list["BaseRoute"]:
        from starlette.requests import Request
        from starlette.responses import Response
        from starlette.routing import Route

        metrics = self.metrics

        async def scrape(request: Request) -> Response:
            text = await to_thread.run_sync(metrics.render, mesh.status(), mesh.usage(here=True))
            return Response(text, media_type="text/plain; version=0.0.4")

        return [Route("/metrics", scrape)]


@hookimpl
def stagemesh_settings() -> type[Struct]:
    return Exporter


@hookimpl
def stagemesh_telemetry(settings: Exporter) -> list[SinkSpec]:
    return [SinkSpec("prometheus", lambda: settings)]


@hookimpl
def stagemesh_frontends(settings: Exporter) -> list[FrontendSpec]:
    return [FrontendSpec("prometheus", settings.routes)]
