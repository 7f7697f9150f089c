"""The export list is a promise, so it changes only together with the manual."""

import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import stagemesh

PAGE = Path(__file__).parents[2] / "docs/exports.md"


def test_the_exports_are_exactly_those_in_the_manual():
    rows = [line.split("|") for line in PAGE.read_text("utf-8").splitlines() if line[:1] == "|"]
    documented = [name for row in rows for name in re.findall(r"`(\w+)`", row[2])]
    assert sorted(stagemesh.__all__) == sorted(documented)


def test_nothing_else_is_public():
    public = {
        name
        for name, value in vars(stagemesh).items()
        if not name.startswith("_") and not isinstance(value, ModuleType)
    }
    assert public == set(stagemesh.__all__)
    assert Path(stagemesh.__file__).with_name("py.typed").exists()


def test_importing_them_loads_no_heavy_library():
    script = "import sys, stagemesh; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "httpx", "starlette", "uvicorn", "rich", "cryptography"} & set(loaded)
