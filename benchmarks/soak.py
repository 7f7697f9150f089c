"""Loads a mesh with clients of every kind, while its workers and then its heads are killed.

    python benchmarks/soak.py MODEL [--minutes 20] [--clients 32] [--kill-every 60]

Three nodes name the model, and a fourth is a `mesh client`. It fails if a request to a node that
stayed up does not get the right text, or if a node holds more memory, threads or file descriptors
after a round that it survived than before it. It prints how long each kill paused the answers.
"""

import argparse
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
import psutil

from harness.lab import Lab, Node, until
from stagemesh import MeshError
from stagemesh.cli.completion import complete
from stagemesh.decoding.prefixes import MOST_SAVED
from stagemesh_llama.text.clerks import MOST_CLERKS

SERVED = ("--split", "--split-mode", "layer", "--exact", "--ctx-size", 1024, "--parallel", 4)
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
POOLS = {"prefixes": MOST_SAVED, "clerks": MOST_CLERKS}
"""What fills as it is used, and may never pass its size."""
ROUNDS = [("worker", 0.2), ("worker", 0.3), ("head", 0.5)]
"""Who is killed, for what share of the time. The first round is the warm-up."""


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


def one_request(
    client: httpx.Client,
    pick: random.Random,
    right: dict[str, str],
    answers: list[list[float]],
) -> str:
    """How it ended. Capitals mean that it should not have. `answers` gets the times of its text."""
    kind = pick.choice(["plain"] * 5 + ["slow reader", "hang-up", "bad request"])
    prompt, pieces, times = pick.choices(PROMPTS, [4, 4, 4, 1])[0], [], []

    def read(text: str, drafted: int) -> None:
        pieces.append(text)
        times.append(time.monotonic())
        if kind == "hang-up":
            raise HangUpError
        time.sleep(0.2 * (kind == "slow reader"))

    try:
        if kind == "bad request":
            headers = {"Content-Type": "application/json"}
            client.post("/v1/chat/completions", content=pick.choice(BAD_BODIES), headers=headers)
            return "BAD REQUEST ANSWERED"
        text = ask(client, prompt, read)
        answers += [times] * (kind == "plain")
        return f"{kind}: {'right' if text == right[prompt] else 'WRONG'}"
    except HangUpError:
        return f"{kind}: {'right' if right[prompt].startswith(pieces[0]) else 'WRONG'}"
    except (MeshError, httpx.TransportError) as error:
        clear = ("429", *(("400", "404") if kind == "bad request" else ()))
        return f"{kind}: {str(error)[:3]}" if str(error).startswith(clear) else f"FAILED: {error}"


def pause_at(kill: float, times: list[float]) -> float:
    """The longest wait for text at that moment. What was on its way may arrive just after it."""
    return max((b - a for a, b in pairwise(times) if a < kill + 0.3 and b > kill), default=0)


def held(node: Node) -> Counter[str]:
    """Stages are children that start anew with each topology, so they are only counted.

    An idle clerk has a descriptor, and on Linux so has a prefix that is saved in RAM.
    """
    process = psutil.Process(node.process.pid)
    opened = Path(f"/proc/{process.pid}/fd").glob("*")
    prefixes = sum("memfd:prefix" in os.path.realpath(each) for each in opened)
    children = process.children()
    clerks = sum(len(child.children(recursive=True)) for child in children)
    return Counter(
        MiB=process.memory_info().rss >> 20,
        threads=process.num_threads(),
        descriptors=process.num_fds() - prefixes - clerks,
        children=max(len(children), 1),
        prefixes=prefixes,
        clerks=clerks,
    )


