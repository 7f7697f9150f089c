"""Downloads and imports as bars on a terminal, and as a few log lines anywhere else."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from stagemesh.backend import Progress

LOGGED_STEPS = 4


@contextmanager
def show_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    bars = _Bars()
    try:
        yield bars
    finally:
        bars.close()


class _Lines:
    def __init__(self) -> None:
        self._logged: dict[str, int] = {}

    def __call__(self, what: str, done: int, total: int) -> None:
        step = LOGGED_STEPS * done // total if total else 0
        if self._logged.get(what) != step:
            self._logged[what] = step
            structlog.get_logger().info(what, bytes_done=done, bytes_total=total)


class _Bars:
    """It holds the terminal only while some work is unfinished."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._lock = threading.Lock()

    def __call__(self, what: str, done: int, total: int) -> None:
        with self._lock:
            if what not in self._tasks:
                if 0 < total <= done:
                    return
                self._tasks[what] = self._display.add_task(what, total=None, completed=done)
                self._display.start()
            self._display.update(self._tasks[what], completed=done, total=total or None)
            if self._display.finished:
                self.close()

    def close(self) -> None:
        if self._tasks:
            self._display.stop()
        while self._tasks:
            self._display.remove_task(self._tasks.popitem()[1])
