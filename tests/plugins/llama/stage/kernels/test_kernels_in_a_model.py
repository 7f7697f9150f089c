"""The window kernels under the real model. `benchmarks/windows.py` tries every width."""

import gc
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest

from stagemesh import Hardware, Opening, Sampling, StageOptions, Window
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.binding import library
from stagemesh_llama.stage.native import NativeStage
from stagemesh_llama.stage.survey import assess

TEXT = (Path(__file__).parents[5] / "LICENSE").read_text()
OPTIONS = StageOptions(context=256, slots=3, width=128, exact=True)
LENGTH = 70


@pytest.fixture(scope="module")
def model(smol, tmp_path_factory):
    store = ModelStore(tmp_path_factory.mktemp("store"))
    model = anyio.run(LlamaBackend().resolve, str(smol), store, lambda *_: None)
    if reason := assess(model, OPTIONS).inexact:
        pytest.skip(reason)
    return model


@pytest.fixture(scope="module")
def tokens(model):
    tokenizer = anyio.run(LlamaBackend().tokenizer, model)
    return anyio.run(tokenizer.encode, " ".join(TEXT.split()))


def open_stage(model, threads=1):
    return NativeStage(model, range(model.manifest.layers), OPTIONS, Hardware(threads=threads))


def window(slot, tokens, start, end):
    opening = Opening(Sampling(temperature=0, seed=0), b"", ())
    return Window(slot, 0, start, tokens[start:end], end - start, opening)


def logits(stage, *windows):
    stage.run(windows, b"")
    return [bytes(stage.logits(n)) for n in range(sum(len(each.tokens) for each in windows))]


@pytest.fixture(scope="module")
def alone(model, tokens):
    stage = open_stage(model)
    return [logits(stage, window(0, tokens, n, n + 1))[0] for n in range(LENGTH)]


def test_a_window_gives_the_bits_of_single_tokens(model, tokens, alone):
    stage = open_stage(model)
    for width in LENGTH, 2, 3, 4, 5, 8, 17, 33:
        assert logits(stage, window(0, tokens, LENGTH - width, LENGTH)) == alone[-width:]


def test_threads_change_no_bit(model, tokens, alone):
    assert logits(open_stage(model, threads=2), window(0, tokens, 0, 13)) == alone[:13]


def test_other_sequences_in_the_frame_change_no_bit(model, tokens, alone):
    stage, other = open_stage(model), tokens[500:]
    position = other_position = 0
    for width, other_width in (9, 5), (4, 4), (1, 11), (1, 1), (20, 3):
        theirs = window(0, other, other_position, other_position + other_width)
        found = logits(stage, theirs, window(2, tokens, position, position + width))
        assert found[other_width:] == alone[position : position + width]
        position, other_position = position + width, other_position + other_width


def test_the_kernels_predict_what_upstream_does(model, tokens, alone):
    def log_probabilities(rows):
        values = np.array([np.frombuffer(row, np.float32) for row in rows], float)
        return values - np.log(np.exp(values).sum(axis=1, keepdims=True))

    library().sm_use_kernels(False)
    try:
        upstream = logits(open_stage(model), window(0, tokens, 0, LENGTH))
    finally:
        library().sm_use_kernels(True)
    theirs, ours = log_probabilities(upstream), log_probabilities(alone)
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    assert 0 < divergence < 0.01  # each side rounds its activations


def test_weights_are_packed_in_place_of_their_file_s_pages(model, tokens, smol):
    def resident():
        mapped = psutil.Process().memory_maps()
        return np.array(
            [
                sum(each.rss for each in mapped if each.path == str(smol.resolve())),
                sum(each.anonymous for each in mapped),
            ]
        )

    gc.collect()
    before = resident()
    stage = open_stage(model)
    logits(stage, window(0, tokens, 0, 3))
    of_file, own = (resident() - before) / smol.stat().st_size
    assert of_file < 0.25  # the embeddings are looked up there
    assert 0.9 < own < 1.3


def test_weights_with_no_room_are_read_from_their_file(model, tokens, alone, smol, monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=smol.stat().st_size // 2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    gc.collect()
    before = psutil.Process().memory_info()
    stage = open_stage(model)
    assert logits(stage, window(0, tokens, 0, 5)) == alone[:5]
    after = psutil.Process().memory_info()
    assert after.shared - before.shared > 0.9 * smol.stat().st_size
