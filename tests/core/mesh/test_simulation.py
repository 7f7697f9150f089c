"""Schedules of lost nodes, exceptions and commands. To run more, or replay one with its logs:

STAGEMESH_SCHEDULES=1000 pytest tests/core/mesh/test_simulation.py
STAGEMESH_SEED=17 pytest tests/core/mesh/test_simulation.py
"""

import logging
import os
import shutil
from collections import Counter

import pytest
import structlog

from core.mesh.schedule import Schedule

BATCH = 100
SCHEDULES = int(os.environ.get("STAGEMESH_SCHEDULES", 100))


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_every_request_ends_with_the_right_text_or_a_clear_error(first, tmp_path, request):
    if seed := os.environ.get("STAGEMESH_SEED"):
        if int(seed) // BATCH * BATCH % SCHEDULES != first:
            pytest.skip("another batch holds that seed")
        Schedule(tmp_path, int(seed)).run()
        return
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    request.addfinalizer(structlog.reset_defaults)
    tally = Counter()
    for seed in range(first, first + BATCH):
        try:
            tally += Schedule(tmp_path / "mesh", seed).run()
        except Exception as error:
            error.add_note(f"STAGEMESH_SEED={seed}")
            raise
        shutil.rmtree(tmp_path / "mesh")
    print(dict(tally))
    assert tally["right"] > BATCH
    assert tally["exceptions"] > BATCH / 10
    assert tally["right after its head stopped"]
    assert tally["right after a pause"]
    assert tally["prefixes reused"]
    assert tally["prefixes lost"]
    assert tally["right after a pause of shares"]
    assert tally["prefixes reused by shares"]
    assert tally["shares and layers"]
    assert tally["images on shares"]
