"""Where a fault stops, and what a request is told of it."""

from stagemesh.errors import RequestError


def unavailable(message: str) -> RequestError:
    return RequestError(message, status=503, code="model_unavailable", retry_after=5)
