"""What the scheduler and controller achieve, in virtual time."""

import math
from contextlib import AsyncExitStack

import anyio
import pytest
from msgspec.structs import replace

from fake_ring import Oracle, fake_ring, job
from stagemesh import LinkError, RequestError, StageOptions, Traits
from stagemesh.decoding.admission import MAX_QUEUE
from stagemesh.decoding.ahead import SECONDS as AHEAD_SECONDS
from stagemesh.decoding.controller import Bounds
from stagemesh.decoding.costs import Costs
from stagemesh.decoding.frames import Visit
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.testing import FakeBackend
from work import lines_run

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

STORY = job("once upon a time", 400)


@pytest.fixture
def backend(tmp_path):
    return FakeBackend(tmp_path, layers=4, frame_seconds=0.03, token_seconds=0.004)


async def seconds_for(backend, proposer, **ring):
    async with fake_ring(backend, proposer, **ring) as running:
        return (await running.ask(STORY)).seconds


async def test_a_plain_token_costs_the_compute_and_one_round_trip(backend):
    async with fake_ring(backend, delay=lambda: 0.05) as ring:
        assert (await ring.ask(STORY)).longest_gap == pytest.approx(0.034 + 0.1)


async def test_good_drafts_keep_both_stages_busy_across_a_slow_link(backend):
    async with fake_ring(backend, Oracle(backend, [STORY]), delay=lambda: 0.05) as ring:
        answer = await ring.ask(STORY)
        assert ring.counters.windows_refilled > 0
        assert min(ring.pipeline.busy_seconds) > 0.75 * answer.seconds


async def test_windows_in_flight_beat_one_at_a_time(backend):
    oracle = Oracle(backend, [STORY])
    one_at_a_time = await seconds_for(backend, oracle, bounds=Bounds(depth=1))
    assert await seconds_for(backend, oracle) < 0.65 * one_at_a_time


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("claim", [None, 0.3, 0.99])
async def test_drafts_that_are_always_wrong_soon_cost_nothing(backend, stages, claim):
    useless = Oracle(backend, [STORY], lambda _: True, claim)
    async with fake_ring(backend, useless, stages=stages) as ring:
        await ring.ask(STORY)
        settled = (await ring.ask(STORY)).seconds
    assert settled < 1.01 * await seconds_for(backend, None, stages=stages)


async def test_a_proposer_that_undersells_itself_comes_to_be_trusted(backend):
    modest = Oracle(backend, [STORY], claim=0.01)
    assert await seconds_for(backend, modest, stages=1) < 0.3 * await seconds_for(
        backend, None, stages=1
    )


async def test_doubtful_drafts_are_longer_on_a_slow_link(backend):
    async def mean_width(delay):
        doubtful = Oracle(backend, [STORY], lambda at: at % 3 == 0, claim=0.65)
        async with fake_ring(
            backend, doubtful, delay=lambda: delay, bounds=Bounds(depth=1)
        ) as ring:
            await ring.ask(STORY)
            return sum(trace.tokens for trace in ring.traces) / len(ring.traces)

    assert await mean_width(0.25) > 1.5 * await mean_width(0)


@pytest.mark.parametrize(
    ("cache", "each"), [({}, 9), ({"rewind": 24, "drafts_only": True}, 9), ({"rewind": 2}, 3)]
)
async def test_a_quick_lone_stage_goes_ahead_for_as_long_as_a_reader_may_wait(
    tmp_path, cache, each
):
    quick = FakeBackend(tmp_path, frame_seconds=0.01, token_seconds=0.001, **cache)
    async with fake_ring(quick, stages=1) as ring:
        answer = await ring.ask(STORY)
        assert sum(not trace.prompt for trace in ring.traces) == math.ceil(399 / each)
        assert ring.pipeline.scheduler.costs.trip(1) == pytest.approx(0.011, rel=0.01)
    assert answer.longest_gap <= AHEAD_SECONDS
    async with fake_ring(quick, stages=2) as ring:
        assert (await ring.ask(STORY)).tokens == answer.tokens
        assert sum(not trace.prompt for trace in ring.traces) == 399


