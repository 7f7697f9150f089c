"""Forks, checkpoints and saved prefixes. The fake backend counts the tokens that stages compute."""

import random

import pytest

from fake_ring import fake_ring, job
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.testing import FakeBackend
from stagemesh.testing.language import END

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

STAGES = 2
CACHES = {
    "plain": {},
    "sliding": {"rewind": 24},
    "recurrent": {"rewind": 24, "drafts_only": True},
    "opaque": {"rewind": 0, "pipelined": False},
}


def message(seed, length):
    return [*random.Random(seed).choices(b"abcdefgh ", k=length - 1), END]


SYSTEM, HEADER = message("system", 400), [*b"A:"]


@pytest.fixture(params=CACHES)
def backend(request, tmp_path):
    return FakeBackend(tmp_path, layers=2, **CACHES[request.param])


def stores(*sizes):
    return [PrefixStore(lambda _, size=size: size) for size in sizes or [1 << 20] * STAGES]


async def computed(ring, backend, *jobs):
    """Asks them together. Returns the prompt tokens that a stage computed, and the answers."""
    before, answers = backend.computed, await ring.ask_all(jobs)
    for each, answer in zip(jobs, answers, strict=True):
        assert answer.tokens == backend.plain(each.prompt, each.sampling, each.max_tokens)
    decoded = sum(len(answer.tokens) - 1 for answer in answers)
    return (backend.computed - before) // STAGES - decoded, answers


async def test_four_requests_at_once_compute_their_system_prompt_once(backend):
    jobs = [job(SYSTEM + message(n, 20) + HEADER, 10) for n in range(4)]
    async with fake_ring(backend, parallel=4) as ring:
        count, answers = await computed(ring, backend, *jobs)
    assert count <= len(SYSTEM) + 4 * 22 < 1.3 * len(jobs[0].prompt)
    assert count == sum(len(j.prompt) - a.cached for j, a in zip(jobs, answers, strict=True))


async def test_equal_prompts_at_once_are_computed_once(backend):
    async with fake_ring(backend, parallel=3) as ring:
        count, _ = await computed(ring, backend, *[job(SYSTEM[:-1], 10)] * 3)
    assert count <= len(SYSTEM) + 2 * 8


async def test_a_request_that_waits_for_one_that_hangs_up_goes_on_by_itself(backend):
    async with fake_ring(backend, parallel=2) as ring:
        await ring.ask(job("Hello", 1))
        scheduler = ring.pipeline.scheduler
        first, second = (scheduler.add(job(SYSTEM + message(n, 20), 5)) for n in range(2))
        assert (scheduler.active, [*scheduler.queued]) == ([first], [second])
        scheduler.remove(first)
        assert scheduler.active == [second]
        scheduler.remove(second)


async def test_new_conversations_reuse_the_system_prompt(backend):
    async with fake_ring(backend) as ring:
        await ring.ask(job(SYSTEM + message(0, 100) + HEADER, 40))
        for n in range(1, 6):
            count, _ = await computed(ring, backend, job(SYSTEM + message(n, 100) + HEADER, 40))
            assert count <= 102


async def test_the_place_where_two_prompts_parted_serves_the_third(backend):
    async with fake_ring(backend) as ring:
        for n in range(3):
            count, _ = await computed(ring, backend, job(SYSTEM[:-1] + message(n, 99)[:-1], 40))
    assert count <= 98


async def test_an_edited_last_message_is_all_that_is_computed(backend):
    history = SYSTEM + message("question", 80) + message("answer", 80)
    async with fake_ring(backend) as ring:
        for n in range(2):
            count, _ = await computed(ring, backend, job(history + message(n, 60) + HEADER, 40))
    assert count <= 62


async def test_eight_conversations_on_one_slot_compute_only_their_new_tokens(backend):
    histories, saved = [[*SYSTEM] for _ in range(8)], stores()
    async with fake_ring(backend, stores=saved) as ring:
        for turn in range(3):
            for number, history in enumerate(histories):
                history += (new := message(f"{number} {turn}", 30) + HEADER)
                count, (answer,) = await computed(ring, backend, job(history, 12))
                history += answer.tokens
                assert count <= len(new) + 1 or turn == number == 0
    assert [len(await store.notes("")) for store in saved] == [8, 8], "earlier turns are dropped"


@pytest.mark.parametrize("sizes", [(1 << 20, 0), (1 << 20, 100), (100, 1 << 20)])
async def test_a_prefix_that_a_stage_does_not_have_is_computed_again(backend, sizes):
    first, other = job(SYSTEM + HEADER, 10), job(message("other", 50), 10)
    async with fake_ring(backend, stores=stores(*sizes)) as ring:
        for each in (first, other, first):
            _, (answer,) = await computed(ring, backend, each)
        assert answer.cached == ring.counters.cached_tokens == 0


async def test_the_longest_unused_prefix_makes_room(tmp_path):
    backend = FakeBackend(tmp_path, layers=2)
    jobs = [job(message(n, 100), 2) for n in range(4)]
    async with fake_ring(backend, stores=stores(3000, 3000)) as ring:  # about 1,200 bytes each
        for each in jobs:
            await ring.ask(each)
        assert [(await ring.ask(jobs[n])).cached for n in (2, 0)] == [99, 0]


async def test_one_callers_prefix_never_serves_another(backend):
    prompt = SYSTEM + HEADER
    async with fake_ring(backend, parallel=2, stores=stores()) as ring:
        for callers in ("ab", "cd", "ef"):  # running, then in a slot, then saved
            count, _ = await computed(ring, backend, *(job(prompt, 5, caller=c) for c in callers))
            assert count == 2 * len(prompt)
        assert (await ring.ask(job(prompt, 5, caller="a"))).cached >= len(prompt) - 8


async def test_a_backend_that_makes_no_moves_is_given_none(backend):
    backend.copies = False
    jobs = [job(SYSTEM + message(n, 20), 5) for n in range(5)]
    async with fake_ring(backend, parallel=2, stores=stores()) as ring:
        await computed(ring, backend, *jobs)
    assert not backend.misuses
