"""The proposer on a fake stage, which refuses every window that a real one would get wrong."""

import random
from contextlib import asynccontextmanager

import pytest

from stagemesh import Ask, Brief, Hardware, ProposerContext, Sampling, StageError, StageOptions
from stagemesh.testing import FakeBackend, FakeTokenizer
from stagemesh_draft import stagemesh_proposers

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

WARM = Sampling(seed=5, ignore_eos=True, presence_penalty=1)


class Small:
    tokenizer = FakeTokenizer()

    def __init__(self, stage, options, traits):
        self.stage, self.options, self.traits, self.frames = stage, options, traits, []

    async def run(self, windows):
        self.frames.append(windows)
        return (await self.stage.run(windows, b"")).outcomes


@asynccontextmanager
async def proposer_on(backend, context=4096, slots=2, scope="caller"):
    model, options = backend.model(), StageOptions(context=context, slots=slots, width=64)
    async with backend.stage(model, range(backend.layers), options, Hardware(threads=1)) as stage:
        small = Small(stage, options, await backend.assess(model, options))
        given = ProposerContext(tokenizer=FakeTokenizer(), draft_model=small, history_scope=scope)
        yield stagemesh_proposers()[0].create(given), small


def told(proposer, prompt, caller="a"):
    drafter = proposer.open(caller)
    drafter.begin(Brief(prompt_length=len(prompt), sampling=WARM))
    drafter.extend(prompt)
    return drafter


@pytest.mark.parametrize(
    "cache",
    [{}, {"rewind": 40}, {"rewind": 40, "drafts_only": True}, {"rewind": 7, "pipelined": False}],
    ids=str,
)
async def test_it_draws_as_the_model_does_and_computes_little_twice(tmp_path, cache):
    backend, dice = FakeBackend(tmp_path, layers=1, **cache), random.Random(0)
    prompts = [dice.choices(b"abcde ", k=150) for _ in range(2)]
    answers, at, asked = [backend.plain(prompt, WARM, 300) for prompt in prompts], [0, 0], 0
    async with proposer_on(backend) as (proposer, small):
        drafters = [told(proposer, prompt) for prompt in prompts]
        for _ in range(40):
            asks, expected = [], []
            for n, drafter in enumerate(drafters):
                more, ahead = dice.randrange(6), dice.randrange(8)
                drafter.extend(answers[n][at[n] : at[n] + more])
                at[n] += more
                guessed, right = answers[n][at[n] : at[n] + ahead], answers[n][at[n] + ahead :][:4]
                hint = [*right[: dice.randrange(3)], 0][: dice.randrange(4)]
                misled = dice.random() < 0.3
                asks.append(Ask(drafter, guessed + [1] * misled, 4, hint=hint))
                expected.append(None if misled else right)
                asked += more + ahead + 4
            for draft, right in zip(await proposer.propose_all(asks), expected, strict=True):
                assert right in (None, draft.tokens)
        assert backend.computed < 300 + 1.2 * asked
        assert sum(len(frame) == 2 for frame in small.frames) >= 39


async def test_a_turn_of_reading_is_one_frame(tmp_path):
    async with proposer_on(FakeBackend(tmp_path, layers=1)) as (proposer, _):
        drafter = told(proposer, [1] * 1000)
        assert not (await proposer.propose_all([Ask(drafter, [], 0)]))[0].tokens
        assert proposer.unread(drafter, []) == 1000 - 64


@pytest.mark.parametrize(
    ("caller", "scope", "unread"), [("a", "caller", 3), ("b", "caller", 103), ("a", "request", 103)]
)
async def test_only_the_same_callers_prefix_is_reused(tmp_path, caller, scope, unread):
    async with proposer_on(FakeBackend(tmp_path, layers=1), scope=scope) as (proposer, _):
        first = told(proposer, [1] * 100)
        await proposer.propose_all([Ask(first, [], 1)])
        first.end()
        assert proposer.unread(told(proposer, [1] * 100 + [2, 3, 4], caller), []) == unread


async def test_it_goes_on_past_its_own_context_with_the_models_dice(tmp_path):
    async with proposer_on(FakeBackend(tmp_path, layers=1), context=128) as (proposer, small):
        drafter = told(proposer, [1] * 1000)
        for length in range(1000, 1300, 3):
            assert (await proposer.propose_all([Ask(drafter, [], 2)]))[0].tokens
            (window,) = small.frames[-1]
            assert window.position + len(window.tokens) + window.opening.skipped == length
            drafter.extend([2, 3, 4])


async def test_after_a_failure_it_counts_on_nothing_in_the_cache(tmp_path):
    backend = FakeBackend(tmp_path, layers=1)
    async with proposer_on(backend) as (proposer, _):
        drafter = told(proposer, [1] * 50)
        await proposer.propose_all([Ask(drafter, [], 1)])
        backend.broken = True
        with pytest.raises(StageError):
            await proposer.propose_all([Ask(drafter, [], 1)])
        assert proposer.unread(drafter, []) == 50
