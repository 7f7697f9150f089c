"""Stages of the real model, in this process."""

import pytest

from harness import tiny_models
from plugins.llama.chains import GREEDY, TOKENS, Chain, resolve, window
from stagemesh import Ahead, Opening, Sampling, Window
from stagemesh_llama.binding import NativeError


@pytest.fixture(scope="module")
def model(smol, model_cache):
    return resolve(smol.resolve(), model_cache)


def through_prefill_decode_and_rewind(chain):
    frames = [
        [window(0, 20)],
        [window(20, 21), window(0, 7, slot=1)],
        [window(7, 12, slot=1), window(21, 24)],
        [window(15, 16)],
    ]
    return [chain.logits(*frame) for frame in frames]


@pytest.mark.parametrize("exact", [False, True])
def test_two_and_three_stages_give_the_logits_of_the_whole_model(model, exact):
    whole = through_prefill_decode_and_rewind(Chain(model, exact=exact))
    assert len({logits for frame in whole for logits in frame}) == 6
    for cuts in [(15,), (1, 29)]:
        assert through_prefill_decode_and_rewind(Chain(model, cuts, exact=exact)) == whole


def test_a_stage_holds_only_its_own_weights_and_cache(model):
    (whole,), halves = Chain(model).stages, Chain(model, (15,)).stages
    for half in halves:
        own, every = half.report(), whole.report()
        assert sum(own.weight_bytes.values()) < 0.65 * sum(every.weight_bytes.values())
        assert sum(own.cache_bytes.values()) == sum(every.cache_bytes.values()) / 2


def test_every_stage_reuses_its_graph_from_token_to_token(model):
    chain = Chain(model, (10, 20))
    for position in range(6):
        chain.run(window(position, position + 1))
    assert [stage.report().graphs_reused for stage in chain.stages] == [5, 5, 5]


def test_a_graph_is_kept_for_each_recent_width(model):
    chain, widths, position = Chain(model, (10,)), [1, 4, 2, 8, 4, 1, 8, 2, 1], 0
    for width in widths:
        got = chain.logits(window(position, position := position + width))
    assert [stage.report().graphs_reused for stage in chain.stages] == [5, 5]
    assert got == Chain(model).logits(window(0, position))


def test_slots_have_their_own_cells_where_attention_would_read_the_whole_pool(model, monkeypatch):
    pooled = Chain(model)
    monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")  # as on Vulkan
    apart = Chain(model)
    assert [chain.stages[0].report().pooled for chain in (pooled, apart)] == [True, False]
    frame = window(0, 5), window(0, 9, slot=1)
    assert apart.logits(*frame) == pooled.logits(*frame)


def test_a_window_past_a_gap_is_refused(model):
    chain = Chain(model)
    chain.run(window(0, 4))
    with pytest.raises(NativeError, match="gap"):
        chain.run(window(5, 6))


@pytest.mark.parametrize(
    "sampling",
    [Sampling(temperature=0, seed=0), Sampling(temperature=1.5, seed=7, frequency_penalty=1.0)],
)
def test_a_draft_is_accepted_as_far_as_plain_decoding_goes_its_way(model, sampling):
    chain, opening = Chain(model, exact=True), Opening(sampling, b"", ())
    plain = [*chain.run(window(0, 8, opening=opening))[0].tokens]
    while len(plain) < 8:
        plain += chain.run(Window(0, 0, 7 + len(plain), plain[-1:], 1))[0].tokens

    draft = [*plain[:5], plain[5] + 1, plain[6]]
    assert chain.run(Window(1, 0, 0, TOKENS[:8] + draft, 8, opening))[0].tokens == plain[:6]
    # After a failover, the sampler is built again from the answer so far.
    replay = Window(1, 0, 0, TOKENS[:8] + plain[:7], 4, Opening(sampling, b"", plain[:4]))
    assert chain.run(replay)[0].tokens == plain[4:]


def test_a_stage_goes_ahead_until_its_limit_or_the_end_of_the_answer(model):
    chain, end = Chain(model), 2
    (outcome,) = chain.run(window(0, 1, ahead=Ahead(4)))
    assert len(outcome.tokens) == 4
    # The bias wins once the penalty has worn down the token that it favours more.
    soon = Sampling(temperature=0, seed=0, logit_bias=((7, 150), (end, 100)), frequency_penalty=40)
    (outcome,) = chain.run(window(0, 1, opening=Opening(soon, b"", ()), ahead=Ahead(10)))
    assert outcome.tokens == [7, 7, end]


def test_the_mtp_head_drafts_the_same_after_a_rejected_draft_and_on_a_split(tmp_path):
    model = resolve(tiny_models.hybrid_with_mtp(tmp_path / "mtp.gguf"), tmp_path)
    (plain,) = Chain(model, drafts=True, attached_tokens=3).run(window(0, 4))
    assert len(plain.draft) == 3

    wrong = Window(1, 0, 0, [*TOKENS[:4], 5, 6], 3, GREEDY)
    (rejected,) = Chain(model, (2,), drafts=True, attached_tokens=3).run(wrong)
    assert (rejected.tokens, rejected.draft) == (plain.tokens, plain.draft)