async def test_a_quick_lone_stage_goes_ahead_with_several_answers_at_once(tmp_path):
    quick = FakeBackend(tmp_path, frame_seconds=0.003, token_seconds=0.0002)
    jobs = [job(f"story {n}", 200 + n) for n in range(4)]
    async with fake_ring(quick, stages=1, parallel=4) as ring:
        answers = await ring.ask_all(jobs)
        assert sum(not trace.prompt for trace in ring.traces) < 200 / 4
    for each, answer in zip(jobs, answers, strict=True):
        assert answer.tokens == quick.plain(each.prompt, each.sampling, each.max_tokens)


@pytest.mark.parametrize("drafts_only", [False, True])
@pytest.mark.parametrize("back", [0, 5, 20, 30])
async def test_a_cache_that_forgets_is_reused_rightly_after_going_ahead(
    tmp_path, drafts_only, back
):
    quick = FakeBackend(
        tmp_path, frame_seconds=0.01, token_seconds=0.001, rewind=24, drafts_only=drafts_only
    )
    async with fake_ring(quick, stages=1) as ring:
        said = (await ring.ask(job("once upon a time", 46))).tokens
        again = job([*b"once upon a time", *said[: len(said) - back], 7], 20)
        assert (await ring.ask(again)).tokens == quick.plain(again.prompt, again.sampling, 20)
        assert back > 20 or ring.counters.cached_tokens > 40


@pytest.mark.parametrize(("wrong", "ahead"), [(12, False), (20, True)])
async def test_a_stage_goes_ahead_only_while_no_draft_is_accepted(tmp_path, wrong, ahead):
    quick = FakeBackend(tmp_path, frame_seconds=0.01, token_seconds=0.001)
    patchy = Oracle(quick, [STORY], lambda at: at % 20 < wrong)
    async with fake_ring(quick, patchy, stages=1) as ring:
        await ring.ask(STORY)
        assert (ring.counters.windows + ring.counters.accepted_tokens < 400) == ahead


@pytest.mark.parametrize("stages", [1, 2])
async def test_a_token_is_no_more_work_in_a_long_context(backend, stages):
    async def work(context):
        async with (
            fake_ring(backend, stages=stages, context=8192) as ring,
            ring.pipeline.run(job("x" * context, 100)) as steps,
        ):
            await anext(steps)
            with lines_run() as lines:
                assert sum([len(step.tokens) async for step in steps]) == 99
        ours = ("stagemesh.decoding", "stagemesh.runtime")
        return sum(count for module, count in lines.items() if module.startswith(ours))

    assert 0 < await work(8000) < 1.02 * await work(800)


async def test_the_bounds_hold(backend):
    bounds = Bounds(least=3, most=5, depth=1)
    async with fake_ring(backend, Oracle(backend, [STORY]), bounds=bounds) as ring:
        await ring.ask(STORY)
        assert {trace.tokens for trace in ring.traces if not trace.prompt} <= {1, 4, 5, 6}
        assert ring.counters.accepted_tokens > 300
        assert ring.counters.windows_refilled == 0


async def test_a_prompt_flows_through_the_stages_in_chunks(backend):
    async with fake_ring(backend, width=128) as ring:
        answer = await ring.ask(job("x" * 500, 1))
    assert answer.first_seconds < 0.7 * (0.03 + 500 * 0.004)


async def test_a_long_prompt_does_not_stall_another_stream(backend):
    async with fake_ring(backend, parallel=2, width=128) as ring:
        story, long = await ring.ask_all([job("hello", 60), job("x" * 3000, 1)])
    assert story.longest_gap < 1 < 5 < long.seconds


async def test_requests_share_frames_and_groups_share_the_ring(backend):
    alone = await seconds_for(backend, None)
    async with fake_ring(backend, parallel=4) as ring:
        answers = await ring.ask_all([job(f"story {n}", 400) for n in range(4)])
        assert max(len(trace.requests) for trace in ring.traces) == 2
    assert max(answer.seconds for answer in answers) < 1.15 * alone


