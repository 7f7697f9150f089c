"""Writes the races' models of `real_shapes.reciter`, and the prompts that `mesh bench` gives them.

The model counts on from its prompt's last word. A prompt in `copy.txt` holds all of the answer but
one word in 25, and one in `new.txt` holds none of it.
"""

from pathlib import Path

from gguf import GGMLQuantizationType as Type

from harness import real_shapes

LENGTH, PROMPTS = 300, 5
SHAPES = {
    "dense": ("Llama-3.1-8B, Q4_K_M", real_shapes.LLAMA_8B),
    "dense-iq4": (
        "Llama-3.1-8B, IQ4_XS",
        real_shapes.LLAMA_8B._replace(
            attention=Type.IQ4_XS, forward=Type.IQ4_XS, finer=Type.IQ4_XS
        ),
    ),
    "dense-q3": (
        "Llama-3.1-8B, Q3_K and IQ3_XXS",
        real_shapes.LLAMA_8B._replace(attention=Type.Q3_K, forward=Type.Q3_K, finer=Type.IQ3_XXS),
    ),
    "experts": ("Qwen3-30B-A3B", real_shapes.QWEN3_30B),
    "hybrid": ("Qwen3.5-35B-A3B", real_shapes.QWEN35_35B),
    "window": ("gpt-oss-20b", real_shapes.GPT_OSS_20B),
}
"""By name: what each is like, and its shape."""
MIXTURES = [name for name, (_, shape) in SHAPES.items() if shape.experts]


def write_model(folder: Path, shape: real_shapes.Shape, layers: int = 8) -> Path:
    small = shape._replace(layers=layers, vocabulary=32_000)
    return real_shapes.reciter(folder / "model.gguf", small)


def write_prompts(folder: Path) -> list[Path]:
    files = {folder / "copy.txt": 10_000, folder / "new.txt": 20_000}
    for path, first in files.items():
        with path.open("w") as file:
            for start in range(first, first + 1000 * PROMPTS, 1000):
                shown = [
                    start + (at if path.stem == "copy" and (at + 1) % 25 else 999 - at)
                    for at in range(LENGTH)
                ]
                print(real_shapes.words([*shown, start]), file=file)
    return list(files)
