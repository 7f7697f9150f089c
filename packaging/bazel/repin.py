"""Resolves parts of pins.json again, and pins every file by its hash.

    python packaging/bazel/repin.py toolchains | runtimes | runtime_wheels ...

The first two follow their `wanted` lists on conda-forge, and the last follows requirements.lock.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).resolve().parents[2]
GLIBC = {"toolchains": 28, "runtimes": 34}
"""The minor version of the glibc on which each runs."""


def resolve(wanted: list[str], glibc: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        command = ["micromamba", "create", "--dry-run", "--json", "--yes", "-c", "conda-forge"]
        plan = subprocess.check_output(
            [*command, "--prefix", f"{scratch}/prefix", *wanted],
            env={**os.environ, "CONDA_OVERRIDE_GLIBC": f"2.{glibc}"},
        )
    return dict(sorted((row["fn"], row["sha256"]) for row in json.loads(plan)["actions"]["LINK"]))


def pin_packages(sets: dict[str, dict], glibc: int) -> None:
    base, *others = sets.values()
    base["packages"] = resolve(base["wanted"], glibc)
    # A GPU's set is unpacked over the base, so it holds only what the base lacks.
    fixed = ["=".join(name.removesuffix(".conda").rsplit("-", 2)) for name in base["packages"]]
    for each in others:
        found = resolve(fixed + each["wanted"], glibc)
        each["packages"] = {name: found[name] for name in found if name not in base["packages"]}


def runtime_wheels() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["otel"]
    glibcs = ["2014", *(f"_2_{minor}" for minor in range(GLIBC["runtimes"], 16, -1))]
    pip = "pip install --quiet --dry-run --report - --target unused --only-binary :all:"
    pip += " --python-version 3.11 --constraint requirements.lock"
    platforms = [f"--platform=manylinux{each}_x86_64" for each in glibcs]
    plan = subprocess.check_output(
        [sys.executable, "-m", *pip.split(), *platforms, *wanted], cwd=ROOT
    )
    files = [row["download_info"] for row in json.loads(plan)["install"]]
    names = [unquote(Path(urlsplit(file["url"]).path).name) for file in files]
    hashes = [file["archive_info"]["hashes"]["sha256"] for file in files]
    return dict(sorted(zip(names, hashes, strict=True)))


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("parts", nargs="+", choices=[*GLIBC, "runtime_wheels"])
pins = json.loads((ROOT / "pins.json").read_text())
for part in parser.parse_args().parts:
    if part in GLIBC:
        pin_packages(pins[part], GLIBC[part])
    else:
        pins[part] = runtime_wheels()

text = re.sub(r"\[[^]]+]", lambda row: json.dumps(json.loads(row[0])), json.dumps(pins, indent=2))
(ROOT / "pins.json").write_text(text + "\n")
