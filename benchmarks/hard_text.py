"""Whether hard requests hold up another client's stream, and how much memory they take.

It exits 1 if a gap in that stream passes both 200 ms and three times its usual longest.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import cyclopts
import httpx
import psutil

from harness import upstream
from loopback import SMALL_MODEL, mesh

HELLO = {"role": "user", "content": "Hello"}
CHAT = "/v1/chat/completions"


def held_to(schema: object, **fields: object) -> tuple[str, dict[str, Any]]:
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return CHAT, {"messages": [HELLO], "response_format": form, "max_tokens": 40, **fields}


def tool(number: int) -> dict[str, Any]:
    properties = {f"p{number}_{n}": {"type": "string"} for n in range(3)}
    function = {"name": f"t{number}", "parameters": {"type": "object", "properties": properties}}
    return {"type": "function", "function": function}


def cases(seven: int) -> dict[str, tuple[str, dict[str, Any]]]:
    links = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(26)}
    brackets = {"role": "assistant", "content": "[" * 5000}
    return {
        "30,000 letters": ("/tokenize", {"content": "A" * 30_000}),
        "26 doubled $defs": held_to({"$ref": "#/$defs/0", "$defs": links | {"26": {}}}),
        "ambiguous pattern": held_to({"type": "string", "pattern": "^([a-z]*,?){1,30}$"}),
        "enum of 20,000": held_to({"enum": [f"v{n}" for n in range(20_000)]}),
        "dead end": held_to({"enum": [7]}, logit_bias={seven: False}),
        "maxItems 2,000": held_to({"items": {"type": "integer"}, "maxItems": 2000}),
        "5,000 brackets": held_to({}, messages=[HELLO, brackets]),
        # It is longer than the context, so only the text work is in it, and no long prefill.
        "250 tools": (CHAT, {"messages": [HELLO], "tools": [*map(tool, range(250))]}),
        "10 MB to /tokenize": (
            "/tokenize",
            {"content": "Some words. " * 870_000, "with_pieces": True},
        ),
    }


@contextmanager
def watched(client: httpx.Client, node: psutil.Process) -> Iterator[tuple[list[float], list[int]]]:
    """The gaps in another client's stream, and the memory of the node with its children."""
    gaps: list[float] = []
    memory: list[int] = []
    flowing, done = threading.Event(), threading.Event()

    def stream() -> None:
        body = {"prompt": "Once", "stream": True, "ignore_eos": True, "logprobs": 0, "seed": 1}
        while not done.is_set():
            times = []
            with client.stream("POST", "/v1/completions", json=body | {"max_tokens": 900}) as reply:
                for _ in filter(None, reply.raise_for_status().iter_lines()):
                    times.append(time.perf_counter())
                    flowing.set()
                    if done.is_set():
                        break
            gaps.extend(later - earlier for earlier, later in pairwise(times))

    def weigh() -> None:
        while not memory or not done.wait(0.1):
            with suppress(psutil.Error):
                family = [node, *node.children(recursive=True)]
                memory.append(sum(each.memory_info().rss for each in family))

    threads = [threading.Thread(target=each) for each in (stream, weigh)]
    for thread in threads:
        thread.start()
    flowing.wait(60)
    try:
        yield gaps, memory
    finally:
        done.set()
        for thread in threads:
            thread.join()


def main(ref: str = SMALL_MODEL, *, threads: int = 1) -> int:
    """Memory is the sum of resident sizes, in which shared pages count more than once."""
    template = upstream.template("Qwen-Qwen2.5-7B-Instruct")
    flags = ("--threads", threads, "--ctx-size", 1024, "--parallel", 2)
    flags += ("--chat-template-file", template, "--speculative-strategy", "disabled")
    with mesh(ref, 1, *flags) as (client, (node,)):
        client.event_hooks = {}  # an error is a result here
        (seven,) = client.post("/tokenize", json={"content": "7"}).json()["tokens"]
        with watched(client, node.process) as (gaps, memory):
            time.sleep(5)
        allowed, late = max(3 * max(gaps), 0.2), 0
        print(f"{'':20} status  seconds  longest gap, ms  memory, MB")
        print(f"{'nothing':36} {max(gaps) * 1000:16.0f} {max(memory) / 1e6:11.0f}")
        for name, (path, body) in cases(seven).items():
            request = client.build_request("POST", path, json=body, timeout=600)
            with watched(client, node.process) as (gaps, memory):
                start = time.perf_counter()
                status = client.send(request).status_code
                seconds = time.perf_counter() - start
            late += max(gaps) > allowed
            figures = f"{seconds:8.2f} {max(gaps) * 1000:16.0f} {max(memory) / 1e6:11.0f}"
            print(f"{name:20} {status:6} {figures}", flush=True)
    return int(late > 0)


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
