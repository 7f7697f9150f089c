"""The sampler's draws, against probabilities worked out from the logits."""

import anyio
import numpy as np
import pytest

from harness import tiny_models
from plugins.llama.chains import Chain, resolve, window
from stagemesh import Ahead, Chat, Message, Opening, Sampling, Window
from stagemesh_llama.backend import LlamaBackend

DRAWS = 2000


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampler")
    return Chain(resolve(tiny_models.sliding(folder / "tiny.gguf"), folder))


def draw(chain, seed, **settings):
    opening = Opening(Sampling(seed=seed, **settings), b"", ())
    return chain.run(window(0, 1, opening=opening))[0].tokens[0]


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def expected(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)[: top_k or None]
    if top_p < 1:
        order = order[: np.searchsorted(softmax(logits[order]).cumsum(), top_p) + 1]
    order = order[np.exp(logits[order] - logits.max()) >= min_p]
    chances = np.zeros(len(logits))
    chances[order] = softmax(logits[order] / temperature)
    return chances


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 100, "top_p": 0.9},
        {"temperature": 100, "top_p": 0.999},  # it reaches past the first band of logits
        {"temperature": 3, "min_p": 0.05},
        {"temperature": 2, "top_k": 9, "top_p": 0.8, "min_p": 0.01},
        {"temperature": 30, "top_k": 3},  # fewer than there are blocks of tokens
        {"temperature": 30, "top_k": 40},
        {"top_p": 0},
        {"min_p": 1},
        {"temperature": 1e-40},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_the_settings_say(chain, settings):
    logits = np.frombuffer(*chain.logits(window(0, 1)), "f").astype(float)
    # Random weights give nearly even logits, so these spread them as a trained model's are.
    spread = np.random.default_rng(0).permutation(len(logits)) ** 0.7 * -1.2
    bias = tuple(enumerate((spread - logits).tolist()))
    drawn = [draw(chain, seed, logit_bias=bias, **settings) for seed in range(DRAWS)]

    counts, chances = np.bincount(drawn, minlength=len(logits)), expected(spread, **settings)
    assert not counts[chances == 0].any()
    deviation = np.sqrt(DRAWS * chances * (1 - chances))
    assert (np.abs(counts - DRAWS * chances) <= 4 * deviation + 2).all()


def flat(chain, shape):
    """A bias under which the first token's logits are `shape`."""
    logits = np.frombuffer(*chain.logits(window(0, 1)), "f").astype(float)
    return tuple(enumerate((shape - logits).tolist()))


def test_equal_tokens_are_drawn_equally_wherever_they_lie(chain):
    size = len(tiny_models.TOKENS)  # the last block of the noise is not full
    bias = flat(chain, np.zeros(size))
    counts = np.bincount([draw(chain, seed, logit_bias=bias) for seed in range(10 * size)])
    assert len(counts) == size
    chi_square = ((counts - 10) ** 2 / 10).sum()
    assert abs(chi_square - (size - 1)) < 4 * np.sqrt(2 * (size - 1))


def test_a_similar_model_draws_the_same_token_nearly_as_often_as_any_could(chain):
    rng = np.random.default_rng(0)
    large = rng.standard_normal(len(tiny_models.TOKENS)) * 2
    small = large + rng.standard_normal(len(large)) * 0.5
    drawn = [
        [draw(chain, seed, logit_bias=bias) for seed in range(600)]
        for bias in (flat(chain, large), flat(chain, small))
    ]
    apart = np.abs(softmax(large) - softmax(small)).sum() / 2
    # No coupling agrees more than 1 - apart of the time, and a shared race has this lower bound.
    assert np.equal(*drawn).mean() > (1 - apart) / (1 + apart)


def test_a_draft_model_runs_ahead_on_the_same_dice_until_it_is_unsure(chain):
    opening = Opening(Sampling(temperature=1.5, seed=3, ignore_eos=True), b"", ())
    plain = chain.run(Window(0, 0, 0, [270], 1, opening, ahead=Ahead(12)))[0].tokens
    hinted = Window(1, 0, 0, [270, *plain[:2], 3], 4, opening, ahead=Ahead(8, 0))
    (sure,) = chain.run(Window(0, 0, 0, [270], 1, opening, ahead=Ahead(12, 0.5)))
    whole = chain.run(Window(0, 0, 0, [270], 1, opening, ahead=Ahead(12, 0)), hinted)
    assert [outcome.tokens for outcome in whole] == [plain, plain[:8]]
    reached = np.cumprod(whole[0].chances)
    assert sure.tokens == plain[: (reached >= 0.5).sum() + 1] != plain


def test_a_text_with_a_gap_gets_the_draws_of_the_whole(chain):
    bias = flat(chain, np.zeros(len(tiny_models.TOKENS)))
    even = Sampling(temperature=1000, seed=3, logit_bias=bias)
    whole = chain.run(window(0, 9, opening=Opening(even, b"", ())))[0].tokens
    draws = [
        chain.run(window(0, 4, opening=Opening(even, b"", (), skipped=n)))[0].tokens for n in (0, 5)
    ]
    assert draws[0] != draws[1] == whole


def test_seeds_that_differ_only_in_their_high_bits_draw_differently(chain):
    low, high = ([draw(chain, seed + top) for seed in range(8)] for top in (0, 1 << 63))
    assert low != high
    assert low == [draw(chain, seed) for seed in range(8)]


def test_logits_that_differ_by_rounding_draw_alike(chain):
    nudge = tuple((token, 1e-5 * (token % 3)) for token in range(len(tiny_models.TOKENS)))
    plain = [draw(chain, seed, temperature=5) for seed in range(50)]
    assert [draw(chain, seed, temperature=5, logit_bias=nudge) for seed in range(50)] == plain
    assert len(set(plain)) > 10


def test_what_a_schema_forces_comes_back_as_a_draft(smol, tmp_path):
    model = resolve(smol, tmp_path)
    schema = {"const": {"a rather long name for a key": "and quite a long value as well"}}

    async def prepare():
        tokenizer = await LlamaBackend().tokenizer(model)
        return await tokenizer.prepare(
            Chat(messages=(Message("user", "Hi"),), schema=schema), Sampling()
        )

    prompt, chain = anyio.run(prepare), Chain(model, drafts=True, width=256)
    opening = Opening(Sampling(temperature=0, seed=0), prompt.constraint, ())
    text, longest = list(prompt.tokens), 0
    (outcome,) = chain.run(Window(0, 0, 0, text, 1, opening))
    for _ in range(8):
        text += outcome.tokens
        tokens = [text[-1], *outcome.forced]
        (outcome,) = chain.run(Window(0, 0, len(text) - 1, tokens, len(tokens)))
        longest = max(longest, len(outcome.tokens))
    assert longest > 4


def test_the_infill_sampler_keeps_only_likely_tokens_or_else_ends(chain):
    words = np.arange(len(tiny_models.TOKENS)) >= tiny_models.FIRST_WORD
    even = np.where(words, 0.0, -50)
    ending = flat(chain, np.where(np.arange(len(even)) == 2, 0, even))  # as likely as one word
    assert {draw(chain, seed, logit_bias=ending, infill=True) for seed in range(9)} == {2}

    even[-1] = np.log(words.sum() / 2)  # a third of the whole
    bias = flat(chain, even)
    plain, infill = (
        {draw(chain, seed, logit_bias=bias, infill=on) for seed in range(30)}
        for on in (False, True)
    )
    assert len(plain) > 5
    assert infill == {len(even) - 1}
