"""The `suffix` proposer: find where the history's end came before, and draft what followed."""

from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from stagemesh import NgramBounds, ProposerContext, ProposerSpec, hookimpl
from stagemesh_suffix.callers import Callers
from stagemesh_suffix.drafter import SuffixDrafter
from stagemesh_suffix.memory import Memory


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    memory_mib: Annotated[int, Meta(ge=0)] = 128
    """For each model, how much to keep of callers' earlier requests."""
    resume: bool = True
    """Pick a copy up again straight after an edit, before `ngram_min` more tokens have matched."""


class SuffixProposer:
    def __init__(self, settings: Settings, context: ProposerContext) -> None:
        self._settings = settings
        self._context = context
        self._callers = Callers(settings.memory_mib << 20)

    def open(self, caller: str) -> SuffixDrafter:
        context = self._context
        memory = Memory(context.tokenizer.size, context.ngram_max)
        if context.history_scope == "caller":
            memory = self._callers.recall(caller, memory)
        return SuffixDrafter(
            memory, context.ngram_min, context.ngram_max, resume=self._settings.resume
        )


@hookimpl
def stagemesh_settings() -> type[Struct]:
    return Settings


@hookimpl
def stagemesh_proposers(settings: Settings) -> list[ProposerSpec]:
    return [
        ProposerSpec(
            "suffix",
            partial(SuffixProposer, settings),
            aliases=("ngram-suffix", "ngram"),
            ngram=NgramBounds(lowest=3, highest=64, default_min=3, default_max=32),
            inline=True,
            automatic=2,
        )
    ]
