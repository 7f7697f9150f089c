"""Compares tiny models that have an adapter, in stages and in shares, with llama.cpp's logits.

    python -m harness.architectures.adapting [HEADER.xz...]

With none, it takes those in this folder. It exits 1 if any is wrong.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from harness.architectures import HEADERS, write_model
from harness.architectures.compare import OPTIONS, TEXTS, TOLERANCE, open_stage, run, window
from harness.crews import Team
from harness.tiny_adapters import MATRICES, adapted, adapter, upstream_logits
from stagemesh_llama.stage.manifest import describe, read_index
from stagemesh_llama.stage.survey import assess

LENGTH = 20


def faults(path):
    header = path.with_name("header")
    bare = describe(read_index([str(path)], str(header)), header)
    file = adapter(path.with_name("adapter.gguf"), path, targets=f"{MATRICES}|output.weight")
    model, (key,) = adapted(bare, file)
    traits = assess(model, OPTIONS)
    options = replace(OPTIONS, exact=not traits.inexact, notes=traits.notes)
    mixes = {0: ((key, 1.0),), 1: ()}
    frames = [
        [window(slot, start, stop, adapters=mix)]
        for start, stop in ((0, LENGTH - 1), (LENGTH - 1, LENGTH))
        for slot, mix in mixes.items()
    ]

    def team(*stage):
        return Team(*stage, traits.division, (2, 1)).start()

    whole = run(model, [], frames, options)[0]
    for slot, mix in mixes.items():
        right, wrong = (
            upstream_logits(path, [(file, scale)], TEXTS[slot][:LENGTH])
            for scale in (len(mix), 1 - len(mix))
        )
        own = whole[slot, LENGTH - 1]
        error = np.std(own - right)
        if not error < TOLERANCE * min(np.std(right), np.std(wrong - right)):
            yield f"with {len(mix)} adapters, its logits are {error / np.std(right):.3f} off"
    ways = {"cuts": (model.manifest.cuts, open_stage)}
    ways |= {"shares": ([], team)} if traits.division else {}
    for name, (cuts, opening) in ways.items():
        split = run(model, cuts, frames, options, opening)[0]
        error = max(np.std(split[at] - whole[at]) / np.std(whole[at]) for at in whole)
        if not error <= (0 if options.exact else TOLERANCE):
            yield f"{name} move its logits by {error:.2g}"


if __name__ == "__main__":
    wrong = False
    for source in map(Path, sys.argv[1:] or HEADERS.values()):
        with tempfile.TemporaryDirectory() as folder:
            found = list(faults(write_model(source, Path(folder, "model.gguf"))))
        print(f"{source.stem}: {'; '.join(found) or 'right'}", flush=True)
        wrong |= bool(found)
    sys.exit(wrong)
