"""Races two one-core nodes that share a stage against one of them, and one node with both cores.

    python benchmarks/wired.py dense experts prose --rtt 0.2 0.3 --mbit 2500 1000

It needs Linux and a C compiler, and takes the first two cores that it may use. `small` is a quick
trial of the script. `mesh bench` does the timing.
"""

import argparse
import json
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import cable, real_shapes
from harness.lab import Lab, Node, until
from loopback import Row, print_table, smol
from recitals import PROMPTS, SHAPES, write_model, write_prompts

MODELS = {**SHAPES, "small": ("small", real_shapes.Shape(8, 512, 1536, 8, 64, 32_000))}
SERVING = "--ctx-size", 4096, "--parallel", 1, "--exact"

Score = dict[str, Any]


def start(lab: Lab, name: str, cores: Sequence[int], *flags: object, **how: object) -> Node:
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)  # for the node and its children to inherit
    try:
        flags += "--threads", len(cores), "--gpu-layers", 0, "--transport", "tcp"
        return lab.node(name, *flags, **how)
    finally:
        os.sched_setaffinity(0, own)


def bench(lab: Lab, arms: Sequence[Node], *flags: object) -> list[Score]:
    """A score for each arm. The first must share its stage."""
    flags += "--runs", options.runs, "--seed", options.seed, "--max-tokens", 96, "--json"
    rivals = (f"--against={arm.url}" for arm in arms[1:])
    done = lab.run("bench", "--url", arms[0].url, *rivals, *flags)
    if done.returncode:
        raise SystemExit(done.stderr)
    shared, *others = scores = json.loads(done.stdout)["results"]
    if len(shared["stage_busy"]) != 1 or len(shared["node_waiting"]) != 2:
        raise SystemExit(f"Two nodes did not share one stage throughout: {shared}")
    for arm, score in zip(arms[1:], others, strict=True):
        if score["matched"] != score["runs"]:
            raise SystemExit(
                f"Only {score['matched']} of the {score['runs']} texts of {score['workload']} are "
                f"the same on the shared stage as on the node `{arm.name}`."
            )
    return scores


def measured(node: Node) -> dict[str, Any] | None:
    return next((peer for peer in node.status()["peers"] if peer["mbit"]), None)


def race(
    lab: Lab, model: Sequence[object], work: dict[str, Sequence[object]], rtt: float, mbit: float
) -> Iterator[Row]:
    """The nodes are new for each link, so that none has seen a prompt before."""
    flags, (first, second) = (*model, *SERVING), CORES
    solo = start(lab, "solo", [first], *flags).wait()
    whole = start(lab, "whole", CORES, *flags).wait()
    ends = [cable.Cable(library, lab.folder / name, rtt, mbit) for name in ("near", "far")]
    head = start(lab, "head", [first], *flags, "--split-mode", "tensor", env=ends[0].env)
    worker = start(lab, "worker", [second], "--join", head.token(), env=ends[1].env)
    (served,) = head.wait().status()["models"]

    def check_link(least_reads: int) -> str:
        for node, end in (worker, ends[1]), (head, ends[0]):
            peer = until(lambda node=node: measured(node), f"{node.name} to measure its link")
            end.check(peer, least_reads)
        return f"{rtt:g} ms, {mbit:,.0f} Mbit ({peer['rtt_ms']:g}, {peer['mbit']:,.0f})"

    check_link(0)
    plan = head.http("POST", "/api/plan", json={"model": served["id"]}).raise_for_status().json()
    scores = {name: bench(lab, [head, solo, whole], *each) for name, each in work.items()}
    windows = sum(shared["windows"] for shared, *_ in scores.values())
    link = check_link(windows * served["stages"][0]["layer_end"])

    new, copy = scores["new"], scores.get("copy")
    # The plan is for a token that no draft foresees, as in a reciter's new text.
    planned = f"{1000 * plan['plan']['seconds']:.1f}" if copy else ""
    token = f"{1000 / new[0]['decode_tok_s']:.1f}", planned
    for arm, over in (1, "one core"), (2, "both cores"):
        gains = (
            f"{each[0]['decode_tok_s'] / each[arm]['decode_tok_s']:.2f}" if each else ""
            for each in (new, copy)
        )
        sooner = new[arm]["first_token_ms"] / new[0]["first_token_ms"]
        yield link, over, *gains, f"{sooner:.2f}", *(token if arm == 1 else ("", ""))


def rows() -> Iterator[Row]:
    gains = "New text", "A copy", "First token"
    yield "Like", "Link (measured)", "Over one node with", *gains, "ms a token", "Planned"
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            if name == "prose":
                like = "Prose on SmolLM2-1.7B"
                model = "--model", smol("1.7B"), "--speculative-draft-model", smol("135M")
                work = {"new": ("--workload", "chat", "--temperature", 0.7)}
            else:
                like, shape = MODELS[name]
                model = "--model", write_model(Path(folder), shape)
                work = {file.stem: ("--prompts", file) for file in write_prompts(Path(folder))}
            for link in zip(options.rtt, options.mbit, strict=True):
                with tempfile.TemporaryDirectory(dir=folder) as homes, Lab(Path(homes)) as lab:
                    yield from ((like, *row) for row in race(lab, model, work, *link))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("models", nargs="+", choices=[*MODELS, "prose"])
parser.add_argument("--rtt", nargs="+", type=float, default=[0.2], help="of each link, in ms")
parser.add_argument("--mbit", nargs="+", type=float, default=[2500], help="of each link")
parser.add_argument("--runs", type=int, default=3, choices=range(3, PROMPTS + 1), help="prompts")
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()
if len(options.rtt) != len(options.mbit):
    parser.error("give as many values to --mbit as to --rtt: one for each link")
if not all(0 < value < float("inf") for value in (*options.rtt, *options.mbit)):
    parser.error("--rtt and --mbit must be finite and above 0")
if len(CORES := sorted(os.sched_getaffinity(0))[:2]) < 2:
    parser.error("it needs two cores, and may use only one")
for number in signal.SIGTERM, signal.SIGHUP:  # or the lab's nodes would outlive it
    signal.signal(number, signal.default_int_handler)
with tempfile.TemporaryDirectory() as scratch:
    library = cable.build(Path(scratch))
    print_table(rows())
