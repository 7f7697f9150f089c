"""What a LoRA adapter costs one thread, for a token and for a prompt.

    python benchmarks/adapters.py MODEL.gguf

The adapters are random, in F16, and change all of each layer's matrices. Times are of the
processor, and each is the least of several rounds that take the cases in turn.
"""

import argparse
import tempfile
import time
from pathlib import Path

from harness.tiny_adapters import adapted, adapter
from stagemesh import Hardware, StageOptions, Window
from stagemesh_llama.stage.manifest import describe, read_index
from stagemesh_llama.stage.native import NativeStage

RANKS, ROUNDS, WIDTH = (8, 16, 32, 64), 5, 64
OPTIONS = StageOptions(context=256, slots=1, width=WIDTH, exact=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    path = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        header = Path(folder, "header")
        bare = describe(read_index([str(path)], str(header)), header)
        model, keys = adapted(bare, *(adapter(Path(folder, str(n)), path, rank=n) for n in RANKS))
        plain, tuned = (
            NativeStage(each, range(bare.manifest.layers), OPTIONS, Hardware(threads=1))
            for each in (bare, model)
        )
        cases = {"None": (plain, ()), "Loaded, and not chosen": (tuned, ())}
        cases |= {f"Rank {n}": (tuned, ((k, 1.0),)) for n, k in zip(RANKS, keys, strict=True)}
        least: dict[tuple[str, int], float] = {}
        for name, (stage, mix) in [*cases.items()] * ROUNDS:
            for position, width in (0, WIDTH), *((WIDTH + n, 1) for n in range(4)):
                window = Window(0, 0, position, list(range(100, 100 + width)), 1, adapters=mix)
                start = time.process_time()
                stage.run([window], b"")
                spent = time.process_time() - start
                least[name, width] = min(spent, least.get((name, width), spent))
    print(f"| Adapter | A token | A prompt of {WIDTH} |\n|---|---|---|")
    for name in cases:
        print(f"| {name} | {1000 * least[name, 1]:.1f} ms | {1000 * least[name, WIDTH]:.0f} ms |")


if __name__ == "__main__":
    main()
