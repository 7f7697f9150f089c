"""Races stagemesh against other servers, and prints the tables of docs/performance.md.

    python benchmarks/race.py TABLE... --llama PROGRAM [--ik PROGRAM]

A PROGRAM is a `llama-server`: llama.cpp's, or ik_llama.cpp's. `mesh bench` does the timing.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from harness import real_shapes
from loopback import STORE, Row, print_table, smol
from recitals import SHAPES, write_model, write_prompts
from rivals import CONTEXT, llama_server

LOOKUP = "--spec-type", "ngram-simple"
SHORT_LOOKUP = *LOOKUP, "--spec-ngram-simple-size-n", 4, "--spec-ngram-simple-size-m", 8
IK_LOOKUP = "-rtr", "--spec-type", "ngram-simple:n_max=32"
WHOLE = {
    "8B": real_shapes.LLAMA_8B,
    "30B-A3B": real_shapes.QWEN3_30B,
    "70B": real_shapes.LLAMA_70B,
}

Scores = Mapping[str, float]


class Race:
    """Rivals that serve one model, alone or split, for as long as it is open."""

    def __init__(self, model: Path, rtt: float | None = None, mbit: float = math.inf) -> None:
        self.nodes = "one node" if rtt is None else f"two, {rtt} ms apart"
        self.nodes += f", {mbit} Mbit" if mbit < math.inf else ""
        self._model, self._rtt, self._mbit = model, rtt, mbit
        self._names: dict[str, str] = {}
        self._stack = ExitStack()

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def enter(self, name: str, *flags: object) -> None:
        """Several of one name count as the fastest of them. ik_llama.cpp races only alone."""
        program = getattr(options, name)
        if program and (name == "llama" or self._rtt is None):
            server = llama_server(program, self._model, *flags, rtt_ms=self._rtt, mbit=self._mbit)
            self._names[self._stack.enter_context(server)] = name

    def run(self, *flags: object) -> Iterator[tuple[str, Scores, Scores]]:
        """For each workload: tokens a second, and first tokens a second, by name."""
        flags += "--model", self._model, "--ctx-size", CONTEXT, "--cache-dir", STORE
        flags += "--runs", options.runs, "--seed", options.seed, "--json"
        flags += () if self._rtt is None else ("--rtt", self._rtt)
        flags += ("--mbit", self._mbit) if self._mbit < math.inf else ()
        flags += tuple(f"--against={url}" for url in self._names)
        command = [sys.executable, "-m", "stagemesh", "bench", *map(str, flags)]
        results = json.loads(subprocess.check_output(command))["results"]
        for workload in dict.fromkeys(result["workload"] for result in results):
            decode, first = {}, {}
            for result in (each for each in results if each["workload"] == workload):
                name = self._names.get(result["strategy"], result["strategy"].split(",")[0])
                decode[name] = max(decode.get(name, 0), result["decode_tok_s"])
                first[name] = max(first.get(name, 0), 1000 / result["first_token_ms"])
            yield workload, decode, first


def gain(scores: Scores, over: str) -> str:
    return f"{scores['auto'] / scores[over]:.2f}" if scores.get(over) else ""


def everyday() -> Iterator[Row]:
    yield "Nodes", "Workload", "`auto`", "llama.cpp's best", "Over llama.cpp", "Over ik_llama.cpp"
    for rtt in None, 20:
        with Race(smol("360M"), rtt) as race:
            race.enter("llama", *LOOKUP)
            race.enter("llama", *SHORT_LOOKUP)
            race.enter("ik", *IK_LOOKUP)
            for workload, decode, _ in race.run("--strategy=auto", "--max-tokens=128"):
                speeds = (f"{decode[name]:.1f}" for name in ("auto", "llama"))
                yield race.nodes, workload, *speeds, gain(decode, "llama"), gain(decode, "ik")


def prose() -> Iterator[Row]:
    yield "Nodes", "`auto`", "Over `disabled`", "Over llama.cpp", "Over ik_llama.cpp"
    drafter = smol("135M")
    flags = "--strategy=disabled", f"--strategy=auto,draft_model={drafter}", "--max-tokens=96"
    for rtt in None, 20, 100:
        with Race(smol("1.7B"), rtt) as race:
            race.enter("llama", "--spec-type", "draft-simple", "-md", drafter, "-ngld", 0)
            race.enter("ik", "-rtr", "--spec-type", "draft:n_max=4,p_min=0.5", "-md", drafter)
            ((_, decode, _),) = race.run(*flags, "--workload=chat", "--temperature=0.7")
        gains = (gain(decode, name) for name in ("disabled", "llama", "ik"))
        yield race.nodes, f"{decode['auto']:.1f}", *gains


def shapes() -> Iterator[Row]:
    yield "Like", "Over", "A copy", "New text", "First token"
    for like, shape in SHAPES.values():
        with tempfile.TemporaryDirectory() as folder:
            model = write_model(Path(folder), shape)
            with Race(model) as race:
                race.enter("llama", *LOOKUP)
                race.enter("ik", *IK_LOOKUP)
                (_, copy, _), (_, new, first) = (
                    next(race.run("--strategy=auto", "--max-tokens=96", "--prompts", file))
                    for file in write_prompts(Path(folder))
                )
        for name, label in ("llama", "llama.cpp"), ("ik", "ik_llama.cpp"):
            if name in copy:
                yield like, label, *(gain(scores, name) for scores in (copy, new, first))


def gpu() -> Iterator[Row]:
    yield "Like", "Nodes", "Text", "`auto`", "llama.cpp", "Over llama.cpp", "First token"
    for size in options.size or ["8B"]:
        with tempfile.TemporaryDirectory() as folder:
            model = real_shapes.reciter(Path(folder, "model.gguf"), WHOLE[size])
            for rtt, shares in (None, "1"), (20, "1,1"):
                with Race(model, rtt) as race:
                    race.enter("llama", *LOOKUP, "-ngl", "all", "--tensor-split", shares)
                    for file in write_prompts(Path(folder)):
                        flags = "--strategy=auto", "--max-tokens=256", "--prompts", file
                        ((_, decode, first),) = race.run(*flags)
                        speeds = (f"{decode[name]:.0f}" for name in ("auto", "llama"))
                        gains = gain(decode, "llama"), gain(first, "llama")
                        yield size, race.nodes, file.stem, *speeds, *gains


def long() -> Iterator[Row]:
    yield "Nodes", "Over", "First token", "Decoding"
    for link in (None,), (20, 10):
        with Race(smol("360M"), *link) as race:
            race.enter("llama", *LOOKUP)
            race.enter("ik", *IK_LOOKUP)
            ((_, decode, first),) = race.run("--strategy=auto", "--workload=long")
        for name, label in ("llama", "llama.cpp"), ("ik", "ik_llama.cpp"):
            if name in decode:
                yield race.nodes, label, gain(first, name), gain(decode, name)


TABLES: dict[str, Callable[[], Iterator[Row]]] = {
    table.__name__: table for table in (everyday, prose, shapes, long, gpu)
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("tables", nargs="+", choices=TABLES)
parser.add_argument("--llama", type=lambda text: Path(text).absolute(), required=True)
parser.add_argument("--ik", type=lambda text: Path(text).absolute())
parser.add_argument("--size", action="append", choices=WHOLE, help="for `gpu`, by default 8B")
parser.add_argument("--runs", type=int, default=3, help="prompts for each figure, at most 5")
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()
for table in options.tables:
    print_table(TABLES[table]())
