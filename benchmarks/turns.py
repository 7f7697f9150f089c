"""Clients ask two nodes for stored models at random, where there is room for one at a time.

    python benchmarks/turns.py A.gguf B.gguf C.gguf --max-memory SIZE [--seconds 300] [--clients 8]

SIZE is what each node lends. With --cold, one node only times a stored model's first request.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from stagemesh.cli.trial.node import MESH, LocalNode

PROMPTS = ["Name three rivers.", "What is the capital of France?", "Count to five."]
KEEP_ALIVE = 5


def ask(node: LocalNode, model: str, prompt: str, tokens: int = 8) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
    body |= {"temperature": 0, "max_tokens": tokens}
    reply = httpx.post(f"{node.url}/v1/chat/completions", json=body, timeout=None, trust_env=False)
    return reply.json()["choices"][0]["message"]["content"] if reply.is_success else reply.text


def status(node: LocalNode) -> Any:
    return httpx.get(f"{node.url}/api/status", timeout=None, trust_env=False).json()


def first_request(node: LocalNode, model: str) -> None:
    seconds = []
    for prompt in PROMPTS[:2]:
        start = time.monotonic()
        ask(node, model, prompt, 1)
        seconds.append(time.monotonic() - start)
    print(f"{model}: a first request takes {seconds[0]:.2f} s, and the next {seconds[1]:.2f} s")


def take_turns(nodes: list[LocalNode], models: list[str], clients: int, seconds: float) -> bool:
    def held() -> list[tuple[int, int]]:
        while any(status(node)["models"] for node in nodes):
            time.sleep(1)
        time.sleep(3)
        return [(status(n)["node"]["memory_free"], len(n.process.children())) for n in nodes]

    before = held()
    right = {(model, text): ask(nodes[0], model, text) for model in models for text in PROMPTS}
    if refusals := [text for text in right.values() if text.startswith('{"error"')]:
        sys.exit(refusals[0])
    tally, waits, end = Counter[str](), [0.0], time.monotonic() + seconds

    def client(seed: int) -> None:
        pick = random.Random(seed)
        while (start := time.monotonic()) < end:
            model, prompt = pick.choice(list(right))
            answer = ask(pick.choice(nodes), model, prompt)
            tally[model if answer == right[model, prompt] else f"WRONG {answer}"] += 1
            waits.append(time.monotonic() - start)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    after, loads = held(), sum(node.log().count("loading on request") for node in nodes)
    print(f"answers: {dict(tally)}, over {loads} loads; the longest took {max(waits):.1f} s")
    print(f"free memory and child processes: {before} before, {after} after")
    return tally.keys() == set(models) and before == after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--max-memory", default="4G")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--cold", action="store_true")
    arguments = parser.parse_args()
    flags = ["--no-default-model", "--keep-alive", KEEP_ALIVE, "--max-memory", arguments.max_memory]
    flags += ["--ctx-size", 512, "--parallel", 2, "--exact"]
    models = [path.stem for path in arguments.models]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        nodes = [LocalNode(name, Path(folder, name)) for name in ("a" if arguments.cold else "ab")]
        for number, path in enumerate(arguments.models):
            store = nodes[number % len(nodes)].cache_dir
            subprocess.run([*MESH, "pull", path, "--cache-dir", store], check=True)
        for node in nodes:
            token = "" if node is nodes[0] else nodes[0].token()
            threads = [] if arguments.cold else ["--threads", 1]
            node.serve_within(stack, *flags, *threads, token=token)
            node.wait("/readyz")
        if arguments.cold:
            for model in models:
                first_request(nodes[0], model)
        elif not take_turns(nodes, models, arguments.clients, arguments.seconds):
            sys.exit("FAILED")


if __name__ == "__main__":
    main()
