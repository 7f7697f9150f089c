"""Counts the answers that stay the same across drafts, caching, batching, threads and splits."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import cyclopts

from loopback import SMALL_MODEL, mesh
from stagemesh.cli.completion import Answer, Messages, complete
from stagemesh.cli.trial.workloads import WORKLOADS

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
    own = ("--exact", "--ctx-size", 2048, "--parallel", clients, *flags.split())
    with mesh(ref, stages, *own) as (client, _):

        def ask(index: int) -> Answer:
            fields = {"temperature": 0.9 * (index % 2), "seed": index, "max_tokens": tokens}
            return complete(client, None, prompts[index // 2], lambda *_: None, **fields)

        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(ask, range(2 * len(prompts))))


def main(ref: str = SMALL_MODEL, *, count: int = 100, tokens: int = 48) -> None:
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
