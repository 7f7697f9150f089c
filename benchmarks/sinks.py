"""Decoding speed with every sink on and watched, over that of a node with none.

python benchmarks/sinks.py [REF [ROUNDS [FLAGS FOR MESH SERVE]]]
"""

import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

import httpx

from stagemesh.cli.trial.node import LOOPBACK, MESH, LocalNode
from stagemesh.config.settings import DEFAULT_MODEL

WITHOUT_SINKS = """
from stagemesh.cli.main import main
from stagemesh.runtime.sinks import Sinks
start = Sinks.__init__
Sinks.__init__ = lambda self, specs: start(self, [])
main()
"""


class Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


@contextmanager
def watched(client: httpx.Client, node: LocalNode) -> Iterator[None]:
    """By an open console, and a scrape every five seconds."""

    def watch() -> None:
        for tick in count():
            client.get(f"{node.url}/console/view").raise_for_status()
            if tick % 10 == 0:
                client.get(f"{node.url}/metrics").raise_for_status()
            if done.wait(0.5):
                return

    done = threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def speed(client: httpx.Client, node: LocalNode) -> float:
    body = {"prompt": "Once upon a time", "max_tokens": 96, "temperature": 0, "ignore_eos": True}
    response = client.post(f"{node.url}/v1/completions", json=body)
    if response.is_error:
        sys.exit(f"{response.text}\n{node.log()}")
    return float(response.json()["timings"]["predicted_per_second"])


def compare(
    flags: list[str], rounds: int, folder: Path, stack: ExitStack
) -> list[tuple[float, float]]:
    collector = HTTPServer((LOOPBACK, 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    config = folder / "mesh.toml"
    config.write_text(f'[plugins.otel]\nendpoint = "http://{LOOPBACK}:{collector.server_port}"')
    # No drafts, because a frame for each token is the most that sinks ever have to do.
    flags = [*flags, "--ctx-size", "256", "--speculative-strategy", "disabled"]
    on, off = LocalNode("on", folder / "on"), LocalNode("off", folder / "off")
    off.cache_dir = on.cache_dir
    for node, command in (
        (on, [*MESH, "serve", "--config", config]),
        (off, [sys.executable, "-c", WITHOUT_SINKS, "serve"]),
    ):
        node.launch([*command, *flags, *(word for pair in node.flags.items() for word in pair)], {})
        stack.callback(node.kill)
        node.wait("/readyz")
    client = stack.enter_context(httpx.Client(trust_env=False, timeout=600))
    pairs = []
    for _ in range(rounds + 1):
        with watched(client, on):
            with_sinks = speed(client, on)
        pairs.append((with_sinks, speed(client, off)))
    return pairs[1:]


def main(model: str = DEFAULT_MODEL, rounds: str = "9", *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        pairs = compare(["--model", model, *flags], int(rounds), Path(folder), stack)
    on, off = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(on / off for on, off in pairs)
    print(f"every sink {on:.1f} tokens/s, none {off:.1f}; the median ratio is {ratio:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
