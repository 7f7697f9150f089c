"""Compares a tiny model in stages with the same model whole.

    python -m harness.architectures.compare HEADER.xz

This is a program because llama.cpp may abort; it prints its findings as JSON.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from harness.architectures import write_model
from harness.crews import Team
from stagemesh import Hardware, MeshError, Model, StageOptions, Window
from stagemesh_llama.stage.manifest import describe, read_index
from stagemesh_llama.stage.native import NativeStage
from stagemesh_llama.stage.survey import assess, header_file, survey

OPTIONS = StageOptions(context=1280, slots=3, width=64, drafts=True)
TEXTS = np.random.default_rng(0).integers(0, 128, (OPTIONS.slots + 1, OPTIONS.context)).tolist()
JUNK = TEXTS[-1]
SHORT_PROMPT, LONG_PROMPT = 56, 1100
"""The long one has more tokens than a sliding window's cache has cells, so that it wraps round."""
PADDED_PROMPT = 250
"""Its windows cross a multiple of 256, to which the positions that an indexer scores are padded."""
TOLERANCE = 0.05
"""For logits that were summed in another order, as a share of their spread."""


def window(slot, start, stop, outputs=1, **more):
    return Window(slot, 0, start, TEXTS[slot][start:stop], outputs, **more)


def wrong_draft(slot, start, right, wrong):
    return Window(slot, 0, start, TEXTS[slot][start : start + right] + JUNK[:wrong], right + wrong)


def prefill(slot, stop):
    starts = range(0, stop, 48)
    return [[window(slot, at, min(at + 48, stop), int(at + 48 >= stop))] for at in starts]


def script(traits, n):
    """Frames that take every path of a stage: chunks, one token, several slots, going back."""
    frames = prefill(0, n)
    frames += [[window(0, at, at + 1)] for at in range(n, n + 3)]
    frames += [[window(2, 0, 9), window(0, n + 3, n + 8, 5), window(1, 0, 20)]]
    frames += [[window(1, 20, 23, 3), window(2, 9, 12, 3)]]
    frames += [[window(0, n + 8, n + 9), window(2, 12, 13), window(1, 23, 24)]]
    if traits.rewind:
        frames += [[wrong_draft(0, n + 9, 2, 3), wrong_draft(1, 24, 1, 2)]]
        if traits.pipelined:
            frames += [[wrong_draft(0, at, 0, 40)] for at in (n + 14, n + 54)]
    else:
        frames += [[window(0, n + 9, n + 11), window(1, 24, 25)]]
    saved = None if traits.rewind >= OPTIONS.context else 0
    frames += [[window(0, n + 11, n + 13, 2, checkpoint=saved), window(1, 25, 26)]]
    frames += [[Window(0, 0, at, JUNK[:40])] for at in (n + 13, n + 53)]
    frames += [[window(0, n + 13, n + 16, 3)]]
    return [*frames, [window(2, 0, 4, 4)]]


def run(model, cuts, frames, options=OPTIONS, opening=None):
    """Each output's logits by (slot, position), and what each stage reports."""
    bounds = itertools.pairwise([0, *cuts, model.manifest.layers])
    stages = [(opening or open_stage)(model, range(*pair), options) for pair in bounds]
    logits = {}
    for frame in frames:
        activations = b""
        for stage in stages:
            activations = stage.run(frame, activations).activations
        first = 0
        for each in frame:
            for row in range(len(each.tokens) - each.outputs, len(each.tokens)):
                if each.tokens[: row + 1] == TEXTS[each.slot][each.position :][: row + 1]:
                    values = np.frombuffer(stages[-1].logits(first + row), np.float32)
                    logits[each.slot, each.position + row] = values
            first += len(each.tokens)
    reports = [stage.report() for stage in stages]
    for stage in stages:
        stage.close()
    return logits, reports


def open_stage(model, layers, options):
    extents = {blob.sha256: model.extents[blob.sha256] for blob in model.manifest.needed(layers)}
    return NativeStage(Model(model.manifest, extents), layers, options, Hardware(threads=1))


