"""One caller's short requests beside another's flood of long ones, on a real node."""

import math
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, islice
from pathlib import Path
from statistics import mean, median

import cyclopts
import httpx

from loopback import SMALL_MODEL, mesh
from stagemesh.cli.completion import Answer, complete
from stagemesh.runtime.models.assessing import CPU_WIDTH

SHORT_REQUESTS = 4
"""With the flood, they fit the queue of one caller."""
SUBJECTS = "a lighthouse", "a beekeeper", "a night train", "an old map", "a flooded town"
PLACES = "".join(f"Room {n} has {n * 7} boxes. " for n in range(8))


def ask(client: httpx.Client, text: str, tokens: int, seed: int) -> Answer:
    sampling = {"temperature": 0.8, "seed": seed, "presence_penalty": 0.2, "ignore_eos": True}
    messages = [{"role": "user", "content": text}]
    return complete(client, None, messages, max_tokens=tokens, **sampling)


def short(client: httpx.Client, number: int) -> Answer:
    return ask(client, f"Name a colour, number {number}.", 2, number)


def flood(
    sender: httpx.Client,
    others: Iterator[httpx.Client],
    prompts: list[str],
    tokens: int,
    gap: float,
) -> tuple[float, list[Answer], list[Answer]]:
    """Seconds until all have ended, the long answers, and the short ones that came meanwhile."""
    clients = list(islice(others, SHORT_REQUESTS))  # making one takes the model's processor time
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts) + SHORT_REQUESTS) as threads:
        long = [threads.submit(ask, sender, text, tokens, n) for n, text in enumerate(prompts)]
        brief = []
        for number, client in enumerate(clients):
            time.sleep(gap)
            brief.append(threads.submit(short, client, number))
    return time.perf_counter() - start, [f.result() for f in long], [f.result() for f in brief]


def main(
    model: str = SMALL_MODEL, requests: int = 60, tokens: int = 64, rounds: int = 2, stages: int = 1
) -> None:
    """Each round sends all under one key, and again with the short ones under others."""
    subjects = zip(range(requests), cycle(SUBJECTS))
    prompts = [f"Story {n}, about {subject}. {PLACES}Write it." for n, subject in subjects]
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys")).write_text("\n".join(map(str, range(1000))))
        flags = "--api-key-file", keys, "--exact", "--ctx-size", 2048, "--parallel", 4
        with mesh(model, stages, *flags) as (_, (head, *_)):
            # A new key has no cached prefixes, and no earlier answers to draft from.
            callers = (
                httpx.Client(
                    base_url=head.url,
                    headers={"authorization": f"Bearer {key}"},
                    timeout=600,
                    trust_env=False,
                )
                for key in count()
            )
            sys.exit(not compare(callers, prompts, tokens, rounds))


def compare(callers: Iterator[httpx.Client], prompts: list[str], tokens: int, rounds: int) -> bool:
    lone = next(callers)
    alone = [ask(lone, text, tokens, n) for n, text in enumerate(prompts)]
    idle = [short(next(callers), n) for n in range(SHORT_REQUESTS)]
    right = [answer.text for answer in alone + idle]
    body = {"prompt": [1] * CPU_WIDTH, "max_tokens": 1, "cache_prompt": False}
    frames = [lone.post("/v1/completions", json=body).json()["timings"] for _ in range(5)]
    frame = median(timings["prompt_ms"] for timings in frames) / 1000
    usual = median(answer.first_token_seconds for answer in idle)
    gap = sum(answer.seconds for answer in alone) / 4 / (SHORT_REQUESTS + 1)
    print(f"idle: first token {usual * 1000:.0f} ms, a full frame {frame * 1000:.0f} ms")

    speeds: dict[bool, list[float]] = {False: [], True: []}
    worst, same = 0.0, True
    for number in range(2 * rounds):
        apart, sender = bool(math.ceil(number / 2) % 2), next(callers)  # so that drift cancels out
        others = callers if apart else cycle([sender])
        seconds, long, brief = flood(sender, others, prompts, tokens, gap)
        speeds[apart].append(sum(answer.tokens for answer in long + brief) / seconds)
        waits = [answer.first_token_seconds for answer in brief]
        matching = sum(a.text == text for a, text in zip(long + brief, right, strict=True))
        worst, same = max([worst, *waits * apart]), same and matching == len(right)
        print(
            f"{'other callers' if apart else 'one caller':13}: {speeds[apart][-1]:.0f} tokens/s,"
            f" first tokens after {', '.join(f'{wait * 1000:.0f}' for wait in waits)} ms,"
            f" {matching} of {len(right)} texts as alone",
            flush=True,
        )
    limit, speed = 3 * usual + frame, mean(speeds[True]) / mean(speeds[False])
    print(
        f"worst first token {worst * 1000:.0f} ms, limit {limit * 1000:.0f} ms; speed {speed:.1%}"
    )
    return same and worst <= limit and speed >= 0.95


if __name__ == "__main__":
    cyclopts.run(main)
