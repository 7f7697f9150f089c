"""Native stages in the test's own process."""

import weakref
from itertools import pairwise

import anyio
import numpy as np
from msgspec.structs import replace

from harness.crews import Team
from stagemesh import Hardware, Model, Opening, Sampling, StageOptions, Window
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.stage.native import NativeStage
from stagemesh_llama.stage.survey import assess

GREEDY = Opening(Sampling(temperature=0, seed=0), b"", ())
ONE_THREAD = Hardware(threads=1)
TOKENS = np.random.default_rng(0).integers(100, 290, 700).tolist()


def resolve(path, store):
    return anyio.run(LlamaBackend().resolve, str(path), ModelStore(store), lambda *_: None)


class Chain:
    """Stages that are each given their own blobs and no others. With `shares`, each is shared,
    and `devices` may give each of its nodes their hardware and GPUs."""

    def __init__(
        self, model, cuts=(), gpus=(), hardware=ONE_THREAD, shares=(), devices=None, **options
    ):
        manifest = model.manifest
        options = StageOptions(**{"context": 256, "slots": 2, "width": 64} | options)
        ranges = [range(*ends) for ends in pairwise([0, *cuts, manifest.layers])]
        self.stages = []
        if shares:
            traits = assess(model, options)
            options = replace(options, notes=traits.notes)
            for layers in ranges:
                team = Team(model, layers, options, traits.division, shares, devices)
                self.stages.append(team.start())
                weakref.finalize(self, team.close)
            return
        for layers in ranges:
            own = {blob.sha256: model.extents[blob.sha256] for blob in manifest.needed(layers)}
            self.stages.append(NativeStage(Model(manifest, own), layers, options, hardware, gpus))

    def run(self, *windows):
        activations = b""
        for stage in self.stages:
            output = stage.run(windows, activations)
            activations = output.activations
        return output.outcomes

    def logits(self, *windows):
        """The bytes of the logits after the last token of each window."""
        self.run(*windows)
        ends = np.cumsum([len(window.tokens) for window in windows])
        return [bytes(self.stages[-1].logits(end - 1)) for end in ends.tolist()]


def window(start, end, slot=0, opening=GREEDY, **fields):
    return Window(slot, 0, start, TOKENS[start:end], 1, opening, **fields)
