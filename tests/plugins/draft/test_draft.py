import pytest

from stagemesh import Draft, ProposerContext, UsageError
from stagemesh.testing.language import FakeTokenizer
from stagemesh.testing.proposer_suite import ProposerSuite
from stagemesh_draft import stagemesh_proposers

(SPEC,) = stagemesh_proposers()


class TestConformance(ProposerSuite):
    @pytest.fixture
    def spec(self):
        return SPEC


class Counter:
    """A model that counts on from the last token."""

    def __init__(self, chance=1.0):
        self.tokenizer, self.chance = FakeTokenizer(), chance

    def predict(self, tokens, limit, caller):
        return Draft([tokens[-1] + n + 1 for n in range(limit)], [self.chance] * limit)


def drafter_of(model):
    drafter = SPEC.create(ProposerContext(tokenizer=FakeTokenizer(), draft_model=model)).open("a")
    drafter.extend([1])
    return drafter


def test_it_stops_sooner_when_the_model_is_unsure():
    assert drafter_of(Counter(0.99)).propose([2], 5).tokens == [3, 4, 5, 6, 7]
    assert drafter_of(Counter(0.3)).propose([2], 5).tokens == [3, 4]


def test_another_vocabulary_is_refused():
    larger, respelt = Counter(), Counter()
    larger.tokenizer.size = 32_000
    respelt.tokenizer.piece = lambda token: b"?" if token == 200 else FakeTokenizer().piece(token)
    with pytest.raises(UsageError, match="it has 32000 tokens, and the served model has 257"):
        drafter_of(larger)
    with pytest.raises(UsageError, match="its token 200 is"):
        drafter_of(respelt)


def test_padding_is_allowed_and_never_drafted():
    padded = Counter()
    padded.tokenizer.size = 300
    assert drafter_of(padded).propose([255], 4).tokens == [256]


def test_a_real_model_drafts_for_itself_with_the_same_dice(lab, smol):
    flags = ["--speculative-strategy", "draft", "--speculative-draft-model", smol]
    node = lab.serve(smol, *flags, "--ctx-size", 256, "--parallel", 1)
    timings = node.chat("Tell a story.", max_tokens=24, temperature=1.2, top_p=0.9)["timings"]
    assert timings["speculative_strategy"] == "draft"
    assert timings["draft_n_accepted"] == timings["draft_n"] > 0
