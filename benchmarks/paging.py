"""Races experts on disk against `llama-server`, which pages them in, with memory for half of them.

    python benchmarks/paging.py experts hybrid window --llama PROGRAM --cgroup FOLDER

FOLDER is an empty cgroup with the memory controller, which you may write to. Each server runs there
in turn, on a model of about 10 GB in the temporary folder (`TMPDIR`).
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import median

import httpx

from harness.lab import Lab
from loopback import Row, print_table
from recitals import MIXTURES, SHAPES, write_model, write_prompts
from rivals import CONTEXT, llama_server
from stagemesh.cli.completion import Answer, complete
from stagemesh.runtime.resources import cores
from stagemesh.system import uncache

BESIDE = 400 << 20
"""What the cgroup allows beyond half of the model, for the servers' own processes."""
LIMITS = {"memory.max": "max", "memory.limit_in_bytes": "-1"}
"""The file for that in each version of cgroups, and its word for no limit."""
COPIED, NEW = 48, 24
PAGING = "--spec-type", "ngram-simple", "--no-repack", "--no-warmup", "--cache-ram", 0
"""Repacked weights could not be paged."""


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        uncache(file.fileno())


def answers(url: str, folder: Path) -> tuple[list[Answer], list[Answer]]:
    """Copies, and new text. That has a prompt of one word, since paging a long one is slow."""
    copies, others = (f.read_text().splitlines()[: options.runs] for f in write_prompts(folder))
    with httpx.Client(base_url=url, timeout=None) as client:

        def ask(prompt: str, tokens: int) -> Answer:
            said = [{"role": "user", "content": prompt}]
            return complete(client, None, said, max_tokens=tokens, temperature=0)

        return [ask(p, COPIED) for p in copies], [ask(p.split()[-1], NEW) for p in others]


def rows() -> Iterator[Row]:
    yield "Like", "Work", "stagemesh", "llama.cpp", "Gain"
    (limit,) = (f for f in options.cgroup.iterdir() if f.name in LIMITS)
    (options.cgroup / "cgroup.procs").write_text("0")
    for name in options.models:
        like, shape = SHAPES[name]
        with tempfile.TemporaryDirectory() as temporary:
            limit.write_text(LIMITS[limit.name])
            path = write_model(folder := Path(temporary), shape, options.layers)
            evict(path)
            lent = path.stat().st_size // 2
            limit.write_text(str(lent + BESIDE))
            with Lab(folder) as lab:
                sizes = "--max-memory", lent, "--ctx-size", CONTEXT, "--parallel", 1
                ours = answers(lab.serve(path, *sizes, "--threads", cores()).url, folder)
            evict(path)
            with llama_server(options.llama, path, *PAGING) as url:
                theirs = answers(url, folder)
        for a, b in zip(chain(*ours), chain(*theirs), strict=True):
            if a.text.split() != b.text.split():
                raise SystemExit(f"On {name}, the texts differ: {a.text!r} and {b.text!r}")
        for work, kind in ("New text, tokens a second", 1), ("A copy, tokens a second", 0):
            a, b = (median(each.decode_speed for each in side[kind]) for side in (ours, theirs))
            yield like, work, f"{a:.1f}", f"{b:.1f}", f"{a / b:.1f}"
        a, b = (median(each.first_token_seconds for each in side[0]) for side in (ours, theirs))
        yield like, "A copy's first token, s", f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}"


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("models", nargs="+", choices=MIXTURES)
parser.add_argument("--llama", type=lambda text: Path(text).absolute(), required=True)
parser.add_argument("--cgroup", type=Path, required=True)
parser.add_argument("--layers", type=int, default=24)
parser.add_argument("--runs", type=int, default=3, help="prompts for each figure, at most 5")
options = parser.parse_args()
print_table(rows())
