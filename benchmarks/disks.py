"""Times a mixture of experts that has memory for half of it, against what bounds that.

    python benchmarks/disks.py experts hybrid window

For each shape it writes a model of 24 layers, about 10 GB, to the temporary folder (`TMPDIR`),
whose disk is the one that is measured. It needs as much memory again.
"""

import argparse
import hashlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from harness import real_shapes
from harness.lab import Lab
from loopback import Row, print_table, resolve
from recitals import MIXTURES, SHAPES, write_model
from stagemesh import Hardware, Model, StageOptions, Window
from stagemesh_llama.stage.disks import read_speed
from stagemesh_llama.stage.native import NativeStage

PROMPT, TOKENS, CONTEXT = 2000, 32, 4096


class Run(NamedTuple):
    seconds: float
    missed: int
    read: int
    logits: str


def runs(stages: Sequence[NativeStage], frames: Sequence[Window]) -> Run:
    def counted(name: str) -> int:
        return sum(stage.report().expert_bytes.get(name, 0) for stage in stages)

    missed, read, digest, seconds = counted("missed"), counted("read"), hashlib.sha256(), 0.0
    for window in frames:
        rows, start = b"", time.perf_counter()
        for stage in stages:
            rows = stage.run([window], rows).activations
        seconds += time.perf_counter() - start
        if window.outputs:
            digest.update(stages[-1].logits(len(window.tokens) - 1))
    return Run(seconds, counted("missed") - missed, counted("read") - read, digest.hexdigest())


def trial(model: Model, cuts: Sequence[int], on_disk: int, width: int, count: int) -> list[Run]:
    """A prompt and then single tokens, so many times."""
    bounds, done = [0, *cuts, model.manifest.layers], []
    sizes = StageOptions(context=CONTEXT, slots=1, width=width, exact=True)
    hardware = Hardware(threads=options.threads, on_disk=on_disk // (len(cuts) + 1))
    stages = [NativeStage(model, range(*ends), sizes, hardware) for ends in pairwise(bounds)]
    runs(stages, [Window(0, 0, 0, list(range(500, 564)), 1)])
    for first in range(1000, 1000 + count * 5000, 5000):
        tokens = list(range(first, first + options.prompt + TOKENS))
        chunks = [(at, min(at + width, options.prompt)) for at in range(0, options.prompt, width)]
        steps = [(at, at + 1) for at in range(options.prompt, len(tokens))]
        for spans in chunks, steps:
            frames = [Window(0, 0, a, tokens[a:b], int(b >= options.prompt)) for a, b in spans]
            done.append(runs(stages, frames))
    for stage in stages:
        stage.close()
    return done


def served(path: Path, lent: int) -> tuple[int, int, int]:
    """What a node leaves on disk, its widest frame, and the peak memory of its stage."""
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        flags = "--max-memory", lent, "--ctx-size", CONTEXT, "--parallel", 1
        node = lab.serve(path, *flags, "--threads", options.threads)
        answer = node.chat(real_shapes.words(range(options.prompt)), max_tokens=8)
        if answer["choices"][0]["message"]["content"].split()[0] != f"w{options.prompt}":
            raise SystemExit(f"The node's answer is wrong: {answer}")
        (status,) = node.status()["models"]
        children = psutil.Process(node.process.pid).children()
        peak = max(_peak(child.pid) for child in children)
        return status["stages"][0]["shares"][0]["on_disk"], status["frame_width"], peak


def _peak(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def rows() -> Iterator[Row]:
    yield (
        "Like",
        "Work",
        "ms",
        "In memory",
        "Missed bytes",
        "Over the longer",
        "Read in vain",
        "Disk",
        "Peak",
    )
    for name in options.models:
        like, shape = SHAPES[name]
        with tempfile.TemporaryDirectory() as folder:
            path = write_model(Path(folder), shape, options.layers)
            model, lent = resolve(str(path), Path(folder, "store")), path.stat().st_size // 2
            whole = trial(model, (), 0, 512, options.runs)
            on_disk, width, peak = served(path, lent)
            before = read_speed(path, 2048)
            alone = trial(model, (), on_disk, width, options.runs)
            rate = (before + read_speed(path, 2048)) / 2
            split = trial(model, (options.layers // 2,), on_disk, width, 1)
        if any(
            a.logits != b.logits
            for each in (alone, split)
            for a, b in zip(each, whole, strict=False)
        ):
            raise SystemExit(f"The logits of {name} differ from those in memory.")
        for kind, (work, count) in enumerate(
            [(f"A prompt of {options.prompt:,}", 1), ("A token", TOKENS)]
        ):
            ours = alone[kind::2]
            times = (
                [run.seconds for run in ours],
                [run.seconds for run in whole[kind::2]],
                [run.missed / rate for run in ours],
            )
            seconds, *limits = (median(each) / count for each in times)
            vain = sum(run.read for run in ours) / sum(run.missed for run in ours) - 1
            yield (
                like,
                work,
                *(f"{1000 * each:,.0f}" for each in (seconds, *limits)),
                f"{seconds / max(limits):.2f}",
                f"{vain:.0%}",
                f"{rate / 1e9:.2f} GB/s",
                f"{peak / lent:.0%}",
            )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("models", nargs="+", choices=MIXTURES)
parser.add_argument("--layers", type=int, default=24)
parser.add_argument("--prompt", type=int, default=PROMPT, help="tokens")
parser.add_argument("--runs", type=int, default=3, help="prompts")
parser.add_argument("--threads", type=int, default=2)
options = parser.parse_args()
print_table(rows())
