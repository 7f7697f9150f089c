"""The `mtp` proposer: the model's own multi-token prediction head, and nothing more.

The head needs the last layer's state, so the last stage runs it and the core relays its draft.
"""

from collections.abc import Sequence

from stagemesh import Draft, ProposerContext, ProposerSpec, hookimpl


class NoExtension:
    """Adds no tokens after the MTP head's."""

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
            "mtp", NoExtension, aliases=("native-mtp",), native=True, inline=True, automatic=1
        )
    ]
