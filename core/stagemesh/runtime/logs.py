"""Logs go to standard error, one event a line."""

import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener
from typing import Literal

import structlog
from structlog.typing import EventDict, Processor

BACKLOG = 10_000
LAST_LINES_SECONDS = 2.0


class _CurrentStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since progress bars replace it while they show."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except (OSError, ValueError):
            self.handleError(record)


def configure_logs(log_format: Literal["console", "json"], level: str = "info") -> None:
    """Route structlog's events, and other libraries' warnings, through one renderer."""
    as_json = log_format == "json"
    annotate: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso" if as_json else "%H:%M:%S", utc=as_json),
    ]
    # Tracebacks are plain: richer ones show local variables, and so prompts and secrets.
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
    )
    render: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if as_json
        else [_escape_controls, console]
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler = _CurrentStderr()
    handler.setFormatter(
        formatter(
            foreign_pre_chain=annotate, processors=[formatter.remove_processors_meta, *render]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    ours = logging.getLogger("stagemesh")
    ours.setLevel(level.upper())
    structlog.configure(
        processors=[*annotate, formatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(ours.level),
        logger_factory=lambda *_: ours,
    )


class _Backlog(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


@contextmanager
def logging_on_a_thread() -> Iterator[None]:
    """A full pipe or a stalled journal then costs the lines past `BACKLOG`, and not the node."""
    handlers, lines = logging.root.handlers, queue.Queue[logging.LogRecord](BACKLOG)
    logging.root.handlers = [backlog := _Backlog(lines)]
    backlog.setFormatter(handlers[0].formatter if handlers else None)
    (writer := QueueListener(lines, _CurrentStderr())).start()
    try:
        yield
    finally:
        logging.root.handlers = handlers
        (stopping := threading.Thread(target=writer.stop, daemon=True)).start()
        stopping.join(LAST_LINES_SECONDS)


def _escape_controls(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Keep a name that a peer or client chose from forging a line or driving the terminal."""
    return {
        key: repr(value)[1:-1] if isinstance(value, str) and not value.isprintable() else value
        for key, value in event.items()
    }
