"""Seconds from starting a server to its being ready, beside llama.cpp's, with a warm page cache.

    python benchmarks/startup.py MODEL.gguf... [--peer LLAMA_SERVER] [--threads 2] [--runs 3]

`first` has an empty store, and `again` the store that it left. The best of the runs counts.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from stagemesh.cli.trial.node import LocalNode

CONTEXT = 4096


def until_ready(node: LocalNode, path: str) -> float:
    start = time.monotonic()
    try:
        while not node.answers(path):
            node.check()
            time.sleep(0.05)
        return time.monotonic() - start
    finally:
        node.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", type=Path, help="llama.cpp's llama-server")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'model':24}{'first':>8}{'again':>8}{'peer':>8}{'1.2 x peer + 1':>16}")
    for model in arguments.models:
        times: dict[str, list[float]] = {"first": [], "again": [], "peer": []}
        flags = ("--model", model, "--ctx-size", CONTEXT, "--parallel", 1)
        flags += ("--threads", arguments.threads)
        for _ in range(arguments.runs):
            with tempfile.TemporaryDirectory() as folder:
                node = LocalNode("a", Path(folder))
                if arguments.peer:
                    node.launch([arguments.peer, "--port", node.port, *flags], {})
                    times["peer"].append(until_ready(node, "/health"))
                for kind in ("first", "again"):
                    node.serve(*flags)
                    times[kind].append(until_ready(node, "/readyz"))
        first, again, peer = (min(each, default=float("nan")) for each in times.values())
        print(f"{model.stem:24}{first:8.2f}{again:8.2f}{peer:8.2f}{1.2 * peer + 1:16.2f}")


if __name__ == "__main__":
    main()
