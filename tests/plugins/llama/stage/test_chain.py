"""llama.cpp's other samplers, on logits that show what each keeps.

benchmarks/compare_samplers.py holds them to llama.cpp's own chain, on a real model's logits.
"""

import numpy as np
import pytest

from harness import tiny_models
from plugins.llama.chains import Chain, resolve, window
from stagemesh import Ahead, Opening, Sampling, Window

A, B, C, D, E = range(tiny_models.FIRST_WORD, tiny_models.FIRST_WORD + 5)
CHANCES = {A: 0.4, B: 0.25, C: 0.2, D: 0.1, E: 0.05}
COLON = 3 + ord(":")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    return resolve(tiny_models.dense(folder / "tiny.gguf"), folder)


@pytest.fixture(scope="module")
def drawn(model):
    """The token of each seed, if the model's chances were `CHANCES`."""
    chain = Chain(model)
    logits = np.frombuffer(*chain.logits(window(0, 1)), "f").astype(float)
    wanted = np.full(len(logits), -np.inf)
    wanted[list(CHANCES)] = np.log(list(CHANCES.values())) + 9
    bias = tuple(enumerate((wanted - logits).tolist()))

    def draws(before=(), answer=(), seeds=100, **settings):
        samplings = (Sampling(seed=seed, logit_bias=bias, **settings) for seed in range(seeds))
        openings = (Opening(each, b"", answer, before) for each in samplings)
        return [chain.run(window(0, 1, opening=each))[0].tokens[0] for each in openings]

    return draws


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"typical_p": 0.4}, {B, C}),  # the entropy is that of a chance of 0.24
        ({"top_n_sigma": 1}, {A, B, C}),  # the deviation is 0.73, and C is 0.69 behind
        ({"xtc_probability": 1, "xtc_threshold": 0.15}, {C, D, E}),
        ({"xtc_probability": 1, "xtc_threshold": 0.15, "min_p": 0.2}, {C, D}),
        ({"xtc_probability": 1, "xtc_threshold": 0.15, "min_p": 0.6, "order": "xmt"}, {C}),
        ({"xtc_probability": 1, "xtc_threshold": 0.15, "temperature": 0}, {C}),
        ({"xtc_probability": 1, "xtc_threshold": 0, "top_n_sigma": 1}, {C}),
        ({"top_p": 0.1, "min_keep": 2}, {A, B}),
        ({"min_p": 0.9, "order": "tm"}, {A, B, C, D, E}),
        ({"top_k": 1, "order": "t"}, {A, B, C, D, E}),
        ({"temperature": 1e-3, "dynatemp_range": 1e-3, "dynatemp_exponent": 100, "top_k": 5}, {A}),
    ],
    ids=str,
)
def test_each_keeps_its_tokens(drawn, settings, kept):
    assert set(drawn(**{"temperature": 100} | settings)) == kept


def test_a_dynamic_temperature_follows_the_entropy(drawn):
    chances = np.array(list(CHANCES.values()))
    heat = 0.5 + 3 * (-(chances @ np.log(chances)) / np.log(5)) ** 4
    dynamic = drawn(temperature=2, dynatemp_range=1.5, dynatemp_exponent=4)
    assert drawn(temperature=float(heat)) == dynamic != drawn(temperature=3.5)


def test_xtc_applies_as_often_as_it_should_and_whatever_the_race_gives(drawn):
    tokens = drawn(seeds=400, xtc_probability=0.5, xtc_threshold=0.15)
    for token in A, B:
        assert tokens.count(token) == pytest.approx(200 * CHANCES[token], rel=0.3)


@pytest.mark.parametrize(
    ("before", "answer", "settings", "best"),
    [
        ([D, E, A, D, E], [], {}, B),
        ([D, E, A], [D, E], {}, B),
        ([D, E, A, C, E], [], {}, A),
        ([D, E, A, D, E], [], {"dry_multiplier": 0.4}, A),  # A leads by 0.47
        ([C, D, E, A, C, D, E], [], {"dry_multiplier": 0.4}, B),
        ([D, E, A, D, E], [], {"dry_allowed_length": 3}, A),
        ([D, E, A, D, E], [], {"dry_penalty_last_n": 4}, A),
        ([D, E, A, *[C] * 99, D, E], [], {"dry_penalty_last_n": -1}, B),
        ([COLON, E, A, COLON, E], [], {}, A),
        ([COLON, E, A, COLON, E], [], {"dry_sequence_breakers": ()}, B),
        # A penalty that overflows still bans nothing.
        ([A] * 60, [], {"dry_multiplier": 100, "dry_base": 100, "top_k": 1, "order": "kdt"}, A),
    ],
)
def test_dry_avoids_the_token_that_would_extend_a_repeat(drawn, before, answer, settings, best):
    settings = {"dry_multiplier": 0.8, "temperature": 0} | settings
    assert drawn(before, answer, seeds=1, **settings) == [best]


def test_drafts_and_a_new_start_in_mid_answer_change_no_token(model):
    given = {"dry_multiplier": 2, "repeat_penalty": 1.1, "typical_p": 0.95, "top_n_sigma": 4}
    given |= {"xtc_probability": 0.5, "dynatemp_range": 0.5, "ignore_eos": True}
    sampling, prompt = Sampling(seed=5, **given), [A, B, C, A, B]
    opening = Opening(sampling, b"", (), prompt)
    plain = Chain(model).run(Window(0, 0, 0, prompt, 1, opening, ahead=Ahead(50)))[0].tokens
    split = Chain(model, [2], drafts=True)
    assert split.run(Window(0, 0, 0, [*prompt, *plain[:-1]], 50, opening))[0].tokens == plain
    again = Opening(sampling, b"", plain[:30], prompt)
    assert split.run(Window(1, 0, 0, [*prompt, *plain[:-1]], 20, again))[0].tokens == plain[30:]
