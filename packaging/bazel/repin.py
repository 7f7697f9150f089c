"""Resolves each toolchain's `wanted` list in pins.json on conda-forge, and pins every package."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

PINS = Path(__file__).resolve().parents[2] / "pins.json"


def resolve(wanted: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        command = ["micromamba", "create", "--dry-run", "--json", "--yes", "-c", "conda-forge"]
        plan = subprocess.check_output(
            [*command, "--prefix", f"{scratch}/prefix", *wanted],
            env={**os.environ, "CONDA_OVERRIDE_GLIBC": "2.28"},
        )
    return dict(sorted((row["fn"], row["sha256"]) for row in json.loads(plan)["actions"]["LINK"]))


pins = json.loads(PINS.read_text())
base, *others = pins["toolchains"].values()
base["packages"] = resolve(base["wanted"])
for toolchain in others:
    # A GPU toolchain is unpacked over the base, so it holds only what the base lacks.
    fixed = ["=".join(name.removesuffix(".conda").rsplit("-", 2)) for name in base["packages"]]
    found = resolve(fixed + toolchain["wanted"])
    toolchain["packages"] = {name: found[name] for name in found if name not in base["packages"]}

text = json.dumps(pins, indent=2)
PINS.write_text(re.sub(r"\[[^]]+]", lambda row: json.dumps(json.loads(row[0])), text) + "\n")
