"""The two rules by which callers share anything: who goes next, and who is refused."""

HALF_LIFE = 2.0
"""Work counts for half once this many more seconds of work have been done, for anybody."""

_FORGOTTEN = 1e-5


class RecentWork:
    """The seconds of work that each caller has had lately. Whoever has had least goes next.

    Since it fades, nobody saves up a claim by staying away, or pays for long for a busy hour.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def __getitem__(self, caller: str) -> float:
        return self.seconds.get(caller, 0.0)

    def add(self, caller: str, seconds: float) -> None:
        kept, own = 0.5 ** (seconds / HALF_LIFE), self[caller]
        self.seconds = {c: had * kept for c, had in self.seconds.items() if had > _FORGOTTEN}
        self.seconds[caller] = own * kept + seconds


def has_room(own: int, total: int, limit: int, reserve: int) -> bool:
    """Whether a caller may come to hold `own` of something, which makes `total` for all callers.

    One caller may fill the limit. Past it lies a reserve, of which each may have half of what the
    others have left. So it is a flood that is refused, and nothing that was let in is thrown out.
    """
    return total <= limit or own <= limit + reserve - total + 1
