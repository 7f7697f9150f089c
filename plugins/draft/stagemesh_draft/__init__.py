"""The `draft` proposer: a smaller model with the same vocabulary guesses for the large one."""

from collections.abc import Sequence
from typing import cast

from stagemesh import (
    Ask,
    BatchSpec,
    Draft,
    Follower,
    Outcome,
    ProposerContext,
    StageError,
    Tokenizer,
    UsageError,
    Window,
    hookimpl,
)
from stagemesh_draft.drafter import ModelDrafter
from stagemesh_draft.slots import Slot

_PADDING = 256  # Models of one family round the same vocabulary up to different sizes.


class ModelProposer:
    def __init__(self, context: ProposerContext) -> None:
        if context.draft_model is None:
            raise UsageError("The draft proposer has no model. Set speculative.draft_model.")
        self._model = context.draft_model
        self._vocabulary = _shared_vocabulary(context.tokenizer, self._model.tokenizer)
        self._remembers = context.history_scope == "caller"
        self._slots: list[Slot] = []
        """The least recently used first."""

    def open(self, caller: str) -> ModelDrafter:
        return ModelDrafter(self._vocabulary, caller)

    def unread(self, drafter: Follower, guessed: Sequence[int]) -> int:
        own = cast(ModelDrafter, drafter)
        start = self._slot(own, len(guessed)).start(own.text, own.known(guessed))
        return len(own.text) + len(guessed) - start

    async def propose_all(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        options = self._model.options
        drafts: dict[Follower, Draft] = {}
        frame: dict[ModelDrafter, Window] = {}
        for ask in asks:
            drafter = cast(ModelDrafter, ask.drafter)
            slot, guessed = self._slot(drafter, len(ask.guessed)), drafter.known(ask.guessed)
            room = options.width - len(ask.hint) if ask.limit else 0
            while reading := slot.reading(drafter.text, guessed, room):
                await self._run({drafter: reading})
                if not ask.limit:
                    break
            if window := drafter.window(ask, options.context):
                if sum(len(each.tokens) for each in (*frame.values(), window)) > options.width:
                    drafts |= await self._run(frame)
                    frame = {}
                frame[drafter] = window
        drafts |= await self._run(frame) if frame else {}
        return [drafts.get(ask.drafter, Draft()) for ask in asks]

    async def _run(self, frame: dict[ModelDrafter, Window]) -> dict[Follower, Draft]:
        slots = {slot.number: slot for slot in self._slots}
        committed = [len(drafter.text) for drafter in frame]
        try:
            outcomes: Sequence[Outcome] = await self._model.run(list(frame.values()))
            if error := next((outcome.error for outcome in outcomes if outcome.error), ""):
                raise StageError(error)
        except BaseException:
            for slot in self._slots:
                slot.clear()
            raise
        for window, outcome, length in zip(frame.values(), outcomes, committed, strict=True):
            slots[window.slot].record(window, outcome.tokens, length)
        return {drafter: drafter.draft_of(o) for drafter, o in zip(frame, outcomes, strict=True)}

    def _slot(self, drafter: ModelDrafter, guessed: int) -> Slot:
        """Its own or else, a free one if any is, and the one that holds most of its text."""
        options = self._model.options
        if not self._slots:
            self._slots = [Slot(n, options, self._model.traits) for n in range(options.slots)]
        shortened = drafter.fit(options.context, guessed)
        caller = drafter.caller if self._remembers else None

        def worth(slot: Slot) -> tuple[bool, float]:
            shared = slot.shared(drafter.text) if slot.caller == caller else 0
            return slot.owner is None, shared if 2 * shared > len(drafter.text) else 0

        if not (slot := drafter.slot) or slot.owner is not drafter:
            slot = drafter.slot = max(self._slots, key=worth)
        if shortened or slot.owner is not drafter:
            slot.hand_to(drafter, caller)
        self._slots.remove(slot)
        self._slots.append(slot)
        return slot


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
def stagemesh_proposers() -> list[BatchSpec]:
    return [BatchSpec("draft", ModelProposer, automatic=1)]
