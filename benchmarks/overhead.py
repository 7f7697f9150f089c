"""What stagemesh adds to llama.cpp's own time for a plain, streamed token (Linux only)."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import cyclopts
import httpx

from loopback import SMALL_MODEL, mesh
from stagemesh.cli.completion import complete
from stagemesh.cli.trial.node import LocalNode

FLAGS = ("--threads", 1, "--ctx-size", 8192, "--parallel", 1, "--speculative-strategy", "disabled")


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def per_token(
    client: httpx.Client, nodes: Sequence[LocalNode], context: int, tokens: int
) -> list[float]:
    """Milliseconds: in all, in which no stage computes, and of the nodes' own CPU time.

    A stage's process runs no Python and has one thread, so it computes whenever it has the CPU.
    """
    messages = [{"role": "user", "content": "Go on: " + "la " * (context - tokens - 50)}]
    stages = [child.pid for node in nodes for child in node.process.children()]
    own = [node.process.pid for node in nodes]
    marks = []

    def mark(*_: object) -> None:
        used = (sum(map(cpu_seconds, pids)) for pids in (stages, own))
        marks.append([time.perf_counter(), *used])

    def mark_the_first(*_: object) -> None:
        if not marks:
            mark()

    complete(client, None, messages, mark_the_first, max_tokens=tokens, ignore_eos=True, seed=1)
    mark()
    wall, computing, cpu = (1000 * (b - a) / (tokens - 1) for a, b in zip(*marks, strict=True))
    return [wall, wall - computing, cpu]


def main(ref: str = SMALL_MODEL, *, tokens: int = 300, rounds: int = 5) -> None:
    """Median milliseconds for each token."""
    print("nodes  context   token  waiting  nodes' CPU")
    for stages, contexts in (1, (800, 8000)), (2, (800,)):
        with mesh(ref, stages, *FLAGS) as (client, nodes):
            for context in contexts:
                runs = [per_token(client, nodes, context, tokens) for _ in range(rounds)]
                token, waiting, cpu = map(median, zip(*runs, strict=True))
                print(f"{stages:5} {context:8} {token:7.2f} {waiting:8.2f} {cpu:11.2f}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
