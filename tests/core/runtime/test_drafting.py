"""A proposer that raises, stalls or returns bad ids loses its drafts and nothing else."""

import threading

import anyio
import pytest
from msgspec.structs import replace

from fake_ring import Oracle, fake_ring, job
from stagemesh import Draft
from stagemesh.runtime.serving.drafting import PIECE
from stagemesh.testing import FakeBackend

pytestmark = pytest.mark.anyio

ASKED = job("once upon a time", 60)


@pytest.fixture
def backend(tmp_path):
    return FakeBackend(tmp_path, layers=2, frame_seconds=0.004, token_seconds=0)


class Scripted:
    def __init__(self, propose):
        self.propose, self.told = propose, []

    def open(self, caller):
        return self

    def extend(self, tokens):
        self.told.append(list(tokens))


async def assert_plain(backend, proposer, inline):
    async with fake_ring(backend, proposer, stages=1, inline=inline) as ring:
        assert (await ring.ask(ASKED)).tokens == backend.plain(ASKED.prompt, ASKED.sampling, 60)
        return ring.counters


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize(
    "propose",
    [lambda *_: 1 / 0, lambda *_: Draft([10**6]), lambda *_: Draft([-1]), lambda *_: "abc"],
)
async def test_a_broken_proposer_makes_no_drafts(backend, propose, inline):
    assert (await assert_plain(backend, Scripted(propose), inline)).drafted_tokens == 0


async def test_the_answer_does_not_wait_for_a_proposer_that_never_returns(backend):
    released, calls = threading.Event(), []

    def stall(guessed, limit):
        calls.append(limit)
        released.wait()

    try:
        await assert_plain(backend, Scripted(stall), inline=False)
    finally:
        released.set()
    assert len(calls) == 1


async def test_drafts_from_a_thread_are_used(backend):
    backend.frame_seconds = 0.05
    counters = await assert_plain(backend, Oracle(backend, [ASKED]), inline=False)
    assert counters.accepted_tokens > 0


@pytest.mark.virtual_clock
async def test_a_proposer_is_told_every_committed_token_once_and_in_pieces(backend):
    proposer, asked = Scripted(lambda *_: Draft(list(b"wrong"))), job("x" * 1000, 20)
    async with fake_ring(backend, proposer) as ring:
        answer = await ring.ask(asked)
    assert [token for piece in proposer.told for token in piece] == asked.prompt + answer.tokens
    assert max(map(len, proposer.told)) <= PIECE


async def test_no_stream_waits_for_a_slow_proposer_and_its_late_drafts_are_used(backend):
    """It answers only once three more tokens are committed, so whoever waited would hang."""
    oracle, arrived = Oracle(backend, [ASKED]), threading.Semaphore(0)

    class Late:
        def open(self, caller):
            self.drafter = oracle.open(caller)
            self.extend = self.drafter.extend
            return self

        def propose(self, guessed, limit):
            for _ in range(3):
                arrived.acquire()
            return self.drafter.propose(guessed, limit)

    async with fake_ring(backend, Late(), stages=1, inline=False) as ring:
        async with ring.pipeline.run(ASKED) as steps:
            async for _ in steps:
                arrived.release()
                await anyio.sleep(0.01)
        arrived.release(100)
        assert ring.counters.accepted_tokens > 0


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize("hang_up_after", [10, 60])
async def test_a_drafter_hears_of_its_request_its_score_and_the_end(backend, inline, hang_up_after):
    oracle, heard = Oracle(backend, [ASKED], lambda at: at % 5 == 0), []

    class Curious:
        def open(self, caller):
            drafter = oracle.open(caller)
            drafter.begin = heard.append
            drafter.verified = lambda *counts: heard.append(counts)
            drafter.end = lambda: heard.append("end")
            return drafter

    backend.frame_seconds = 0.02
    async with fake_ring(backend, Curious(), stages=1, inline=inline) as ring:
        await ring.ask(ASKED, hang_up_after)
        with anyio.fail_after(30):
            while heard[-1] != "end":  # noqa: ASYNC110
                await anyio.sleep(0.01)
    brief, *verdicts, _ = heard
    assert (brief.prompt_length, brief.sampling) == (len(ASKED.prompt), ASKED.sampling)
    assert sum(accepted for accepted, _ in verdicts) >= ring.counters.accepted_tokens
    assert not inline or all(map(sum, zip(*verdicts, strict=True)))


@pytest.mark.virtual_clock
async def test_what_a_grammar_forces_is_drafted(backend):
    text = [*ASKED.prompt, *backend.plain(ASKED.prompt, ASKED.sampling, 60)]
    async with fake_ring(backend) as ring:
        last = backend.stages[-1]
        run = last.run

        async def with_grammar(windows, activations):
            output = await run(windows, activations)
            for window, outcome in zip(windows, list(output.outcomes), strict=False):
                at = window.position + len(window.tokens) - window.outputs + 1 + len(outcome.tokens)
                output.outcomes[:] = [replace(outcome, forced=text[at : at + 5])]
            return output

        last.run = with_grammar
        assert (await ring.ask(ASKED)).tokens == text[len(ASKED.prompt) :]
        assert ring.counters.accepted_tokens >= 45
