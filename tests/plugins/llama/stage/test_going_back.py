"""Caches that forget: sliding windows and recurrent state take back every window in flight."""

import random

import pytest

from harness import tiny_models
from harness.architectures import HEADERS, write_model
from plugins.llama.chains import GREEDY, Chain, resolve
from stagemesh import StageOptions, Window
from stagemesh_llama.binding import NativeError
from stagemesh_llama.stage.survey import assess

OPTIONS = {"context": 2048, "slots": 2, "width": 192, "drafts": True, "exact": True}
TEXTS = [random.Random(slot).choices(range(100, 128), k=2048) for slot in range(2)]
MODELS = {
    "sliding": tiny_models.sliding,
    "delta net": tiny_models.hybrid_with_mtp,
    "scan": lambda path: write_model(HEADERS["plamo2"], path),
}


def made(name, folder):
    model = resolve(MODELS[name](folder / "tiny.gguf"), folder)
    return model, assess(model, StageOptions(**OPTIONS))


def right(slot, start, end, outputs=1, **fields):
    return Window(slot, 0, start, TEXTS[slot][start:end], outputs, GREEDY, **fields)


def draft(slot, start, end, wrong_from):
    tokens = [token - (at >= wrong_from) for at, token in enumerate(TEXTS[slot][start:end], start)]
    return Window(slot, 0, start, tokens, end - start, GREEDY)


def guesses(rng, slot, position, rewind):
    """Windows in flight, of which the first `kept` tokens are right."""
    end = position + rng.choice([1, 1, 5, 40, rewind + 1])
    kept = rng.choice([position + 1, rng.randint(position + 1, end), end, end])
    starts = range(position, end, step := rng.choice([24, 90]))
    return [draft(slot, start, min(start + step, end), kept) for start in starts], kept


@pytest.mark.parametrize(
    ("name", "length", "cache"),
    [
        ("sliding", 900, "f16"),
        ("sliding", 300, "q8_0"),
        ("delta net", 700, "f16"),
        ("scan", 250, "f16"),
    ],
)
def test_windows_that_were_taken_back_change_no_bit(tmp_path, name, length, cache):
    model, traits = made(name, tmp_path)
    assert (traits.pipelined, traits.exact_is_free) == (True, True)
    assert 128 <= traits.rewind < 2048
    options = OPTIONS | {"cache_type_k": cache, "cache_type_v": cache}
    rng, chain, plain = random.Random(0), Chain(model, (2,), **options), Chain(model, **options)
    held = [0, 0]
    while min(held) < length:
        slots = rng.choice([[0], [1], [0, 1], [1, 0]])
        flights = {slot: guesses(rng, slot, held[slot], traits.rewind) for slot in slots}
        for turn in range(max(len(windows) for windows, _ in flights.values())):
            chain.run(*(w for windows, _ in flights.values() for w in windows[turn : turn + 1]))
        for slot, (_, kept) in flights.items():
            for start in range(held[slot], kept, 64):
                plain.run(right(slot, start, min(start + 64, kept), outputs=0))
            next_token = right(slot, kept, kept + 1)
            assert chain.logits(next_token) == plain.logits(next_token)
            held[slot] = kept + 1


def test_a_sliding_cache_holds_its_window_and_what_may_be_in_flight(tmp_path):
    model, _ = made("sliding", tmp_path)
    short, long = (assess(model, StageOptions(**OPTIONS | {"context": n})) for n in (2048, 8192))
    growth = {
        after / before for before, after in zip(short.cache_bytes, long.cache_bytes, strict=True)
    }
    assert growth == {1, 4}


@pytest.mark.parametrize(
    ("name", "refusal"), [("sliding", "window has moved on"), ("delta net", "does not roll back")]
)
def test_further_back_there_are_only_checkpoints(tmp_path, name, refusal):
    chain = Chain(made(name, tmp_path)[0], (2,), **OPTIONS)
    chain.run(right(0, 0, 50, checkpoint=0))
    expected = chain.logits(right(0, 50, 60))

    def far_ahead_and_back_to(position):
        for start in range(60, 1260, 120):
            chain.run(right(0, start, start + 120))
        return chain.logits(right(0, position, 60))

    assert far_ahead_and_back_to(50) == expected
    with pytest.raises(NativeError, match=refusal):
        far_ahead_and_back_to(55)
