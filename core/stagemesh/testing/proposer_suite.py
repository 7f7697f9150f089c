"""What the core relies on in a proposer, as tests for pytest."""

import random
from collections.abc import Callable, Sequence
from itertools import product
from typing import Literal

import pytest

from stagemesh.proposer import Drafter, Proposer, ProposerContext, ProposerSpec
from stagemesh.testing.language import END, FakeTokenizer


class ProposerSuite:
    """Subclass it, with a fixture `spec` that gives your `ProposerSpec`."""

    @pytest.fixture
    def create(self, spec: ProposerSpec) -> Callable[..., Proposer]:
        def create(history_scope: Literal["caller", "request"] = "caller") -> Proposer:
            context = ProposerContext(
                tokenizer=FakeTokenizer(),
                ngram_min=spec.ngram.default_min if spec.ngram else 0,
                ngram_max=spec.ngram.default_max if spec.ngram else 0,
                history_scope=history_scope,
            )
            return spec.create(context)

        return create

    def test_its_default_bounds_are_allowed(self, spec: ProposerSpec) -> None:
        if bounds := spec.ngram:
            assert 1 <= bounds.lowest <= bounds.default_min <= bounds.default_max <= bounds.highest
        assert spec.name not in ("", "auto", "disabled", *spec.aliases)

    @pytest.mark.parametrize("alphabet", [1, 2, 8, END + 1])
    def test_a_draft_is_well_formed_whatever_the_text(
        self, create: Callable[..., Proposer], alphabet: int
    ) -> None:
        chance, proposer = random.Random(alphabet), create()
        for prompt in (1, 2, 300):
            drafter = _told(proposer, "a", chance.choices(range(alphabet), k=prompt))
            for _ in range(40):
                limit = chance.choice((1, 2, 7, 64))
                guessed = chance.choices(range(alphabet), k=chance.choice((0, 1, 5, 200)))
                draft = drafter.propose(guessed, limit)
                assert len(draft.tokens) <= limit
                assert all(0 <= token <= END for token in draft.tokens)
                if draft.chances is not None:
                    assert len(draft.chances) == len(draft.tokens)
                    assert all(0 <= each <= 1 for each in draft.chances)
                drafter.extend(chance.choices(range(alphabet), k=chance.randint(1, 9)))

    def test_its_arguments_are_neither_changed_nor_kept(
        self, create: Callable[..., Proposer]
    ) -> None:
        committed, guessed = _text(1), _text(1)[:20]
        drafter = _told(create(), "a", committed)
        drafter.propose(guessed, 8)
        assert (committed, guessed) == (_text(1), _text(1)[:20])
        committed.clear()
        guessed.clear()
        assert _drafts(drafter, _text(1)) == _drafts(_told(create(), "a", _text(1)), _text(1))

    def test_guesses_are_not_remembered(self, create: Callable[..., Proposer]) -> None:
        misled, untouched = (_told(create(), "a", _text(1)) for _ in range(2))
        misled.propose(_text(2), 8)
        untouched.propose([], 8)
        assert _drafts(misled, _text(2)) == _drafts(untouched, _text(2))

    def test_one_callers_text_never_reaches_another(self, create: Callable[..., Proposer]) -> None:
        shared = create()
        _told(shared, "a", _text(1))
        after, alone = _told(shared, "b", _text(2)), _told(create(), "b", _text(2))
        _told(shared, "a", _text(1))
        assert _drafts(after, _text(1)) == _drafts(alone, _text(1))

    def test_request_scope_forgets_earlier_requests(self, create: Callable[..., Proposer]) -> None:
        used = create("request")
        _told(used, "a", _text(1))
        after, alone = _told(used, "a", _text(2)), _told(create("request"), "a", _text(2))
        assert _drafts(after, _text(1)) == _drafts(alone, _text(1))

    def test_sequences_may_take_turns(self, create: Callable[..., Proposer]) -> None:
        shared = create()
        drafters = {seed: shared.open(f"caller {seed}") for seed in (1, 2)}
        alone = {seed: create().open("a") for seed in drafters}
        for at, seed in product(range(0, 200, 50), drafters):
            for drafter in drafters[seed], alone[seed]:
                drafter.extend(_text(seed)[at : at + 50])
        for seed, drafter in drafters.items():
            assert _drafts(drafter, _text(seed)) == _drafts(alone[seed], _text(seed))


def _text(seed: int) -> list[int]:
    return random.Random(seed).sample(range(END), 200)


def _told(proposer: Proposer, caller: str, tokens: Sequence[int]) -> Drafter:
    drafter = proposer.open(caller)
    drafter.extend(tokens)
    return drafter


def _drafts(drafter: Drafter, text: Sequence[int]) -> list[list[int]]:
    """What it drafts as `text` is committed, which shows whether it has seen that before."""
    drafts = []
    for at in range(0, len(text), 20):
        drafter.extend(text[at : at + 20])
        drafts.append(list(drafter.propose([], 8).tokens))
    return drafts
