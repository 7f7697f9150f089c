"""A shared stage whose leader reads its experts slowly. `.ci/long disks` runs it."""

import subprocess
from contextlib import closing

import pytest

from harness import real_shapes
from harness.architectures.compare import window
from harness.crews import Team
from harness.lab import until
from plugins.llama.stage.test_disk import ALL, EXACT, QUANTISED, opened, stage
from stagemesh import SilenceError
from stagemesh_llama.binding import ffi, library
from stagemesh_llama.stage import sharing
from stagemesh_llama.stage.survey import assess

FRAME = [window(0, 0, 64, 64)]


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "real").mkdir()
    return real_shapes.reciter(folder / "model.gguf", QUANTISED._replace(layers=1, inner=512))


@pytest.fixture
def team(path, tmp_path, monkeypatch):
    """The leader's first matrices take about twice what the follower would wait in silence."""
    monkeypatch.setattr(sharing, "SILENT_SECONDS", 3)
    (slow := tmp_path / "slow").mkdir()
    mount = "bindfs", "-f", "--no-allow-other", "--read-rate=400k", path.parent, slow
    with subprocess.Popen(mount) as disk:
        try:
            until(slow.is_mount, "the mount", polls=100)
            model = opened(slow / path.name)
            division = assess(model, EXACT).division
            with closing(Team(model, range(1), EXACT, division, (3, 1), on_disk=ALL)) as team:
                yield team
        finally:
            disk.terminate()


def test_a_stage_that_tells_its_progress_is_waited_for(team, path):
    told = []
    tell = ffi.callback("void(void *)", told.append)
    library().sm_stage_on_progress(team.nodes[0]._stage, tell, ffi.NULL)  # as one that serves does
    team.start().run(FRAME, b"")
    (alone := stage(opened(path), 0)).run(FRAME, b"")
    assert bytes(team.logits(63)) == bytes(alone.logits(63))
    assert told


def test_and_one_that_does_not_is_given_up(team):
    with pytest.raises(SilenceError):
        team.start().run(FRAME, b"")
