"""Whether our samplers leave what llama.cpp's leave, of a real model's logits. It needs CMake."""

import ctypes
import inspect
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio
import cyclopts
import msgspec
import numpy as np

from loopback import SMALL_MODEL, Row, print_table, resolve
from stagemesh import Hardware, Opening, Sampling, StageOptions, Window
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.stage.native import NativeStage

HERE = Path(__file__).parent
ROOT = HERE.parent
CONTEXT = 1024
TEXT = f"{inspect.getsource(shlex.join)}\nOnce more, since the river was high that year:\n\n" * 3
USUAL: dict[str, Any] = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
XTC: dict[str, Any] = {"xtc_probability": 1, "xtc_threshold": 0.05}
DRY: dict[str, Any] = {"dry_multiplier": 0.8, "dry_penalty_last_n": -1}
DYNAMIC: dict[str, Any] = {"temperature": 1.2, "dynatemp_range": 0.8, "dynatemp_exponent": 1.5}
ALL = USUAL | XTC | DRY | DYNAMIC | {"typical_p": 0.9, "top_n_sigma": 3, "repeat_penalty": 1.1}
CASES: dict[str, dict[str, Any]] = {
    "DRY": DRY,
    "DRY, 64 tokens, other breakers": {"dry_multiplier": 2, "dry_sequence_breakers": ("the ri",)},
    "`typical_p`": {"typical_p": 0.9},
    "`top_n_sigma`": {"top_n_sigma": 1.5},
    "XTC after `min_p`": XTC | {"min_p": 0.02},
    "Dynamic temperature after the usual filters": USUAL | DYNAMIC,
    "`min_keep`": USUAL | {"min_keep": 3},
    "All at once": ALL,
    "All, in another order": ALL | {"order": "tkmdxpyse"},
}


def library(build: Path) -> ctypes.CDLL:
    include = f"-DCMAKE_PROJECT_stagemesh_INCLUDE={HERE / 'samplers' / 'both.cmake'}"
    for command in (
        ["cmake", "-S", ROOT, "-B", build, "-DCMAKE_BUILD_TYPE=Release", include],
        ["cmake", "--build", build, "--target", "both-samplers"],
    ):
        subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
    return ctypes.CDLL(str(build / "both-samplers.so"))


def chances(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(float) - logits.max())
    return np.asarray(weights / weights.sum())


def rows(both: ctypes.CDLL, tokens: list[int], logits: np.ndarray) -> Iterator[Row]:
    """`logits` come before each of the last tokens."""
    yield (
        "Sampler",
        "Positions",
        "With the same tokens",
        "That it changes",
        "Widest gap in a chance",
    )
    prompt, answer = tokens[: -len(logits)], tokens[-len(logits) :]
    for name, settings in CASES.items():
        sampling = Sampling(seed=0, **settings)
        opening = msgspec.json.encode(Opening(sampling, b"", (), sampling.looked_at(prompt)))
        both.start(opening, np.array(prompt, np.int32).ctypes, len(prompt), CONTEXT)
        same, changed, gap = 0, 0, 0.0
        for row, token in zip(logits, answer, strict=True):
            ours, theirs = np.empty_like(row), np.empty_like(row)
            both.step(row.ctypes, ours.ctypes, theirs.ctypes, token)
            same += np.array_equal(ours > -np.inf, theirs > -np.inf)
            changed += not np.array_equal(theirs, row)
            gap = max(gap, np.abs(chances(ours) - chances(theirs)).max())
        yield name, len(logits), same, changed, f"{gap:.0e}" if gap else 0


def main(
    ref: str = SMALL_MODEL, *, positions: int = 128, build: Path = ROOT / "build/native"
) -> None:
    """XTC is made to apply at every position, since llama.cpp's has dice of its own."""
    model, both = resolve(ref), library(build)

    async def encode() -> list[int]:
        tokenizer = await LlamaBackend().tokenizer(model)
        try:
            return list(await tokenizer.encode(TEXT, add_special=True))
        finally:
            tokenizer.close()

    tokens = anyio.run(encode)
    options = StageOptions(context=CONTEXT, slots=1, width=len(tokens))
    stage = NativeStage(model, range(model.manifest.layers), options, Hardware(threads=1), ())
    stage.run([Window(0, 0, 0, tokens[:-1], positions)], b"")
    last = range(len(tokens) - 1 - positions, len(tokens) - 1)
    logits = np.stack([np.frombuffer(bytes(stage.logits(row)), np.float32) for row in last])
    both.load(os.fsencode(next(e.path for e in model.extents.values() if e.path.endswith(".gguf"))))
    print_table(rows(both, tokens, logits))


if __name__ == "__main__":
    cyclopts.run(main)
