"""One tree of errors. A message names the thing, the cause and, if there is one, the next step."""

from collections.abc import Collection


class MeshError(Exception):
    """The base of every error that stagemesh raises on purpose."""


class UsageError(MeshError):
    """A user's mistake in a flag, file or model. The command prints it and exits 2."""


class StageError(MeshError):
    """A stage cannot go on. The head forms a new topology."""


class NoMemoryError(StageError):
    """A stage has run out of memory. Its node lends less, and the head plans again."""

    def __init__(self, message: str, gpus: Collection[str] = ()) -> None:
        """`gpus` names those on which it may have. With none, it was RAM."""
        super().__init__(message)
        self.gpus = gpus


class DeviceError(StageError):
    """These GPUs cannot be trusted with a stage. Its node stops lending them."""

    def __init__(self, message: str, gpus: Collection[str]) -> None:
        super().__init__(message)
        self.gpus = gpus


class LinkError(MeshError):
    """A link to another node could not be opened, or has ended."""


class NotAdmittedError(LinkError):
    """The other end answered, but is of another mesh, or will not have this node."""


class RequestError(MeshError):
    """One request has failed. A frontend renders this in its own API's shape.

    `status` is the HTTP status, `code` a stable word such as `context_length_exceeded`, and
    `param` the field at fault.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str = "invalid_request",
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after


def internal_error(request: str, node: str = "this node") -> RequestError:
    """All that a client is told of an exception that nobody foresaw."""
    message = f"The server failed. The log of {node} has the cause, under request {request}."
    return RequestError(message, status=500, code="internal_error")


def operator_only() -> RequestError:
    message = "Only the operator may do this: use an admin key, or `mesh` on the node's machine."
    return RequestError(message, status=403, code="operator_only")


def first_error(error: BaseException) -> BaseException:
    """Of the errors that come out of task groups, the one that set the others off."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
