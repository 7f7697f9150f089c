"""What stagemesh adds to llama.cpp's own time for a plain, streamed token."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import anyio
import cyclopts
import httpx
import platformdirs
import psutil

from stagemesh import Hardware, Opening, Sampling, StageOptions, StageOutput, Window
from stagemesh.cli.completion import complete
from stagemesh.cli.remote import connect, read_status
from stagemesh.cli.trial.node import LocalNode
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.child import Open, Run
from stagemesh_llama.process import open_child

STORE = platformdirs.user_cache_path("stagemesh-benchmarks")


@contextmanager
def mesh(ref: str, stages: int) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder:
        nodes = [LocalNode(f"node-{n}", Path(folder, str(n))) for n in range(stages)]
        head, flags = nodes[0], ["--threads", 1]
        head.cache_dir = STORE
        own = ["--model", ref, "--ctx-size", 8192, "--parallel", 1, "--split"][: 5 + stages]
        head.serve(*flags, *own, "--speculative-strategy", "disabled")
        try:
            head.wait("/health")
            for worker in nodes[1:]:
                worker.serve(*flags, token=head.token())
            head.wait("/readyz")
            with connect(head.url) as client:
                yield client, head.process
        finally:
            for node in nodes:
                node.kill()


def per_token(client: httpx.Client, node: psutil.Process, context: int, tokens: int) -> list[float]:
    """Seconds of the node's own CPU time, and seconds in which no stage was at work."""
    messages = [{"role": "user", "content": "Go on: " + "la " * (context - tokens - 50)}]
    marks: list[tuple[float, float, int]] = []

    def mark(*_: object) -> None:
        if not marks:
            marks.append(clocks())

    def clocks() -> tuple[float, float, int]:
        (model,) = read_status(client).models
        idle = time.perf_counter() - sum(stage.busy_seconds for stage in model.stages)
        assert model.counters
        return sum(node.cpu_times()[:2]), idle, model.counters.generated_tokens

    complete(client, None, messages, mark, max_tokens=tokens, ignore_eos=True, seed=1)
    cpu, idle, count = (end - start for start, end in zip(marks[0], clocks(), strict=True))
    return [cpu / count, idle / count]


async def child_call(ref: str) -> float:
    """Seconds for a call to a stage's process that computes nothing, after one that does."""
    model = await LlamaBackend().resolve(ref, ModelStore(STORE), lambda *_: None)
    options = StageOptions(context=256, slots=1, width=16)
    token = Window(0, 0, 0, [1], 1, Opening(Sampling(temperature=0, seed=0), b"", ()))
    seconds = []
    async with open_child() as child:
        await child.call(
            Open(model, 0, model.manifest.layers, options, Hardware(threads=1), []), object
        )
        for _ in range(200):
            await child.call(Run([token], b""), StageOutput)
            start = time.perf_counter()
            await child.call(Run([Window(0, 0, 0, ())], b""), StageOutput)
            seconds.append(time.perf_counter() - start)
    return median(seconds)


def main(ref: str = "HuggingFaceTB/SmolLM2-135M-Instruct", *, tokens: int = 600) -> None:
    def report(what: str, seconds: float) -> None:
        sys.stdout.write(f"{seconds * 1000:6.2f} ms  {what}\n")

    report("each call to a stage's process, beyond llama.cpp", anyio.run(child_call, ref))
    with mesh(ref, stages=1) as (client, node):
        for context in (800, 8000):
            cpu, idle = per_token(client, node, context, tokens)
            report(f"one node, {context} tokens of context: between calls", idle)
            report(
                f"one node, {context} tokens of context: the node's CPU, streaming included", cpu
            )
    with mesh(ref, stages=2) as (client, node):
        report("two nodes on loopback: between calls", per_token(client, node, 800, tokens)[1])


if __name__ == "__main__":
    cyclopts.run(main)
