"""The drafters that models ship with: MTP heads, EAGLE-3, DFlash and DSpark.

They read the model's hidden states, so the backend runs them at the last stage, and their draft
comes back with each outcome. Here each declares the kind that it needs, how long a draft to ask
of it, and its rank for `auto`.
"""

from collections.abc import Sequence

from stagemesh import Draft, ProposerContext, ProposerSpec, hookimpl

# The least wanted first. The last two draft a whole block in one pass, so its length is free.
_TOKENS = {"mtp": 3, "eagle3": 4, "dflash": 15, "dspark": 15}


class NoExtension:
    """Adds no tokens after the last stage's."""

    def __init__(self, context: ProposerContext) -> None:
        pass

    def open(self, caller: str) -> "NoExtension":
        return self

    def extend(self, tokens: Sequence[int]) -> None:
        pass

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        return Draft()


@hookimpl
def stagemesh_proposers() -> list[ProposerSpec]:
    return [
        ProposerSpec(
            kind,
            NoExtension,
            aliases=(f"native-{kind}",),
            native=True,
            inline=True,
            native_kind=kind,
            native_tokens=tokens,
            automatic=rank,
        )
        for rank, (kind, tokens) in enumerate(_TOKENS.items(), 1)
    ]
