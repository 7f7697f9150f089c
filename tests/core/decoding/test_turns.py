"""Callers share a model in turns: a flood delays only its sender, and changes no text."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
import pytest
from msgspec.structs import replace

from fake_ring import Oracle, fake_ring, job
from stagemesh import RequestError, Sampling, Tile
from stagemesh.decoding.admission import MAX_QUEUE
from stagemesh.decoding.tiles import Picture, Placed
from stagemesh.decoding.turns import TURN_SECONDS
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.projecting import Projecting
from stagemesh.testing import FakeBackend
from stagemesh.turns import on_behalf_of
from work import lines_run

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

CACHES = {
    "plain": {},
    "sliding": {"rewind": 5},
    "recurrent": {"rewind": 24, "drafts_only": True},
    "one window": {"rewind": 0, "pipelined": False},
}


def ask(caller, number=0, prompt=20, tokens=2):
    sampling = Sampling(temperature=1, seed=number, presence_penalty=0.5, ignore_eos=True)
    return job(f"{number} says {caller} ".ljust(prompt, "x"), tokens, sampling, caller)


def slow(folder, **cache):
    """So that few tokens take long."""
    return FakeBackend(folder, layers=2, frame_seconds=0.06, token_seconds=0.003, **cache)


def ring_of(backend, proposer=None, stages=1, saves=True, **sizes):
    stores = [PrefixStore(lambda _: saves << 24) for _ in range(stages)]
    return fake_ring(backend, proposer, stages=stages, stores=stores, **sizes)


async def checked(ring, backend, job):
    answer = await ring.ask(job)
    assert answer.tokens == backend.plain(job.prompt, job.sampling, job.max_tokens)
    return answer


@asynccontextmanager
async def beside(ring, backend, jobs, to_the_end=True):
    async with anyio.create_task_group() as tasks:
        for each in jobs:
            tasks.start_soon(checked, ring, backend, each)
        await anyio.wait_all_tasks_blocked()
        yield
        if not to_the_end:
            tasks.cancel_scope.cancel()
    assert not backend.misuses


def longest_frame(ring):
    return ring.pipeline.scheduler.costs.trip(max(trace.tokens for trace in ring.traces))


@pytest.mark.parametrize(
    ("stages", "parallel", "cache"), [(1, 4, "plain"), (2, 4, "recurrent"), (1, 1, "sliding")]
)
async def test_sixty_long_requests_delay_only_their_sender(tmp_path, stages, parallel, cache):
    backend = slow(tmp_path, **CACHES[cache])
    flood = [ask("flood", n, 40, 20) for n in range(60)]
    short = [ask("other", n) for n in range(5)]
    async with ring_of(backend, stages=stages, parallel=parallel) as ring:
        idle = (await ring.ask(ask("idle"))).first_seconds
        start = anyio.current_time()
        await ring.ask_all([replace(each, caller="one") for each in flood + short])
        as_one_caller, start = anyio.current_time() - start, anyio.current_time()
        assert ring.counters.pauses == 0

        waits = []
        async with beside(ring, backend, flood):
            for each in short:
                await anyio.sleep(1.37)
                waits.append((await checked(ring, backend, each)).first_seconds)
        assert max(waits) <= 3 * idle + longest_frame(ring)
        assert anyio.current_time() - start < 1.05 * as_one_caller
        assert ring.counters.pauses >= 3


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(("cache", "parallel"), [("plain", 4), ("recurrent", 4), ("sliding", 1)])
@pytest.mark.parametrize("prompt", [10, 600])
async def test_neither_long_prompts_nor_drafts_hold_up_a_newcomer(
    tmp_path, stages, cache, parallel, prompt
):
    backend = FakeBackend(tmp_path, layers=3, **CACHES[cache])
    flood = [ask("flood", n, prompt, 610 - prompt) for n in range(6)]
    drafts = Oracle(backend, flood[:parallel]) if prompt == 10 else None
    async with ring_of(backend, drafts, stages, parallel=parallel, delay=lambda: 0.001) as ring:
        idle, waits = (await ring.ask(ask("idle"))).first_seconds, []
        async with beside(ring, backend, flood, to_the_end=False):
            for number in range(4):
                await anyio.sleep(0.113)
                waits.append((await checked(ring, backend, ask("other", number))).first_seconds)
        assert max(waits) <= 3 * idle + longest_frame(ring)
        assert ring.counters.pauses > 0


async def test_an_answer_has_half_of_the_time_beside_a_flood_of_prompts(tmp_path):
    backend = slow(tmp_path)
    async with ring_of(backend, parallel=4) as ring:
        alone = (await ring.ask(ask("idle", tokens=100))).seconds
        async with beside(ring, backend, [ask("flood", n, 2000) for n in range(8)], False):
            before = backend.computed
            assert (await ring.ask(ask("other", tokens=100))).seconds < 2 * alone
            assert backend.computed - before > 500  # and the flood has not stood still


@pytest.mark.parametrize(("cache", "stages"), list(zip(CACHES, [1, 2, 2, 1], strict=True)))
@pytest.mark.parametrize("kept", ["saved", "in a spare slot"])
async def test_a_paused_answer_goes_on_from_where_it_was(tmp_path, cache, stages, kept):
    backend, saves = slow(tmp_path, **CACHES[cache]), kept == "saved"
    long = replace(ask("first", 0, 100, 40), reuse=saves)
    async with ring_of(backend, None, stages, saves, slots=1 if saves else 2) as ring:
        before = backend.computed
        async with beside(ring, backend, [long]):
            for number in range(3):
                await anyio.sleep(0.2 + number / 3)
                await checked(ring, backend, ask(f"other {number}"))
        assert ring.counters.pauses == 3
        assert backend.computed - before == stages * (139 + 3 * 21)
        assert ring.counters.cached_tokens == 0


async def test_paused_answers_to_one_prompt_do_not_replace_each_other(tmp_path):
    backend = slow(tmp_path)
    samples = [replace(ask("first", n, tokens=60), prompt=[*b"one prompt"]) for n in range(3)]
    async with ring_of(backend, parallel=3) as ring, beside(ring, backend, samples):
        await anyio.sleep(3)
        before = backend.computed - ring.counters.generated_tokens
        await ring.ask_all([ask(caller, tokens=5) for caller in "ab"])
    assert ring.counters.pauses == 2
    assert backend.computed - ring.counters.generated_tokens - before <= 2 * 20 + 3


@pytest.mark.parametrize(("parallel", "callers"), [(1, 2), (2, 5), (3, 2)])
async def test_slots_that_do_not_divide_go_round_without_thrashing(tmp_path, parallel, callers):
    backend = slow(tmp_path)
    each = parallel // callers + 1
    jobs = [ask(f"caller {c}", n, tokens=80) for c in range(callers) for n in range(each)]
    async with ring_of(backend, stages=2 if parallel == 1 else 1, parallel=parallel) as ring:
        answers = await ring.ask_all(jobs)
        seconds = max(answer.seconds for answer in answers)
        assert ring.counters.pauses <= callers + 2 * seconds / TURN_SECONDS
        as_one_caller = await ring.ask_all([replace(each, caller="one") for each in jobs])
    assert [a.tokens for a in answers] == [a.tokens for a in as_one_caller]
    assert seconds < 1.05 * max(answer.seconds for answer in as_one_caller)
    if callers > parallel:
        assert max(max(a.first_seconds, a.longest_gap) for a in answers) < 1.5 * callers
        assert min(answer.seconds for answer in answers) > 0.7 * seconds


async def test_with_no_cache_an_answer_still_gets_past_a_stream_of_newcomers(tmp_path):
    backend = slow(tmp_path)
    async with ring_of(backend, reuse=False) as ring, anyio.create_task_group() as tasks:

        async def newcomers():
            for number in range(1000):
                await anyio.sleep(0.3)
                await checked(ring, backend, ask(f"other {number}"))

        tasks.start_soon(newcomers)
        assert (await checked(ring, backend, ask("first", 0, 300, 60))).seconds < 20
        assert ring.counters.pauses > 1
        tasks.cancel_scope.cancel()


async def test_a_caller_who_asks_again_at_once_does_not_keep_the_only_slot(tmp_path):
    backend = slow(tmp_path)
    async with ring_of(backend, stages=2) as ring, anyio.create_task_group() as tasks:
        alone = (await ring.ask(ask("idle", tokens=60))).seconds

        async def again_and_again():
            while True:
                await ring.ask(ask("other", tokens=1))

        tasks.start_soon(again_and_again)
        with anyio.fail_after(2.2 * alone):
            await checked(ring, backend, ask("first", tokens=60))
        tasks.cancel_scope.cancel()


async def test_it_is_the_flood_that_gets_the_429(tmp_path):
    async with ring_of(slow(tmp_path)) as ring, AsyncExitStack() as stack:

        async def let_in(caller, most):
            for number in range(most):
                try:
                    await stack.enter_async_context(ring.pipeline.run(ask(caller, tokens=999)))
                except RequestError as error:
                    return (number, error.status)
            return most

        assert await let_in("flood", 200) == (1 + MAX_QUEUE, 429)
        assert await let_in("other", 3) == 3
        assert await let_in("second flood", 200) == (31, 429)
        assert await let_in("flood", 1) == (0, 429)
        assert await let_in("other", 3) == 3
        for number in range(100):
            await let_in(f"caller {number}", 1)
        assert ring.pipeline.requests == 1 + 2 * MAX_QUEUE


async def test_no_turns_are_counted_for_a_caller_who_is_alone_again(tmp_path):
    backend = slow(tmp_path)
    async with ring_of(backend, parallel=2) as ring:

        async def lines_for_turns():
            with lines_run() as lines:
                await anyio.sleep(1)
            assert lines["stagemesh.decoding.scheduler"]
            return lines["stagemesh.decoding.turns"] + lines["stagemesh.fairness"]

        async with beside(ring, backend, [ask("first", n, tokens=999) for n in range(3)], False):
            assert await lines_for_turns() == 0
            await ring.ask(ask("other"))
            assert await lines_for_turns() > 0
            await anyio.sleep(40)
            assert await lines_for_turns() == 0
            assert len(ring.pipeline.scheduler.active) == 2


class SlowProjector:
    async def lay_out(self, image):
        await anyio.sleep(0.5)
        return [Tile(4, 4)]

    async def encode(self, image, tile):
        await anyio.sleep(1)
        return b"rows"


async def test_callers_take_turns_at_the_projector(tmp_path):
    async with ring_of(slow(tmp_path), parallel=4) as ring, anyio.create_task_group() as tasks:
        scheduler = ring.pipeline.scheduler
        projecting = Projecting(scheduler, 64, reuse=True)

        async def show(caller, number):
            picture = Picture(f"{caller} {number}".encode(), b"", "")
            with on_behalf_of(caller):
                (tile,) = await projecting.lay_out(picture)
            tiles = [Placed(4 * n, tile, picture, n) for n in range(2)]
            sequence = scheduler.add(replace(ask(caller, number), tiles=tiles))
            projecting.look()
            return sequence

        tasks.start_soon(projecting.serve, SlowProjector(), lambda: None, print)
        for number in range(3):
            await show("flood", number)
        for number in range(3, 60):
            tasks.start_soon(partial(show, "flood", number))
        await anyio.sleep(4.1)
        scheduler.remove(scheduler.active[-1])  # nothing drives frames here, so it makes way itself
        for queued in [*scheduler.queued]:
            scheduler.remove(queued)
        with anyio.fail_after(0.5 + 1 + 2 * 1):  # its own work, and one of the flood's before each
            sequence = await show("other", 0)
            scheduler.next_frame(0)
            projecting.look()
            while not sequence.ready:  # noqa: ASYNC110
                await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
