"""Errors in OpenAI's shape."""

from stagemesh import RequestError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> object:
    other = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, other)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def unsupported(param: str, why: str = "") -> RequestError:
    """For a field that would change the answer."""
    message = f"{param} is not supported{why and ': '}{why}."
    return RequestError(message, code="unsupported_parameter", param=param)
