"""What the flake copies from elsewhere is up to date. check-nix runs the flake itself."""

import json
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_nixos_module_has_an_option_for_every_config_key(capsys):
    runpy.run_path(str(ROOT / "packaging/nix/keys.py"))
    assert json.loads(capsys.readouterr().out) == json.loads(
        (ROOT / "packaging/nix/keys.json").read_text()
    ), "run: .venv/bin/python packaging/nix/keys.py > packaging/nix/keys.json"
