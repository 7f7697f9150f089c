"""The `draft` proposer: a smaller model with the same vocabulary guesses for the large one."""

from collections.abc import Sequence
from itertools import takewhile
from math import prod

from stagemesh import (
    Draft,
    LocalModel,
    ProposerContext,
    ProposerSpec,
    Tokenizer,
    UsageError,
    hookimpl,
)

_STEP = 2  # Tokens between looks at how sure the model is. Each costs a forward pass.
_LONGEST = 8
_UNSURE = 0.4
_PADDING = 256  # Models of one family round the same vocabulary up to different sizes.


class ModelDrafter:
    def __init__(self, model: LocalModel, vocabulary: int, caller: str) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._caller = caller
        self._history: list[int] = []

    def extend(self, tokens: Sequence[int]) -> None:
        self._history += tokens

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        known = [*self._history, *guessed]
        tokens: list[int] = []
        chances: list[float] = []
        if not known or max(known) >= self._vocabulary:
            return Draft()
        while (wanted := min(_STEP, min(limit, _LONGEST) - len(tokens))) > 0:
            draft = self._model.predict(known + tokens, wanted, self._caller)
            shared = list(takewhile(lambda token: token < self._vocabulary, draft.tokens))
            tokens += shared
            chances += (draft.chances or [_UNSURE] * wanted)[: len(shared)]
            if len(shared) < wanted or prod(chances) < _UNSURE:
                break
        return Draft(tokens, chances)


class ModelProposer:
    def __init__(self, context: ProposerContext) -> None:
        if context.draft_model is None:
            raise UsageError("The draft proposer has no model. Set speculative.draft_model.")
        self._model = context.draft_model
        self._vocabulary = _shared_vocabulary(context.tokenizer, self._model.tokenizer)

    def open(self, caller: str) -> ModelDrafter:
        return ModelDrafter(self._model, self._vocabulary, caller)


def _shared_vocabulary(served: Tokenizer, small: Tokenizer) -> int:
    shared = min(served.size, small.size)
    if abs(served.size - small.size) > _PADDING:
        cause = f"it has {small.size} tokens, and the served model has {served.size}"
    else:
        token = next((t for t in range(shared) if served.piece(t) != small.piece(t)), None)
        if token is None:
            return shared
        cause = f"its token {token} is {small.piece(token)!r}, not {served.piece(token)!r}"
    raise UsageError(
        f"speculative.draft_model has another vocabulary: {cause}. "
        "Choose a smaller model of the same family."
    )


@hookimpl
def stagemesh_proposers() -> list[ProposerSpec]:
    return [ProposerSpec("draft", ModelProposer, needs_draft_model=True)]
