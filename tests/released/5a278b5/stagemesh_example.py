"""Guesses that a pair of tokens will be followed by whatever followed it last."""

from collections.abc import Sequence

from stagemesh import Draft, ProposerContext, ProposerSpec, hookimpl


class PairDrafter:
    def __init__(self) -> None:
        self.pair = (-1, -1)
        self.followers: dict[tuple[int, int], int] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.followers[self.pair] = token
            self.pair = (self.pair[1], token)

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        first, second = (*self.pair, *guessed)[-2:]
        tokens: list[int] = []
        while len(tokens) < limit and (first, second) in self.followers:
            first, second = second, self.followers[first, second]
            tokens.append(second)
        return Draft(tokens)


class PairProposer:
    def __init__(self, context: ProposerContext) -> None:
        pass

    def open(self, caller: str) -> PairDrafter:
        return PairDrafter()


@hookimpl
def stagemesh_proposers() -> list[ProposerSpec]:
    return [ProposerSpec("example", PairProposer, inline=True)]
