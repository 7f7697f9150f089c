"""Drafters that read hidden states, with random weights: no trained one can be had for a test."""

import json

import anyio
import pytest

from harness import tiny_models
from harness.tiny_models import FIRST_WORD, LAYERS, WORDS
from plugins.llama.chains import Chain, resolve
from stagemesh import Ahead, Fork, Opening, Sampling, UsageError, Window
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.binding import checked, library, text

PROMPT = [1, *(FIRST_WORD + n * n % WORDS for n in range(20))]
WARM = Opening(Sampling(temperature=2, seed=1, ignore_eos=True), b"", ())
TOKENS, CHUNK = 4, 8


def files(folder, kind, hybrid):
    if kind == "mtp":
        side = tiny_models.hybrid_with_mtp(folder / "side.gguf", lambda layer: layer == LAYERS)
    else:
        side = tiny_models.side_file(folder / "side.gguf", kind)
    if hybrid:
        return tiny_models.hybrid_with_mtp(
            folder / "model.gguf", lambda layer: layer < LAYERS
        ), side
    return tiny_models.dense(folder / "model.gguf"), side


def attach(path, side):
    model, store = resolve(path, path.parent / "store"), ModelStore(path.parent / "store")
    return anyio.run(LlamaBackend().attach, model, str(side), store, lambda *_: None)


def decode(chain, answer=()):
    """Each text so far and its draft. Windows have 0 to 2 right guesses, then two wrong ones."""
    history, position, found = list(PROMPT), CHUNK, []
    chain.run(Window(1, 0, 0, PROMPT[:CHUNK]))
    for step in range(6):
        guesses = [*answer[len(history) - len(PROMPT) :][: step % 3], 3, 3] if answer else []
        tokens = history[position:] + guesses
        window = Window(1, 0, position, tokens, 1 + len(guesses), None if step else WARM)
        (outcome,) = chain.run(window)
        assert not outcome.error
        history += outcome.tokens
        position = len(history) - 1
        found.append((list(history), list(outcome.draft)))
    return found


@pytest.mark.parametrize(
    ("kind", "hybrid"),
    [("mtp", True), ("eagle3", False), ("eagle3", True), ("dflash", False), ("dspark", True)],
)
def test_each_draft_is_upstreams_whole_and_split(tmp_path, kind, hybrid):
    path, side = files(tmp_path, kind, hybrid)
    model = attach(path, side)
    assert model.manifest.attached == kind
    plain = Chain(model)
    answer = list(plain.run(Window(0, 0, 0, PROMPT, 1, WARM, ahead=Ahead(16)))[0].tokens)

    whole = decode(Chain(model, drafts=True, attached_tokens=TOKENS), answer)
    texts, drafts = zip(*whole, strict=True)
    assert texts[-1] == PROMPT + answer[:12]
    assert len(set(map(tuple, drafts))) > 3
    asked = {"model": str(path), "attached": str(side), "tokens": TOKENS, "texts": texts}
    upstream = checked(library().sm_upstream_drafts(json.dumps(asked).encode()))
    assert list(drafts) == json.loads(text(upstream))
    for cuts in ([2], [1, 2, 3]):
        assert decode(Chain(model, cuts, drafts=True, attached_tokens=TOKENS), answer) == whole
    shared = Chain(model, [2] * hybrid, shares=(1, 1), drafts=True, attached_tokens=TOKENS)
    assert decode(shared, answer) == whole


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_it_drafts_in_a_slot_that_was_copied_in_mid_prompt(tmp_path, kind):
    chain = Chain(attach(*files(tmp_path, kind, False)), drafts=True, attached_tokens=TOKENS)
    chain.run(Window(1, 0, 0, PROMPT[:CHUNK]))
    assert not any(stage.move(Fork(0, 0, CHUNK, 1)) for stage in chain.stages)
    copied, own = chain.run(*(Window(slot, 0, CHUNK, PROMPT[CHUNK:], 1, WARM) for slot in (0, 1)))
    assert (copied.tokens, len(copied.draft)) == (own.tokens, TOKENS)


def test_a_model_whose_head_is_published_apart_has_none(tmp_path):
    path, _ = files(tmp_path, "mtp", hybrid=True)
    assert not resolve(path, tmp_path / "store").manifest.attached


def test_a_whole_model_is_not_attached_and_another_models_drafter_is_refused(tmp_path):
    path = tiny_models.dense(tmp_path / "model.gguf")
    assert attach(path, tiny_models.hybrid_with_mtp(tmp_path / "whole.gguf")) is None
    deeper = tiny_models.side_file(tmp_path / "side.gguf", "eagle3", layers=(2, 16, 29))
    with pytest.raises(UsageError, match="made for another model"):
        attach(path, deeper)


def test_auto_finds_a_side_file_and_a_worker_runs_it(lab, tmp_path):
    (folder := tmp_path / "models").mkdir()
    path = tiny_models.dense(folder / "tiny.gguf")
    tiny_models.side_file(folder / "eagle3-tiny.gguf", "eagle3")
    head, _ = lab.split(path, "--speculative-verify-window-min-tokens", 3)
    body = {"prompt": PROMPT, "temperature": 2, "seed": 1, "max_tokens": 12, "ignore_eos": True}
    timings = head.http("POST", "/v1/completions", json=body).raise_for_status().json()["timings"]
    assert timings["speculative_strategy"] == "native-eagle3+suffix"
    assert timings["draft_n"] > 0