async def test_past_the_queue_comes_429(backend):
    async with fake_ring(backend) as ring, AsyncExitStack() as stack:
        for _ in range(1 + MAX_QUEUE):
            await stack.enter_async_context(ring.pipeline.run(STORY))
        with pytest.raises(RequestError) as refusal:
            await ring.ask(STORY)
    assert (refusal.value.status, refusal.value.retry_after) == (429, 1)


@pytest.mark.parametrize("prompt", ["x" * 3000, "x"])
async def test_a_hang_up_stops_every_stage_within_a_second(backend, prompt):
    async with fake_ring(backend, width=128) as ring:
        with anyio.move_on_after(2):
            await ring.ask(job(prompt, 1000))
        await anyio.sleep(1)
        computed = backend.computed
        assert backend.stages[-1].open_sequences == 0
        await anyio.sleep(60)
        assert backend.computed == computed


async def test_bad_logits_fail_that_request_alone(backend):
    backend.error_token = ord("!")
    async with fake_ring(backend, parallel=2) as ring, ring.pipeline.run(STORY) as story:
        with pytest.raises(RequestError, match="not finite"):
            await ring.ask(job("oh!", 5))
        tokens = [token async for step in story for token in step.tokens]
    assert tokens == backend.plain(STORY.prompt, STORY.sampling, 400)


async def test_an_n_gram_draft_extends_the_mtp_head_s(backend):
    backend.mtp = True
    async with fake_ring(
        backend, Oracle(backend, [STORY]), bounds=Bounds(extension=2, depth=1)
    ) as ring:
        await ring.ask(STORY)
    assert max(trace.tokens for trace in ring.traces if not trace.prompt) == 1 + 3 + 2


async def test_an_attached_drafter_that_is_always_wrong_is_seldom_run(backend, monkeypatch):
    backend.mtp, asked = True, []
    async with fake_ring(backend, stages=1) as ring:
        run = backend.stages[0].run

        async def wrong(windows, activations):
            output = await run(windows, activations)
            asked.extend(bool(outcome.draft) for outcome in output.outcomes)
            outcomes = [replace(o, draft=[0] * len(o.draft)) for o in output.outcomes]
            return replace(output, outcomes=outcomes)

        monkeypatch.setattr(backend.stages[0], "run", wrong)
        await ring.ask(STORY)
    assert 0 < sum(asked[100:]) < 15


def connected(slots=2):
    options = StageOptions(context=4096, slots=slots, width=16)
    traits = Traits(cache_bytes=(), work_bytes=(), scratch_bytes=0, rewind=4096, copies=True)
    scheduler = Scheduler(options, traits, Bounds(), slots, reuse=True)
    trips = [([Visit(n, 0, n)] * 2, 3.0 * n) for n in (1, 16)]
    scheduler.connect(Costs.measured(trips), {})
    return scheduler


async def test_stale_windows_are_dropped_when_a_sequence_restarts_in_another_slot():
    scheduler = connected()
    sequence = scheduler.add(job("a" * 100, 5))
    first, second = scheduler.next_frame(0), scheduler.next_frame(0)
    old, other = sequence.slot, scheduler._admission.slots.all[1 - sequence.slot.number]
    scheduler._admission.slots.all.reverse()  # of two equal slots, the first is taken
    first.missed = [(old.number, old.epoch)]
    for frame in (first, second):
        frame.visits = [Visit(0, 0, 0)] * 2
        assert scheduler.settle(frame, 1) == []
    assert (sequence.slot, other.epoch) == (other, second.windows[0].epoch)
    assert scheduler.counters.windows_wasted == 2


async def test_each_frame_in_flight_is_judged_by_its_own_patience():
    scheduler = connected()
    scheduler.add(job("a" * 16, 5)).chunk = 16
    slow = scheduler.next_frame(0)
    scheduler.add(job("b", 5, caller="other"))
    cheap = scheduler.next_frame(0)
    assert slow.patience > 2 * cheap.patience
    pipeline = Pipeline("fake", scheduler, None, print)
    pipeline.busy_seconds = [0, 0]
    with pytest.raises(LinkError):
        await pipeline._watch(lambda: 0)
    assert anyio.current_time() > 2 * slow.patience
