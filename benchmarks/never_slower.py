"""The speed of `auto` over that of `disabled`, where drafts have least to give.

    python benchmarks/never_slower.py CASE... [--stages 1] [--rounds N]

`unforeseen` is one client whose text never repeats. `crowd` is eight clients who chat at once, on
SmolLM2-1.7B with the 135M model as its drafter. Both servers get the same prompts and seeds in
turn. In a round each client asks twice, and a speed is all the tokens over all the time.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from harness import real_shapes
from loopback import SMALL_MODEL, mesh
from stagemesh.cli.trial.workloads import chat

Request = dict[str, Any]


class Case(NamedTuple):
    model: str
    clients: int
    rounds: int
    requests: Iterator[Request]
    drafter: tuple[str, ...] = ()


def unforeseen(folder: Path) -> Case:
    shape = real_shapes.QWEN3_30B._replace(layers=8, vocabulary=32_000)
    texts = (real_shapes.words([start]) for start in count(1000, 200))
    requests = ({"messages": [{"role": "user", "content": text}]} for text in texts)
    return Case(str(real_shapes.reciter(folder / "model.gguf", shape)), 1, 21, requests)


def crowd(_: Path) -> Case:
    talks = enumerate(chat(random.Random(1)))
    requests = ({"messages": talk, "seed": seed, "temperature": 0.7} for seed, talk in talks)
    drafter = "--speculative-draft-model", SMALL_MODEL
    return Case("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8, 7, requests, drafter)


def run(client: httpx.Client, requests: Sequence[Request], clients: int) -> tuple[float, list[str]]:
    """Tokens a second, and the texts."""

    def answer(request: Request) -> Any:
        body = {"temperature": 0, "max_tokens": 96, "ignore_eos": True, **request}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(answer, requests))
    speed = sum(each["usage"]["completion_tokens"] for each in answers)
    speed /= time.perf_counter() - start
    return speed, [each["choices"][0]["message"]["content"] for each in answers]


def ratios(case: Case, stages: int, rounds: int | None) -> Iterator[float]:
    flags = "--parallel", case.clients, "--ctx-size", 512, *("--threads", 1) * (stages > 1)
    strategies = {"auto": case.drafter, "disabled": ()}
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(
                mesh(case.model, stages, *flags, "--speculative-strategy", name, *more)
            )[0]
            for name, more in strategies.items()
        }
        for number in range(rounds or case.rounds):
            requests = list(islice(case.requests, 2 * case.clients))
            order = sorted(clients, reverse=number % 2 == 1)
            runs = {name: run(clients[name], requests, case.clients) for name in order}
            (auto, text), (disabled, plain_text) = runs["auto"], runs["disabled"]
            if text != plain_text:
                raise SystemExit(f"The texts differ:\n{text}\n{plain_text}")
            yield auto / disabled


CASES = {case.__name__: case for case in (unforeseen, crowd)}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("cases", nargs="+", choices=CASES)
parser.add_argument("--stages", type=int, default=1)
parser.add_argument("--rounds", type=int)
options = parser.parse_args()
for name in options.cases:
    with tempfile.TemporaryDirectory() as folder:
        found = sorted(ratios(CASES[name](Path(folder)), options.stages, options.rounds))
    print(f"{name}: {statistics.median(found):.3f}, from {found[0]:.3f} to {found[-1]:.3f}")
