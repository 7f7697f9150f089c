"""Splits a tiny model of every architecture, and compares it with the whole model.

It is split by layers, and by shares of them.

    python benchmarks/architectures/sweep.py [NAME...]

The models come from the generator in llama.cpp's own tests, which is built once in --folder. The
table goes to standard output. It exits 1 if any architecture aborts or is wrong.
"""

import argparse
import json
import lzma
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import platformdirs

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def generate(build: Path, models: Path) -> None:
    include = f"-DCMAKE_PROJECT_stagemesh_INCLUDE={HERE / 'generator.cmake'}"
    scratch = models.with_suffix(".partial")
    scratch.mkdir(parents=True, exist_ok=True)
    for command in (
        ["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", include],
        ["cmake", "--build", build, "--target", "generate-architectures"],
        [build / "generate-architectures", scratch, build / "bin"],
    ):
        subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
    for path in scratch.glob("*.gguf"):
        with path.open("rb") as file:
            header = file.read(1 << 20).rstrip(b"\0")  # the weights are all zero
        path.with_suffix(".xz").write_bytes(lzma.compress(header))
        path.unlink()
    scratch.rename(models)


def compare(path: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "harness.architectures.compare", str(path.absolute())]
    ran = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    crash = {"faults": [f"exit status {ran.returncode}: {' '.join(ran.stderr.split())[-300:]}"]}
    found: dict[str, Any] = crash if ran.returncode else json.loads(ran.stdout)
    print(path.name, json.dumps(found), file=sys.stderr, flush=True)
    return found


def verdict(found: dict[str, Any]) -> tuple[str, str, str]:
    if found.get("faults"):
        return "FAILS", "; ".join(found["faults"]), ""
    if "refused" in found:
        return "refused", "does not generate a token at a time", ""
    cuts, boundaries = len(found["cuts"]), found["layers"] - 1
    where = "at every layer" if cuts == boundaries else "at some layers" if cuts else "runs whole"
    return where, found["rewind"], "yes" if found["exact"] else "no"


def sharing(part: float, undivided: list[str]) -> str:
    """By the part of a token's weights that is divided."""
    if part < 0.9:
        return f"divide {'some' if part else 'none'} of its weights"
    return f"each compute its {' and '.join(undivided)}" if undivided else "divide all of it"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only these architectures")
    parser.add_argument(
        "--folder", type=Path, default=platformdirs.user_cache_path("stagemesh-sweep")
    )
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    models = arguments.folder / "models"
    if not models.exists():
        generate(arguments.folder / "build", models)

    paths = [path for name in arguments.names or ["*"] for path in models.glob(f"{name}.*.xz")]
    if not paths:
        parser.error(f"{models} has none of those architectures")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        findings = list(pool.map(compare, paths := sorted(paths)))

    rows: dict[tuple[str, str, str], dict[str, None]] = {}
    for path, found in zip(paths, findings, strict=True):
        rows.setdefault(verdict(found), {})[path.name.rsplit(".", 2)[0]] = None
    print("| Cuts | Rewinds | Exact | Count | Architectures |\n|---|---|---|---|---|")
    for (where, rewind, exact), names in sorted(rows.items()):
        print(f"| {where} | {rewind} | {exact} | {len(names)} | {', '.join(names)} |")
    best = {"any", "in flight"}
    short = {
        name
        for key, names in rows.items()
        if key[1] not in best or key[2] != "yes"
        for name in names
    }
    count = len({name for names in rows.values() for name in names} - short)
    print(f"\n{count} are exact and pipelined by default.")
    shared: dict[str, dict[str, None]] = {}
    for path, found in zip(paths, findings, strict=True):
        if "divides" in found and not found["faults"]:
            shared.setdefault(sharing(*found["divides"]), {})[path.name.rsplit(".", 2)[0]] = None
    print("\n| Nodes that share a stage | Count | Architectures |\n|---|---|---|")
    for how, names in sorted(shared.items()):
        print(f"| {how} | {len(names)} | {', '.join(names)} |")
    return any(found.get("faults") for found in findings)


if __name__ == "__main__":
    sys.exit(main())
