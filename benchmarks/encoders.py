"""Embeddings or a reranker's scores beside llama.cpp's server: how alike, and how fast.

    python benchmarks/encoders.py MODEL.gguf --peer LLAMA_SERVER [--threads 2] [--runs 3]

Both get the same file, and one request with all the texts. They take turns, and the best run of
each counts. llama-server is timed as it comes, and with as many slots as fill its batch. It exits
with 1 if a cosine is below 0.999. Scores are only shown, since llama-server gives a BERT's
document the query's token type.
"""

import argparse
import os
import random
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
from numpy.typing import NDArray

from stagemesh.cli.trial.node import LocalNode

LEAST_COSINE = 0.999
QUERY = "Who may distribute copies of the work?"
PEERS = {"llama-server": (), "llama-server -np 32": ("-np", 32, "-c", 32 * 512)}


def short_texts(count: int) -> list[str]:
    """Runs of 5 to 20 words from the licence."""
    words = re.findall(r"\S+", (Path(__file__).parents[1] / "LICENSE").read_text("utf-8"))
    draw = random.Random(0)
    starts = (draw.randrange(len(words) - 20) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(5, 20)]) for start in starts]


def ask(node: LocalNode, texts: list[str], ranks: bool) -> tuple[float, int, NDArray[np.float64]]:
    """The seconds until the whole answer has come, its tokens, and a row for each text."""
    route, body = (
        ("rerank", {"query": QUERY, "documents": texts})
        if ranks
        else ("embeddings", {"input": texts, "encoding_format": "float"})
    )
    with httpx.Client(trust_env=False, timeout=600) as client:
        start = time.monotonic()
        response = client.post(f"{node.url}/v1/{route}", json=body).raise_for_status()
        seconds, answer = time.monotonic() - start, response.json()
    items = sorted(answer["results" if ranks else "data"], key=lambda item: item["index"])
    rows = [item["relevance_score" if ranks else "embedding"] for item in items]
    return seconds, answer["usage"]["prompt_tokens"], np.array(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's llama-server")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    texts = short_texts(arguments.texts)
    flags = ("--model", arguments.model, "--threads", arguments.threads)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names = ("stagemesh", *PEERS)
        nodes = {name: LocalNode(f"n{n}", folder / str(n)) for n, name in enumerate(names)}
        for node in nodes.values():
            stack.callback(node.kill)
        ours = nodes["stagemesh"]
        ours.serve(*flags)
        ours.wait("/readyz")
        (status,) = httpx.get(f"{ours.url}/api/status", trust_env=False).json()["models"]
        ranks = status["purpose"] == "rerank"
        for name, more in PEERS.items():
            node, purpose = nodes[name], "--reranking" if ranks else "--embeddings"
            node.launch([arguments.peer, "--port", node.port, purpose, *flags, *more], {})
            node.wait("/health")
        runs = [
            {name: ask(node, texts, ranks) for name, node in nodes.items()}
            for _ in range(arguments.runs)
        ]

    best = {name: min(run[name][0] for run in runs) for name in names}
    own, alike = runs[0]["stagemesh"][2], True
    measure = "largest difference" if ranks else "least cosine"
    print(f"{'':22}{'tokens':>8}{'seconds':>9}{'times ours':>12}{measure:>20}")
    for name, (_, tokens, rows) in runs[-1].items():
        figure = np.abs(rows - own).max() if ranks else (rows * own).sum(1).min()
        alike &= ranks or figure >= LEAST_COSINE
        ratio = best[name] / best["stagemesh"]
        print(f"{name:22}{tokens:8}{best[name]:9.2f}{ratio:12.2f}{figure:20.6f}")
    return int(not alike)


if __name__ == "__main__":
    sys.exit(main())
