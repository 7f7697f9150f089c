"""A proposer that raises, stalls or returns bad ids loses its drafts and nothing else."""

import threading

import pytest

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
