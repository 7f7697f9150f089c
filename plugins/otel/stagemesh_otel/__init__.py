"""A trace for each request, with a span for each stage, sent to an OpenTelemetry collector."""

from typing import Annotated

from msgspec import Meta, Struct

from stagemesh import SinkSpec, UsageError, hookimpl


class Settings(Struct, frozen=True):
    endpoint: Annotated[str, Meta(pattern=r"^https?://[^/\s]+")] | None = None
    """The collector's OTLP/HTTP address, such as `http://localhost:4318`. Unset, it is off."""
    service_name: str = "stagemesh"


@hookimpl
def stagemesh_settings() -> type[Struct]:
    return Settings


@hookimpl
def stagemesh_telemetry(settings: Settings) -> list[SinkSpec]:
    if settings.endpoint is None:
        if settings != Settings():
            raise UsageError("[plugins.otel] has no endpoint. Give your collector's address.")
        return []
    try:
        from stagemesh_otel.spans import SpanSink
    except ModuleNotFoundError as error:
        raise UsageError(
            f"[plugins.otel] needs {error.name}, which is not installed. "
            "Install stagemesh with its extra: stagemesh[otel]."
        ) from None
    url = settings.endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    return [SinkSpec("otel", lambda: SpanSink(url, settings.service_name))]
