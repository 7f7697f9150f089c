"""Counts lines of Python, for tests of how work grows that must not depend on a clock."""

import sys
from collections import Counter
from contextlib import contextmanager


@contextmanager
def lines_run():
    """Yields how many lines each module has run, on this thread."""
    lines = Counter()

    def count(frame, event, argument):
        lines[frame.f_globals.get("__name__", "")] += 1
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        yield lines
    finally:
        sys.settrace(tracer)
