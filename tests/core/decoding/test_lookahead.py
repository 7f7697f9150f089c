"""When a draft model is worth its time, and what it does beside other sources, in virtual time."""

import random

import anyio
import pytest

from fake_ring import Learner, Oracle, fake_ring, job
from stagemesh import Draft
from stagemesh.testing import FakeBackend

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

LENGTH = 300
STORY = job("once upon a time", LENGTH)
STEP = 0.01


@pytest.fixture
def backend(tmp_path):
    return FakeBackend(tmp_path, layers=2, frame_seconds=0.115, token_seconds=0.005)


def patchy(position):
    """As a small model on prose: sure and right of half the tokens, and guessing at the rest."""
    dice = random.Random(position)
    chance = dice.choice([0.95, 0.45])
    return dice.random() < chance, chance


class Copies(Oracle):
    """Sure of the stretches of the answer that `known` picks, and silent on the rest."""

    def __init__(self, backend, asked, known):
        super().__init__(backend, [asked])
        self.known = known

    def open(self, caller):
        drafter = super().open(caller)
        whole = drafter.propose

        def propose(guessed, limit):
            start = len(drafter.committed) + len(guessed)
            count = next((n for n in range(limit) if not self.known(start + n)), limit)
            return whole(guessed, count) if count else Draft()

        drafter.propose = propose
        return drafter


async def decoding_seconds(backend, lookup=None, model=None, asked=(STORY,), **ring):
    ring = {"stages": 1, "parallel": len(asked)} | ring
    async with fake_ring(backend, lookup, batched=model, **ring) as running:
        answers = await running.ask_all(asked)
    for each, answer in zip(asked, answers, strict=True):
        assert answer.tokens == backend.plain(each.prompt, each.sampling, each.max_tokens)
    return max(answer.seconds - answer.first_seconds for answer in answers)


@pytest.mark.parametrize("ring", [{}, {"stages": 2, "delay": lambda: 0.05}], ids=["alone", "split"])
async def test_a_draft_model_nearly_doubles_the_speed_of_new_text(backend, ring):
    model = Learner(backend, [STORY], patchy, STEP)
    drafted = await decoding_seconds(backend, model=model, **ring)
    assert await decoding_seconds(backend, **ring) > 1.75 * drafted


async def test_each_source_serves_where_it_is_best(backend):
    copies = Copies(backend, STORY, lambda at: at % 60 < 40)
    alone, beside = (Learner(backend, [STORY], patchy, STEP) for _ in range(2))
    both = await decoding_seconds(backend, copies, beside)
    assert both < 0.8 * await decoding_seconds(backend, copies)
    assert both < 0.8 * await decoding_seconds(backend, model=alone)
    assert beside.steps < 0.5 * alone.steps


async def test_each_continues_the_others_draft(backend):
    copies = Copies(backend, STORY, lambda at: at % 8 < 6)
    model = Learner(backend, [STORY], lambda at: (True, 0.3 if at % 8 < 6 else 0.99), STEP)
    async with fake_ring(backend, copies, batched=model, stages=1) as ring:
        await ring.ask(STORY)
        assert ring.counters.windows < LENGTH / 16


async def test_a_copy_is_not_slowed_by_a_draft_model(backend):
    edit = job("x" * 400, LENGTH)
    copies = Copies(backend, edit, lambda at: at % 50)
    model = Learner(backend, [edit], patchy, STEP)
    without = await decoding_seconds(backend, copies, asked=[edit])
    assert 0.97 * await decoding_seconds(backend, copies, model, [edit]) < without


@pytest.mark.parametrize(("answer", "read"), [(8, False), (LENGTH, True)])
async def test_a_long_prompt_is_read_only_for_an_answer_that_repays_it(backend, answer, read):
    asked = job("x" * 2000, answer)
    model = Learner(backend, [asked], patchy, STEP)
    async with fake_ring(backend, batched=model, stages=1) as ring:
        assert (await ring.ask(asked)).longest_gap < 0.5
    assert (model.read > 2000) == read


