"""What systemd makes of the unit without running it. packaging/systemd/check runs it."""

import shutil
import subprocess
from pathlib import Path

from harness.programs import require

UNIT = Path(__file__).parents[3] / "packaging/systemd/stagemesh.service"


def analyze(*arguments):
    require("systemd-analyze")
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


def test_systemd_knows_every_line(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/stagemesh/bin/mesh", shutil.which("true")))
    verdict = analyze("verify", "--recursive-errors=no", unit)
    assert verdict.returncode == 0, verdict.stderr
    assert UNIT.name not in verdict.stderr


def test_the_exposure_is_at_most_two():
    verdict = analyze("security", "--offline=true", "--threshold=20", UNIT)
    assert verdict.returncode == 0, verdict.stdout
