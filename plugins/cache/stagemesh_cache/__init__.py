"""The `cache` proposer: what most often followed the last few tokens, within one request."""

from collections.abc import Sequence

from stagemesh import Draft, NgramBounds, ProposerContext, ProposerSpec, hookimpl

_HOPELESS = 0.02  # A draft ends once its chance of being right this far is lower.


class Followers:
    """What has followed one n-gram. The leader is kept up to date, so a lookup counts nothing."""

    __slots__ = ("counts", "leader", "total")

    def __init__(self, token: int) -> None:
        self.counts = {token: 1}
        self.leader = token
        self.total = 1

    def add(self, token: int) -> None:
        self.total += 1
        self.counts[token] = count = self.counts.get(token, 0) + 1
        if count >= self.counts[self.leader]:
            self.leader = token


class CacheDrafter:
    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(longest, shortest - 1, -1)
        self._longest = longest
        self._recent: tuple[int, ...] = ()
        # Most n-grams come once, and a bare token takes a fraction of the memory.
        self._followers: dict[tuple[int, ...], Followers | int] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        recent, table = self._recent, self._followers
        for token in tokens:
            for length in self._lengths:
                if length > len(recent):
                    continue
                ngram = recent[-length:]
                seen = table.get(ngram)
                if seen is None:
                    table[ngram] = token
                    continue
                if isinstance(seen, int):
                    seen = table[ngram] = Followers(seen)
                seen.add(token)
            recent = (*recent, token)[-self._longest :]
        self._recent = recent

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        recent = (*self._recent, *guessed[-self._longest :])[-self._longest :]
        tokens: list[int] = []
        chances: list[float] = []
        so_far = 1.0
        while len(tokens) < limit and so_far > _HOPELESS and (guess := self._guess(recent)):
            token, chance = guess
            tokens.append(token)
            chances.append(chance)
            so_far *= chance
            recent = (*recent, token)[-self._longest :]
        return Draft(tokens, chances)

    def _guess(self, recent: tuple[int, ...]) -> tuple[int, float] | None:
        for length in self._lengths:
            ngram = recent[-length:]
            seen = self._followers.get(ngram)
            if seen is not None:
                # Room for a follower not yet seen, which a shorter n-gram leaves more of.
                unseen = 2 / len(ngram) ** 1.5
                if isinstance(seen, int):
                    return seen, 1 / (1 + unseen)
                return seen.leader, seen.counts[seen.leader] / (seen.total + unseen)
        return None


class CacheProposer:
    def __init__(self, context: ProposerContext) -> None:
        self._context = context

    def open(self, caller: str) -> CacheDrafter:
        return CacheDrafter(self._context.ngram_min, self._context.ngram_max)


@hookimpl
def stagemesh_proposers() -> list[ProposerSpec]:
    bounds = NgramBounds(lowest=1, highest=4, default_min=2, default_max=4)
    return [
        ProposerSpec(
            "cache", CacheProposer, aliases=("ngram-cache",), ngram=bounds, inline=True, automatic=1
        )
    ]
