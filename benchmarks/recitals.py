"""Writes the prompts that `mesh bench` gives to a model of `real_shapes.reciter`.

The model counts on from its prompt's last word. A prompt in `copy.txt` holds all of the answer but
one word in 25, and one in `new.txt` holds none of it.
"""

from pathlib import Path

from harness.real_shapes import words

LENGTH, PROMPTS = 300, 5


def write_prompts(folder: Path) -> list[Path]:
    files = {folder / "copy.txt": 10_000, folder / "new.txt": 20_000}
    for path, first in files.items():
        with path.open("w") as file:
            for start in range(first, first + 1000 * PROMPTS, 1000):
                shown = [
                    start + (at if path.stem == "copy" and (at + 1) % 25 else 999 - at)
                    for at in range(LENGTH)
                ]
                print(words([*shown, start]), file=file)
    return list(files)
