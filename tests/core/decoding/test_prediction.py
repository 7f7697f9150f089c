import random

import pytest

from fake_ring import fake_ring, job
from stagemesh.decoding.prediction import Prediction
from stagemesh.testing import FakeBackend

TEXT = random.Random(0).sample(range(1000, 200_000), 300)
NEW = list(range(40))
EDITS = {
    "none": (TEXT, 300),
    "a changed token": ([*TEXT[:100], 1, *TEXT[101:]], 299),
    "an insertion": ([*TEXT[:100], *NEW, *TEXT[100:]], 300),
    "a long deletion": (TEXT[:100] + TEXT[200:], 200),
    "a replacement": ([*TEXT[:100], *NEW[:5], *TEXT[110:]], 290),
    "a moved passage": (TEXT[150:] + TEXT[:150], 300),
    "a preamble": (NEW + TEXT, 300),
    "a repeat": (TEXT + TEXT, 300),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_is_followed_across_an_edit(edit):
    (answer, repeated), prediction, missed = EDITS[edit], Prediction(TEXT), 0
    for token in answer:
        missed += token not in NEW and token not in prediction.propose([], 1).tokens
        prediction.extend([token])
    assert missed <= 8
    assert (prediction.accepted, prediction.rejected) == (repeated, 300 - repeated)


def test_tokens_that_match_by_chance_are_not_counted():
    prediction = Prediction(TEXT)
    prediction.extend([token for pair in zip(TEXT, NEW, strict=False) for token in pair])
    assert (prediction.accepted, prediction.rejected) == (0, 300)


def test_guesses_move_it_but_are_not_remembered():
    prediction = Prediction(TEXT)
    assert prediction.propose(TEXT[:50], 4).tokens == TEXT[50:54]
    assert (prediction.propose([], 4).tokens, prediction.accepted) == (TEXT[:4], 0)


@pytest.mark.anyio
@pytest.mark.virtual_clock
async def test_it_drafts_beside_any_proposer(tmp_path):
    class Silent:
        def open(self, caller):
            raise NotImplementedError

    backend, asked = FakeBackend(tmp_path), job("hello", 200)
    answer = backend.plain(asked.prompt, asked.sampling, 200)
    predicted = [*answer[:60], *b"0123456789", *answer[64:]]
    async with fake_ring(backend, Silent()) as ring:
        assert (await ring.ask(job("hello", 200, prediction=predicted))).tokens == answer
        assert ring.counters.accepted_tokens > 150