class Soak:
    def __init__(self, lab: Lab, options: argparse.Namespace) -> None:
        self.options = options
        self.flags = ("--model", options.model, *SERVED)
        first = lab.node("a", *self.flags)
        self.flags += ("--join", first.token())
        self.nodes = {"a": first} | {name: lab.node(name, *self.flags) for name in "bc"}
        self.laptop = self.nodes["z"] = lab.node("z", "--join", first.token(), command="client")
        self.up = {name: node.process for name, node in self.nodes.items()}
        """The process of each node that answers now."""
        self.picks = [random.Random(seed) for seed in range(options.clients)]
        self.ends: Counter[str] = Counter()
        self.kills: list[tuple[str, str, float]] = []
        self.answers: list[list[float]] = []
        self.model()
        with connect(self.laptop) as client:
            self.right = {prompt: ask(client, prompt) for prompt in PROMPTS}

    def model(self) -> dict:
        """Its status, once it is ready."""

        def ready() -> list[dict]:
            return [each for each in self.laptop.status()["models"] if each["state"] == "ready"]

        return until(ready, "the model")[0]

    def client(self, number: int, stop: threading.Event) -> Counter[str]:
        own: Counter[str] = Counter()
        node = self.nodes["zabc"[number % 4]]
        with connect(node) as client:
            while not stop.is_set():
                if not (process := self.up.get(node.name)):
                    stop.wait(0.2)
                    continue
                end = one_request(client, self.picks[number], self.right, self.answers)
                killed = self.up.get(node.name) is not process
                own["its own node was killed" if killed and end[:6] == "FAILED" else end] += 1
        return own

    def kill(self, role: str, seconds: float) -> None:
        """It is back half way through this time, so that the others must manage without it."""
        time.sleep(seconds / 2)
        stages = self.model()["stages"]
        if role == "worker" and len(stages) == 1:  # a busy head that went on alone stays so
            name, role = min(set("abc") - {stages[0]["node"]}), "spare"
        else:
            name = stages[0 if role == "head" else -1]["node"]
        del self.up[name]
        self.nodes[name].kill()
        self.kills.append((role, name, time.monotonic()))
        time.sleep(seconds / 4)
        self.up[name] = self.nodes[name].start(*self.flags).wait("/health").process
        time.sleep(seconds / 4)

    def round(self, role: str, seconds: float) -> dict[tuple[str, int], Counter[str]]:
        """Returns what each process holds once the mesh is at rest again."""
        stop, end, count = threading.Event(), time.monotonic() + seconds, self.options.clients
        with ThreadPoolExecutor(count) as pool:
            running = [pool.submit(self.client, number, stop) for number in range(count)]
            try:
                while (left := end - time.monotonic()) > 1:
                    self.kill(role, min(left, self.options.kill_every))
            finally:
                stop.set()
        self.ends.update(sum((each.result() for each in running), Counter()))
        until(lambda: len(self.laptop.status()["peers"]) == 3, "every node")
        self.model()
        time.sleep(self.options.rest)
        model = self.model()
        self.ends["REQUESTS LEFT"] += model["active_requests"] + model["queued_requests"]
        roles = {stage["node"]: "worker" for stage in model["stages"]} | {model["head"]: "head"}
        return {
            (f"{name} ({roles.get(name, 'no stage')})", node.process.pid): held(node)
            for name, node in self.nodes.items()
        }

    def run(self) -> bool:
        rests = [self.round(role, 60 * self.options.minutes * share) for role, share in ROUNDS]
        for end, count in sorted((+self.ends).items()):
            print(f"{count:6} {end}")
        faults = [end for end in +self.ends if any(word.isupper() for word in end.split())]
        everything = sorted(moment for times in self.answers for moment in times)
        for role, name, when in self.kills:
            pauses = [pause for times in self.answers if (pause := pause_at(when, times))]
            print(
                f"Killing the {role} {name}: no text for {pause_at(when, everything):.1f} s;",
                f"{len(pauses)} answers under way paused for up to {max(pauses, default=0):.1f} s",
            )
        for before, after in pairwise(rests):
            for key in sorted(before.keys() & after.keys()):
                old, new = before[key], after[key]
                print(key[0], ", ".join(f"{what} {old[what]} to {new[what]}" for what in new))
                faults += [what for what, most in GROWTH.items() if new[what] - old[what] > most]
                faults += [what for what, most in POOLS.items() if new[what] > most]
        for node in self.nodes.values():
            if "Traceback" in (log := node.log()):
                faults.append(f"a traceback at {node.name}")
                print(log[log.index("Traceback") :][:4000])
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
        return not Soak(lab, parser.parse_args()).run()


if __name__ == "__main__":
    sys.exit(main())
