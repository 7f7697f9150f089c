"""Images, against llama-server.

    python benchmarks/images.py smolvlm [LLAMA_SERVER MODEL.gguf MMPROJ.gguf]
    python benchmarks/images.py first-token LLAMA_SERVER MODEL.gguf MMPROJ.gguf [--rounds 3]
    python benchmarks/images.py tiny LLAMA_SERVER > tests/e2e/upstream_images.json

`smolvlm` asks about drawn shapes, whole and split, asks again, and kills the worker in an answer.
With no files, it imports the model, and holds its answers to the drawings and not to upstream's.
`tiny` records what upstream makes of the tests' random models.
The variable THREADS sets each server's threads.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image, ImageDraw

from harness import tiny_projectors
from harness.lab import Lab, until
from stagemesh.cli.trial.node import LOOPBACK, free_port

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DRAWN = [("red", "circle"), ("green", "triangle")]
QUESTIONS = "What color is the shape?", "What shape is this?"
THREADS = os.environ.get("THREADS") or psutil.cpu_count(logical=False)


def asking(colour: str, shape: str, question: str = QUESTIONS[0]) -> list[dict[str, Any]]:
    image = Image.new("RGB", (640, 320), "white")
    pen, box = ImageDraw.Draw(image), (200, 40, 440, 280)
    if shape == "triangle":
        pen.polygon([(320, 40), (180, 280), (460, 280)], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, colour)
    part = tiny_projectors.part_of(tiny_projectors.file_of(image))
    return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]


@contextmanager
def upstream(program: Path, model: Path, projector: Path) -> Iterator[str]:
    port = free_port()
    flags = ["-m", model, "--mmproj", projector, "-c", 4096, "-t", THREADS, "-np", 1]
    command = list(map(str, [program, *flags, "--host", LOOPBACK, "--port", port]))
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        url = f"http://{LOOPBACK}:{port}"

        def ready() -> bool:
            assert process.poll() is None, f"{program} has exited"
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", trust_env=False).is_success
            return False

        try:
            until(ready)
            yield url
        finally:
            process.kill()


def ask(url: str, messages: list[dict[str, Any]], **fields: object) -> Any:
    body = {"messages": messages, "temperature": 0, "max_tokens": 24} | fields
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None, trust_env=False)
    return reply.raise_for_status().json()


def text_of(answer: Any) -> str:
    return answer["choices"][0]["message"]["content"]


def stream(url: str, messages: list[dict[str, Any]], interrupt: Callable[[], None]) -> str:
    body = {"messages": messages, "temperature": 0, "max_tokens": 200, "stream": True}
    pieces = []
    route = f"{url}/v1/chat/completions"
    with httpx.stream("POST", route, json=body, timeout=None, trust_env=False) as reply:
        for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
            pieces.append(json.loads(line[6:])["choices"][0]["delta"].get("content") or "")
            if len(pieces) == 3:
                interrupt()
    return "".join(pieces)


def smolvlm(lab: Lab, files: list[Path]) -> None:
    cases = [(*drawn, question) for drawn in DRAWN for question in QUESTIONS]
    model, flags, theirs = SMOLVLM, ["--ctx-size", 4096, "--threads", THREADS], {}
    if files:
        model, flags = files[1], [*flags, "--mmproj", files[2]]
        with upstream(*files) as url:
            theirs = {case: ask(url, asking(*case)) for case in cases}
    whole = lab.serve(model, *flags)
    head, worker = lab.split(model, *flags)
    for case in cases:
        split, unsplit = (ask(node.url, asking(*case)) for node in (head, whole))
        print(f"{case}: {text_of(split)!r}", flush=True)
        assert text_of(split) == text_of(unsplit)
        assert case[QUESTIONS.index(case[2])] in text_of(split).lower()
        if their := theirs.get(case):
            print(f"  llama-server: {text_of(their)!r}")
            assert split["usage"]["prompt_tokens"] == their["usage"]["prompt_tokens"]
    print("The split and the whole model give the same text.")

    def counters() -> Any:
        return head.status()["models"][0]["counters"]

    tiles, answered = counters()["tiles_encoded"], split["choices"][0]["message"]
    turns = [*asking(*cases[-1]), answered, {"role": "user", "content": "Describe it at length."}]
    timings = ask(head.url, turns, max_tokens=1)["timings"]
    again = counters()["tiles_encoded"] - tiles
    computed, cached = timings["prompt_n"], timings["cache_n"]
    print(f"A second turn: {again} tiles encoded, {computed} tokens computed, {cached} cached.")
    assert not again
    assert cached >= split["usage"]["prompt_tokens"]

    survived = stream(head.url, turns, worker.kill)
    assert survived == stream(whole.url, turns, lambda: None)
    assert (counters()["failovers"], counters()["tiles_encoded"]) == (1, tiles)
    print(f"With the worker killed in mid-answer, the same {len(survived)} characters.")


def first_token(lab: Lab, program: Path, model: Path, projector: Path, rounds: int) -> None:
    """The servers take turns, and each round has an image that neither has seen."""
    node = lab.serve(model, "--mmproj", projector, "--ctx-size", 4096, "--threads", THREADS)
    with upstream(program, model, projector) as url:
        seconds: dict[str, list[float]] = {url: [], node.url: []}
        for number in range(rounds):
            messages = asking(f"#ff00{number:02x}", "circle")
            for each, times in seconds.items():
                start = time.monotonic()
                tokens = ask(each, messages, max_tokens=1)["usage"]["prompt_tokens"]
                times.append(time.monotonic() - start)
    for name, times in zip(("llama-server", "stagemesh"), seconds.values(), strict=True):
        print(f"{name}: {', '.join(f'{each:.2f}' for each in times)} s for {tokens} tokens")
    theirs, ours = map(statistics.median, seconds.values())
    print(f"{theirs / ours:.2f} times as soon, with {THREADS} threads")


def tiny(folder: Path, program: Path) -> None:
    found = {}
    for kind, make in tiny_projectors.KINDS.items():
        with upstream(program, *make(folder)) as url:
            messages = [{"role": "user", "content": tiny_projectors.ASKED}]
            answer = ask(url, messages, **tiny_projectors.GREEDY)
        logprobs = [round(each, 4) for each in tiny_projectors.chances(answer)]
        found[kind] = {"prompt_tokens": answer["usage"]["prompt_tokens"], "logprobs": logprobs}
    print("{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in found.items()) + "\n}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("check", choices=["smolvlm", "first-token", "tiny"])
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        if given.check == "tiny":
            tiny(lab.folder, *given.files)
        elif given.check == "smolvlm":
            smolvlm(lab, given.files)
        else:
            first_token(lab, *given.files, given.rounds)


if __name__ == "__main__":
    main()
