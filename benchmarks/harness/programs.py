"""The outside programs of tests/programs.txt. A test that lacks one is skipped."""

import os
import shutil
from pathlib import Path

import pytest

_LINES = (Path(__file__).parents[2] / "tests" / "programs.txt").read_text().splitlines()
_ROWS = [line.split() for line in _LINES if not line.startswith("#")]
_LISTED = {names[0]: (package, names) for package, *names in _ROWS}

# Debian keeps nft off an ordinary user's path, though it works in that user's own namespaces.
os.environ["PATH"] += ":/usr/sbin:/sbin"


def find(program):
    _, names = _LISTED[program]
    return next(filter(None, map(shutil.which, names)), None)


def require(*programs):
    __tracebackhide__ = True  # so that the skip is reported at the test
    if packages := sorted({_LISTED[each][0] for each in programs if not find(each)}):
        pytest.skip(f"needs: apt-get install {' '.join(packages)}")
