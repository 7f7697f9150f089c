"""A dozen unlike architectures. benchmarks/architectures runs the same comparison on them all."""

import json
import subprocess
import sys

import pytest

from harness.architectures import HEADERS

INEXACT = {"kimi-linear"}


@pytest.mark.parametrize("name", HEADERS)
def test_stages_give_the_whole_models_logits(name):
    command = [sys.executable, "-m", "harness.architectures.compare", HEADERS[name]]
    ran = subprocess.run(command, cwd=HEADERS[name].parents[2], stdout=subprocess.PIPE, check=True)
    found = json.loads(ran.stdout)
    assert found["faults"] == []
    assert len(found["cuts"]) >= 2
    assert found["exact"] == (name not in INEXACT)
    assert found["rewind"] in {"any", "in flight"}
