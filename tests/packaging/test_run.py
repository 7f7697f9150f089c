"""What ./run says while it installs, with a stand-in for pip."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOG = """\
  Installing collected packages: scikit-build-core
  -- Downloading llama.cpp f5e6915c2
  [0/2] Re-checking globbed directories...
  [1/2] Building CXX object a[1].cpp.o
  [2/2] Linking CXX shared library lib.so
Installing collected packages: stagemesh
"""


def run(checkout, status):
    for folder in ("core", "patches", "plugins", "packaging", ".venv/bin"):
        (checkout / folder).mkdir(parents=True, exist_ok=True)
    for path in ("run", "packaging/prerequisites.sh"):
        shutil.copy(ROOT / path, checkout / path)
    for name in ("CMakeLists.txt", "pins.json", "pyproject.toml", "requirements.lock"):
        (checkout / name).touch()
    pip = f'[ "$1" = -c ] && exit; printf %s "{LOG}"; exit {status}'
    for name, script in {"python": pip, "mesh": 'echo "mesh $*"'}.items():
        (checkout / ".venv/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (checkout / ".venv/bin" / name).chmod(0o755)
    return subprocess.run([checkout / "run", "--version"], capture_output=True, text=True)


def test_it_counts_the_steps_of_the_first_install_and_then_starts_at_once(tmp_path):
    first = run(tmp_path, 0)
    assert first.stdout == "mesh --version\n"
    assert first.stderr.splitlines()[1:] == [
        "Downloading llama.cpp",
        "Compiling: 1 of 2",
        "Compiling: 2 of 2",
        "Installing the Python packages",
    ]
    assert (tmp_path / ".venv/install.log").read_text() == LOG
    assert run(tmp_path, 1).stderr == ""


def test_an_install_that_fails_shows_its_log_and_is_tried_again(tmp_path):
    failed = run(tmp_path, 1)
    assert (failed.returncode, failed.stdout) == (2, "")
    assert f"{LOG}The install failed." in failed.stderr
    assert "Compiling: 1 of 2" in run(tmp_path, 0).stderr
