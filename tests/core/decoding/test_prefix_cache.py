import pytest

from fake_ring import fake_ring, job
from stagemesh.decoding.prefixes import CHECKPOINT_MARGIN
from stagemesh.testing import FakeBackend

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

SYSTEM = "You are a careful agent. " * 4
CONVERSATION = SYSTEM + "Here is a long history. " * 40


@pytest.fixture
def backend(tmp_path):
    return FakeBackend(tmp_path, layers=2)


async def test_a_repeated_prompt_and_a_prefix_of_it_are_not_computed_again(backend):
    async with fake_ring(backend) as ring:
        cached = [
            (await ring.ask(job(text, 5))).cached for text in (CONVERSATION, CONVERSATION, SYSTEM)
        ]
    assert cached == [0, len(CONVERSATION) - 1, len(SYSTEM) - 1]


async def test_the_next_turn_reuses_the_answer_too(backend):
    async with fake_ring(backend) as ring:
        answer = await ring.ask(first := job(SYSTEM, 30))
        turn = await ring.ask(job([*first.prompt, *answer.tokens, *b"and then?"], 5))
    assert turn.cached == len(SYSTEM) + 29


async def test_side_requests_do_not_evict_the_conversation(backend):
    async with fake_ring(backend, slots=2) as ring:
        await ring.ask(job(CONVERSATION, 5))
        for number in range(5):
            await ring.ask(job(f"{SYSTEM}Name this chat, try {number}.", 5))
        assert (await ring.ask(job(CONVERSATION + "Go on.", 5))).cached >= len(CONVERSATION)


async def test_another_caller_gets_nothing_from_the_slot(backend):
    async with fake_ring(backend) as ring:
        await ring.ask(job(CONVERSATION, 5, caller="one"))
        assert (await ring.ask(job(CONVERSATION, 5, caller="other"))).cached == 0


async def test_it_can_be_turned_off(backend):
    async with fake_ring(backend, reuse=False) as ring:
        await ring.ask(job(CONVERSATION, 5))
        assert (await ring.ask(job(CONVERSATION, 5))).cached == 0


async def test_a_model_that_cannot_rewind_goes_back_to_a_checkpoint(backend):
    backend.rewind, backend.pipelined = 0, False
    again = job(CONVERSATION[:-2] + "Something else.", 20)
    async with fake_ring(backend) as ring:
        await ring.ask(job(CONVERSATION, 20))
        answer = await ring.ask(again)
    assert answer.cached == len(CONVERSATION) - CHECKPOINT_MARGIN
    assert answer.tokens == backend.plain(again.prompt, again.sampling, 20)
