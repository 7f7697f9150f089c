"""The wheels that pins.json names, for the flake and for images, follow the lock."""

import json
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

ROOT = Path(__file__).parents[2]
ADVICE = {
    "wheels": "update `wheels` in pins.json",
    "runtime_wheels": "run: python packaging/bazel/repin.py runtime_wheels",
}


def pinned(part):
    files = json.loads((ROOT / "pins.json").read_text())[part]
    return dict(parse_wheel_filename(file)[:2] for file in files)


@pytest.mark.parametrize("part", ADVICE)
def test_pinned_wheels_are_the_locked_versions(part):
    locked = set((ROOT / "requirements.lock").read_text().split())
    assert {f"{name}=={version}" for name, version in pinned(part).items()} <= locked, ADVICE[part]


def test_an_image_has_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {Requirement(each).name for each in project["dependencies"]}
    assert needed <= pinned("runtime_wheels").keys(), ADVICE["runtime_wheels"]
