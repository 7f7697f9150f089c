"""Errors, as they come out of task groups."""


def first_error(error: BaseException) -> BaseException:
    """The one that set the others off."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
