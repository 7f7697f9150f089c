"""Counts the answers that stay the same across drafts, caching, batching, threads and splits."""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import anyio
import cyclopts
import msgspec
import platformdirs

from stagemesh.cli.completion import Answer, Messages, complete
from stagemesh.cli.remote import connect
from stagemesh.cli.trial.node import LocalNode
from stagemesh.cli.trial.workloads import WORKLOADS
from stagemesh.placement.lock import Lock, LockedStage
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.backend import LlamaBackend

# Stages, clients at once, and the head's flags. The first is the reference.
SETUPS = [
    (1, 1, "--speculative-strategy disabled --no-prefix-cache --threads 2"),
    (1, 4, "--speculative-strategy cache --threads 1"),
    (2, 1, "--speculative-strategy suffix --threads 1"),
    (3, 4, "--speculative-strategy auto --threads 1"),
]


def answers(
    ref: str, stages: int, clients: int, flags: str, prompts: list[Messages], tokens: int
) -> list[Answer]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        head, *workers = (LocalNode(f"n{n}", Path(folder, str(n))) for n in range(stages))
        head.cache_dir = platformdirs.user_cache_path("stagemesh-benchmarks")
        own = ["--model", ref, "--exact", "--ctx-size", 2048, "--parallel", clients]
        if workers:
            lock = Path(folder, "lock.json")
            lock.write_text(even_lock(ref, stages))
            own += ["--split-topology-lock", lock]
        head.serve(*own, *flags.split())
        stack.callback(head.kill)
        head.wait("/health")
        for worker in workers:
            worker.serve("--threads", 1, token=head.token())
            stack.callback(worker.kill)
        head.wait("/readyz")
        client = stack.enter_context(connect(head.url))

        def ask(index: int) -> Answer:
            fields = {"temperature": 0.9 * (index % 2), "seed": index, "max_tokens": tokens}
            return complete(client, None, prompts[index // 2], lambda *_: None, **fields)

        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(ask, range(2 * len(prompts))))


def even_lock(ref: str, stages: int) -> str:
    store = ModelStore(platformdirs.user_cache_path("stagemesh-benchmarks"))
    layers = anyio.run(LlamaBackend().resolve, ref, store, lambda *_: None).manifest.layers
    ranges = [
        LockedStage(f"n{n}", layers * n // stages, layers * (n + 1) // stages)
        for n in range(stages)
    ]
    return msgspec.json.encode(Lock(version=1, model=ref, stages=tuple(ranges))).decode()


def main(
    ref: str = "HuggingFaceTB/SmolLM2-135M-Instruct", *, count: int = 100, tokens: int = 48
) -> None:
    """Each prompt is asked twice: greedily, and with a seed."""
    dice, makers = random.Random(0), cycle(WORKLOADS.values())
    prompts = [next(make(dice)) for make in islice(makers, count // 2)]
    reference = answers(ref, *SETUPS[0], prompts, tokens)
    differing = 0
    for stages, clients, flags in SETUPS[1:]:
        found = answers(ref, stages, clients, flags, prompts, tokens)
        same = sum(a.text == b.text for a, b in zip(found, reference, strict=True))
        accepted = sum(answer.timings.draft_n_accepted for answer in found)
        differing += len(found) - same
        setup = f"{stages} stages, {clients} clients, {flags}"
        print(f"{same} of {len(found)} equal, {accepted} drafted tokens accepted: {setup}")
    sys.exit(bool(differing))


if __name__ == "__main__":
    cyclopts.run(main)