async def test_it_reads_the_prompt_while_the_ring_turns_and_delays_no_first_token(backend):
    asked, ring = job("x" * 200, 4), {"delay": lambda: 0.2}
    model = Learner(backend, [asked], patchy, STEP)
    async with fake_ring(backend, **ring) as running:
        plain = await running.ask(asked)
    async with fake_ring(backend, batched=model, **ring) as running:
        assert (await running.ask(asked)).first_seconds == pytest.approx(plain.first_seconds)
    assert model.read >= 200


@pytest.mark.parametrize(
    ("skill", "step"), [(lambda _: (False, 0.9), STEP), (patchy, 0.2)], ids=["wrong", "slow"]
)
async def test_one_that_does_not_pay_soon_costs_under_one_percent(backend, skill, step):
    model = Learner(backend, [STORY], skill, step)
    async with fake_ring(backend, batched=model, stages=1) as ring:
        await ring.ask(STORY)
        settled = await ring.ask(STORY)
    assert settled.seconds - settled.first_seconds < 1.01 * await decoding_seconds(backend)


async def test_one_that_has_got_better_is_noticed(backend):
    model = Learner(backend, [STORY], lambda _: (False, 0.9), STEP)
    async with fake_ring(backend, batched=model, stages=1) as ring:
        plain = await ring.ask(STORY)
        model.skill = patchy
        await ring.ask(STORY)
        assert (await ring.ask(STORY)).seconds < 0.7 * plain.seconds


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("token_seconds", [0.005, 0.05], ids=["cheap windows", "dear windows"])
async def test_eight_busy_clients_are_no_slower_and_share_its_passes(
    backend, stages, token_seconds
):
    backend.token_seconds = token_seconds
    asked = [job(f"story {n}", 100) for n in range(8)]
    model = Learner(backend, asked, patchy, STEP)
    drafted = await decoding_seconds(backend, model=model, asked=asked, stages=stages)
    assert drafted < 1.03 * await decoding_seconds(backend, asked=asked, stages=stages)
    assert token_seconds > 0.01 or model.steps > 2 * model.passes


async def test_a_crowd_does_not_wait_for_the_one_whose_draft_goes_on(tmp_path):
    def uneven(position):
        dice = random.Random(position)
        chance = dice.choice([0.97, 0.9, 0.8, 0.65, 0.5, 0.4, 0.3])
        return dice.random() < chance, chance

    backend = FakeBackend(tmp_path, layers=2, frame_seconds=0.075, token_seconds=0.004)
    asked = [job(f"story {n}" + " and so on" * (8 + n % 8), 96) for n in range(16)]

    async def settled(model):
        async with fake_ring(backend, batched=model, stages=1, parallel=8) as ring:
            await ring.ask_all(asked[:8])
            return max(answer.seconds for answer in await ring.ask_all(asked[8:]))

    assert await settled(Learner(backend, asked, uneven, 0.012)) < 1.03 * await settled(None)


@pytest.mark.parametrize("fault", [anyio.sleep_forever, lambda: 1 / 0], ids=["stuck", "raises"])
async def test_its_failure_costs_its_drafts_alone(backend, fault):
    model = Learner(backend, [STORY], patchy, STEP)
    model.propose_all = lambda asks: fault()
    copies = Copies(backend, STORY, lambda at: at % 60 > 20)
    assert await decoding_seconds(backend, copies, model) < 61 + await decoding_seconds(
        backend, copies
    )


async def test_with_nothing_to_draft_from_a_quick_model_is_within_one_percent(tmp_path):
    quick = FakeBackend(tmp_path, frame_seconds=0.009, token_seconds=0.001)

    async def frames(lookup):
        async with fake_ring(quick, lookup, stages=1) as ring:
            await ring.ask(STORY)
            return ring.counters.windows

    # A frame costs a real head about a tenth of such a token.
    assert await frames(Copies(quick, STORY, lambda _: False)) - await frames(None) < LENGTH / 10
