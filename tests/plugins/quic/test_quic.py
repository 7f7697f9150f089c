import subprocess
import sys
from pathlib import Path

from harness.namespaces import Lan


def test_the_transport_passes_its_suite_in_a_namespace():
    suite = Path(__file__).with_name("isolated.py")
    with Lan() as lan:
        command = [*lan.unplugged().prefix, sys.executable, "-m", "pytest", "-q", suite]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
