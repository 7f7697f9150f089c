"""Loads three nodes with clients of every kind, while a worker is killed again and again.

    python benchmarks/soak.py MODEL [--minutes 20] [--clients 32] [--kill-every 60]

It fails if a request ends with neither the right text nor a clear error, or if a node that is
never killed holds more memory, threads or file descriptors at the end than after warm-up.
"""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from loopback import write_even_lock

from stagemesh import MeshError
from stagemesh.cli.completion import complete

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from lab import Lab, Node, until

SERVED = ("--exact", "--ctx-size", 1024, "--parallel", 4)
ROWS = [f"Row {n}: the shelf holds {n * 7} boxes.\n" for n in range(40)]
PROMPTS = [
    "Name three rivers.",
    "Write a line about rain.",
    "Repeat this list.\n" + "".join(ROWS[:4]),
    "Repeat this list.\n" + "".join(ROWS),
]
BAD_BODIES = [
    b'{"messages": [',
    b'{"messages": "hello"}',
    b'{"model": "absent", "messages": [{"role": "user", "content": "hi"}]}',
    b'{"messages": [{"role": "user", "content": "%s"}]}' % (b"1 " * 2000),
]
GROWTH = {"MiB": 24, "threads": 2, "descriptors": 2, "children": 0}
"""What may be gained after warm-up."""


class HangUpError(Exception):
    pass


def connect(node: Node) -> httpx.Client:
    def refuse(response: httpx.Response) -> None:
        if not response.is_success:
            response.read()
            raise MeshError(f"{response.status_code}: {response.json()['error']['message']}")

    hooks = {"response": [refuse]}
    return httpx.Client(base_url=node.url, timeout=900, event_hooks=hooks, trust_env=False)


def ask(client: httpx.Client, prompt: str, on_text=lambda text, drafted: None) -> str:
    messages = [{"role": "user", "content": prompt}]
    return complete(client, None, messages, on_text, temperature=0.7, seed=1, max_tokens=24).text


def one_request(client: httpx.Client, pick: random.Random, right: dict[str, str]) -> str:
    """How it ended. Capitals mean that it should not have."""
    kind = pick.choice(["plain"] * 5 + ["slow reader", "hang-up", "bad request"])
    prompt, pieces = pick.choices(PROMPTS, [4, 4, 4, 1])[0], []

    def read(text: str, drafted: int) -> None:
        pieces.append(text)
        if kind == "hang-up":
            raise HangUpError
        time.sleep(0.2 * (kind == "slow reader"))

    try:
        if kind == "bad request":
            headers = {"Content-Type": "application/json"}
            client.post("/v1/chat/completions", content=pick.choice(BAD_BODIES), headers=headers)
            return "BAD REQUEST ANSWERED"
        return f"{kind}: {'right' if ask(client, prompt, read) == right[prompt] else 'WRONG'}"
    except HangUpError:
        return f"{kind}: {'right' if right[prompt].startswith(pieces[0]) else 'WRONG'}"
    except MeshError as error:
        clear = ("429", "503", *(("400", "404") if kind == "bad request" else ()))
        return f"{kind}: {str(error)[:3]}" if str(error).startswith(clear) else f"FAILED: {error}"


def held(node: Node) -> Counter[str]:
    """Stages are children that start anew with each topology, so they are only counted."""
    process = psutil.Process(node.process.pid)
    return Counter(
        MiB=process.memory_info().rss >> 20,
        threads=process.num_threads(),
        descriptors=process.num_fds(),
        children=max(len(process.children(recursive=True)), 1),
    )


def soak(lab: Lab, options: argparse.Namespace) -> bool:
    # With no lock, a worker that was killed once would come back as a spare.
    lock = write_even_lock(lab.folder, options.model, "abc", lab.folder / "store")
    head = lab.node("a", "--model", options.model, "--split-topology-lock", lock, *SERVED)
    victim, steady = (lab.node(name, "--join", head.token()) for name in "bc")
    with connect(head.wait()) as client:
        right = {prompt: ask(client, prompt) for prompt in PROMPTS}
    picks = [random.Random(seed) for seed in range(options.clients)]
    ends: Counter[str] = Counter()

    def clients(number: int, stop: threading.Event) -> Counter[str]:
        own: Counter[str] = Counter()
        with connect(steady if number % 4 == 3 else head) as client:
            while not stop.is_set():
                own[one_request(client, picks[number], right)] += 1
        return own

    def load(seconds: float) -> list[Counter[str]]:
        stop, end = threading.Event(), time.monotonic() + seconds
        with ThreadPoolExecutor(options.clients) as pool:
            running = [pool.submit(clients, number, stop) for number in range(options.clients)]
            try:
                while (left := end - time.monotonic()) > 0:
                    time.sleep(min(left, options.kill_every) / 2)
                    ends["workers killed"] += 1
                    victim.kill()
                    victim.start("--join", head.token())
                    time.sleep(min(left, options.kill_every) / 2)
            finally:
                stop.set()
        ends.update(sum((each.result() for each in running), Counter()))
        until(lambda: len(head.status()["peers"]) == 2, "the worker")
        head.wait()
        time.sleep(options.rest)
        return [held(head), held(steady)]

    warm, last = load(options.minutes * 15), load(options.minutes * 45)
    model = head.status()["models"][0]
    ends["failovers"] = model["counters"]["failovers"]
    faults = [end for end in ends if any(word.isupper() for word in end.split())]
    faults += ["requests left"] * (model["active_requests"] + model["queued_requests"])
    for end, count in sorted(ends.items()):
        print(f"{count:6} {end}")
    for node, before, after in zip((head, steady), warm, last, strict=True):
        print(node.name, ", ".join(f"{what} {before[what]} to {after[what]}" for what in GROWTH))
        faults += [what for what, most in GROWTH.items() if after[what] - before[what] > most]
        faults += ["a traceback"] * ("Traceback" in node.log())
    print(f"Failed: {', '.join(faults)}" if faults else "Passed")
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--kill-every", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--rest", type=float, default=12, metavar="SECONDS")
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        return not soak(lab, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
