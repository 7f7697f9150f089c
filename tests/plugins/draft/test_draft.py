import anyio
import pytest

from stagemesh import Ask, Outcome, ProposerContext, StageOptions, Traits, UsageError
from stagemesh.testing.language import FakeTokenizer
from stagemesh_draft import stagemesh_proposers

(SPEC,) = stagemesh_proposers()


class Counter:
    """A model that counts on from the last token."""

    options = StageOptions(context=64, slots=1, width=16)
    traits = Traits(cache_bytes=(), work_bytes=(), scratch_bytes=0, rewind=64)

    def __init__(self, chance=1.0):
        self.tokenizer, self.chance, self.positions = FakeTokenizer(), chance, []

    async def run(self, windows):
        (window,) = windows
        self.positions.append(window.position)
        going = (n for n in range(window.ahead.tokens) if self.chance**n >= window.ahead.floor)
        tokens = [window.tokens[-1] + n + 1 for n in going]
        return [Outcome(window.slot, tokens, chances=[self.chance] * len(tokens))]


def proposer_of(model, **fields):
    return SPEC.create(ProposerContext(tokenizer=FakeTokenizer(), draft_model=model, **fields))


def drafted(proposer, guessed, limit, caller="a", text=(1,)):
    (drafter := proposer.open(caller)).extend(text)
    (draft,) = anyio.run(proposer.propose_all, [Ask(drafter, guessed, limit, floor=0.2)])
    drafter.end()
    return draft.tokens


def test_it_stops_sooner_when_the_model_is_unsure():
    assert drafted(proposer_of(Counter(0.99)), [2], 5) == [3, 4, 5, 6, 7]
    assert drafted(proposer_of(Counter(0.3)), [2], 5) == [3, 4]


@pytest.mark.parametrize(
    ("caller", "scope", "start"), [("a", "caller", 8), ("b", "caller", 0), ("a", "request", 0)]
)
def test_a_text_is_kept_only_for_its_caller(caller, scope, start):
    proposer = proposer_of(model := Counter(), history_scope=scope)
    for each in "a", caller:
        drafted(proposer, [], 2, each, range(9))
    assert model.positions == [0, start]


def test_another_vocabulary_is_refused():
    larger, respelt = Counter(), Counter()
    larger.tokenizer.size = 32_000
    respelt.tokenizer.piece = lambda token: b"?" if token == 200 else FakeTokenizer().piece(token)
    with pytest.raises(UsageError, match="it has 32000 tokens, and the served model has 257"):
        proposer_of(larger)
    with pytest.raises(UsageError, match="its token 200 is"):
        proposer_of(respelt)


def test_padding_is_allowed_and_never_drafted():
    padded = Counter()
    padded.tokenizer.size = 300
    assert drafted(proposer_of(padded), [255], 4) == [256]


def test_a_real_model_drafts_for_itself_with_the_same_dice(lab, smol):
    flags = ["--speculative-strategy", "draft", "--speculative-draft-model", smol]
    node = lab.serve(smol, *flags, "--ctx-size", 256, "--parallel", 1)
    timings = node.chat("Tell a story.", max_tokens=24, temperature=1.2, top_p=0.9)["timings"]
    assert timings["speculative_strategy"] == "draft"
    assert timings["draft_n_accepted"] == timings["draft_n"] > 0