def straight(model, wanted, options=OPTIONS):
    """The same logits from one sequence at a time, with nothing ever taken back."""
    frames = []
    for slot in range(OPTIONS.slots):
        positions = [position for own, position in wanted if own == slot]
        frames += prefill(slot, min(positions) + 1)
        frames += [[window(slot, at + 1, at + 2)] for at in range(min(positions), max(positions))]
    return run(model, [], frames, options)[0]


def faults_when_whole(model, traits):
    with header_file(model) as header:
        found = survey(header, OPTIONS)
    length = LONG_PROMPT if found.slides else PADDED_PROMPT if found.indexed else SHORT_PROMPT
    frames = script(traits, length)
    options = replace(OPTIONS, exact=not traits.inexact)
    batched = run(model, [], frames, options)[0]
    alone = straight(model, batched, options)
    error = max(np.std(batched[key] - alone[key]) / np.std(alone[key]) for key in batched)
    if not all(np.isfinite(logits).all() for logits in batched.values()) or not error < TOLERANCE:
        yield f"batching or going back moves its logits by {error:.2f}"
    elif options.exact and any(batched[key].tobytes() != alone[key].tobytes() for key in batched):
        yield "it is said to be exact, but batching or going back changes its bits"


def faults_of(model, cuts, frames, whole, report):
    logits, reports = run(model, cuts, frames)
    if any(logits[key].tobytes() != whole[key].tobytes() for key in whole):
        yield "its logits differ"
    if any(each.graphs_reused < report.graphs_reused for each in reports):
        yield "a stage does not reuse its graph"
    if sum(size(each.cache_bytes) for each in reports) > size(report.cache_bytes):
        yield "a stage holds another's cache"
    if all(size(each.weight_bytes) >= size(report.weight_bytes) for each in reports):
        yield "every stage holds all the weights"


def faults_when_shared(model, traits, cuts):
    """Three nodes with uneven shares compute the whole model, and then two compute each stage."""
    options = replace(OPTIONS, exact=not traits.inexact)
    frames = script(traits, SHORT_PROMPT)
    whole = run(model, [], frames, options)[0]
    for weights, at in ((5, 2, 3), []), ((1, 1), cuts):

        def team(*stage, weights=weights):
            return Team(*stage, traits.division, weights).start()

        logits = run(model, at, frames, options, team)[0]
        error = max(np.std(logits[key] - whole[key]) / np.std(whole[key]) for key in whole)
        if not error < TOLERANCE:
            yield f"shares of {weights} move its logits by {error:.2f}"
        elif options.exact and any(logits[key].tobytes() != whole[key].tobytes() for key in whole):
            yield f"shares of {weights} change its bits"


def divides(traits):
    """The share of a token's weights that its nodes divide, and what they do not."""
    if not (division := traits.division):
        return 0, []
    divided = sum(sum(layer.work_bytes.values()) for layer in division.layers)
    return round(divided / sum(traits.work_bytes), 2), division.undivided


def size(by_memory):
    return sum(by_memory.values())


def rewinds(traits):
    if traits.rewind >= OPTIONS.context:
        return "any"
    return "in flight" if traits.pipelined else "window" if traits.rewind else "checkpoint"


def compare(path):
    header = path.with_name("header")
    try:
        model = describe(read_index([str(path)], str(header)), header)
    except MeshError as error:
        return {"refused": str(error)}
    traits, legal = assess(model, OPTIONS), model.manifest.cuts
    frames = script(traits, SHORT_PROMPT)
    whole, (report,) = run(model, [], frames)

    faults = [f"whole: {fault}" for fault in faults_when_whole(model, traits)]
    count = len(legal)
    splits = [legal[count // 2 :][:1], legal[count // 4 :][:1] + legal[-1:], legal]
    for cuts in dict.fromkeys(tuple(sorted(set(cuts))) for cuts in splits if cuts):
        faults += [f"cut at {cuts}: {f}" for f in faults_of(model, cuts, frames, whole, report)]
    if traits.division:
        faults += faults_when_shared(model, traits, legal[count // 2 :][:1])
    return {
        "divides": divides(traits),
        "layers": model.manifest.layers,
        "cuts": legal,
        "rewind": rewinds(traits),
        "exact": traits.exact_is_free,
        "reuses_graph": report.graphs_reused > 0,
        "faults": faults,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(compare(write_model(Path(sys.argv[1]), Path(folder, "model.gguf")))))
