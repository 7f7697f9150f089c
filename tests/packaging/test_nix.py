"""What the flake copies from elsewhere is up to date. check-nix runs the flake itself."""

import json
import re
import runpy
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def test_the_nixos_module_has_an_option_for_every_config_key(capsys):
    runpy.run_path(str(ROOT / "packaging/nix/keys.py"))
    assert json.loads(capsys.readouterr().out) == json.loads(
        (ROOT / "packaging/nix/keys.json").read_text()
    ), "run: .venv/bin/python packaging/nix/keys.py > packaging/nix/keys.json"


def test_every_dependency_is_from_nixpkgs_or_a_pinned_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = (ROOT / "tests/packaging/nixpkgs/python-packages.nix").read_text()
    wheels = (ROOT / "packaging/nix/wheels.nix").read_text()
    known = {*re.findall('"(.+)"', listed), *re.findall(r"(\S+) = wheel ", wheels)}
    assert {Requirement(each).name for each in project["dependencies"]} - known == set()
