"""Each node's peak resident memory while three serve a model that none could hold (Linux only).

    python benchmarks/memory.py [REF] [--cache-dir DIR]

The workers start with empty stores, so the transfer of their weights is included.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from stagemesh.cli.trial.node import LocalNode

LENDS = ("--max-memory", "880M", "--threads", 1)
REQUEST = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 12,
}


def peak(node: LocalNode) -> int:
    """The kernel's high-water marks of the node and its children, summed: an upper bound."""
    total = 0
    for process in (node.process, *node.process.children(recursive=True)):
        with suppress(OSError, psutil.Error):
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ref", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--cache-dir", type=Path, help="the head's store, to save an import")
    arguments = parser.parse_args()
    peaks: dict[LocalNode, int] = {}

    def watch_until(done: Callable[[], bool]) -> None:
        while not done():
            time.sleep(0.5)
            for node in peaks:
                node.check()
                peaks[node] = max(peaks[node], peak(node))

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        head, *workers = (LocalNode(name, Path(folder, name)) for name in "abc")
        head.cache_dir = arguments.cache_dir or head.cache_dir
        head.serve("--model", arguments.ref, "--ctx-size", 2048, "--parallel", 1, *LENDS)
        stack.callback(head.kill)
        peaks[head] = 0
        watch_until(lambda: head.answers("/health"))
        for worker in workers:
            worker.serve(*LENDS, token=head.token())
            stack.callback(worker.kill)
            peaks[worker] = 0
        watch_until(lambda: head.answers("/readyz"))

        client = stack.enter_context(httpx.Client(base_url=head.url, timeout=None, trust_env=False))
        pool = stack.enter_context(ThreadPoolExecutor())
        reply = pool.submit(client.post, "/v1/chat/completions", json=REQUEST)
        watch_until(reply.done)
        print(reply.result().raise_for_status().json()["choices"][0]["message"]["content"])
        stages = client.get("/api/status").json()["models"][0]["stages"]
        layers = {each["node"]: f"{each['layer_start']}-{each['layer_end']}" for each in stages}
        for node, size in peaks.items():
            print(f"{node.name}: layers {layers.get(node.name)}, peak {size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
