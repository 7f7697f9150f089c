"""Decides when a proposer that takes real compute should draft, from where, and how far.

It shares the head's cores with the first stage. Before a frame, its time must be won back by the
tokens that it adds. While the stage waits for the ring, its time is free.
"""

import math
from collections.abc import Callable
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.decoding.acceptance import Source
from stagemesh.decoding.controller import LONG_SHOT
from stagemesh.decoding.costs import Effort
from stagemesh.decoding.draft import shared_length
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.sequence import Sequence
from stagemesh.proposer import Draft

LONGEST = 16
"""Tokens from one turn, and so how long a turn may keep a frame waiting."""

TURN = 128
"""With more than this unread, the proposer reads for a turn between frames, and drafts later."""

HINT, HINT_CHANCE = 7, 0.25
"""How much of another source's draft it is given to check, and how likely that must be."""

PROBING = 0.005
"""The share of the time that a proposer which does not pay may use, to show that it does now."""

HASTE = 1.4
"""How much higher the bar is on a ring, where the rest can be drafted while the frame is away."""

_USUAL = 4  # the width of a window with a draft


class Wish(Struct, frozen=True):
    """See `Ask`."""

    sequence: Sequence
    guessed: list[int]
    limit: int
    floor: float
    hint: list[int]
    unread: int


class Lookahead:
    def __init__(
        self,
        scheduler: Scheduler,
        source: Source,
        unread: Callable[[Sequence, list[int]], int | None],
    ) -> None:
        """`unread` is None for a sequence that the proposer does not serve."""
        self.source = source
        self._scheduler = scheduler
        self._unread = unread
        self._allowance = 0.0
        """Seconds that may be spent on probing."""
        self._probing = False
        self._windows = -1
        """The scheduler's count when it last chose, which tells a new frame from another turn."""

    @cached_property
    def effort(self) -> Effort:
        """Until it has been measured, a tenth of the model's own."""
        return Effort(sum(stage(1) for stage in self._scheduler.costs.stages) / 10)

    def before_frame(self, now: float) -> list[Wish]:
        """What to draft before the next frame is built. Ask again until there is nothing."""
        scheduler = self._scheduler
        if scheduler.ring_is_full:
            return []
        if group := scheduler.next_group():
            return self._for_group([s for s in group if s.behind == 1])
        if not scheduler.flights:
            return []
        # A window that follows others should leave the stage before their outcome comes. If that
        # leaves no time to draft it, the time is better spent on a full draft for the next trip.
        stage, left = scheduler.costs.stages[0](_USUAL), self._left(now)
        if scheduler.costs.trip(_USUAL) - 2 * stage > self.effort(2, 2):
            left -= stage
        return self._in_time(left, self._price(1)[1] / self._mean)

    def when_idle(self, now: float) -> list[Wish]:
        """What to draft when there is no frame to send."""
        return self._in_time(self._left(now), 0) if self._scheduler.flights else []

    @property
    def _mean(self) -> float:
        return min(max(self.source.overall.chance, 0.01), 0.9)

    def _left(self, now: float) -> float:
        """Seconds until a frame should be back."""
        returns = (s.returns[0] for s in self._scheduler.active if s.returns)
        return min(returns, default=now) - now

    def _price(self, size: int) -> tuple[float, float]:
        """The seconds that a token is worth in a group of this size, when drafts are used well,
        and the chance that a drafted token needs to be worth drafting and checking."""
        costs, mean = self._scheduler.costs, self._mean
        groups = min(math.ceil(len(self._scheduler.active) / size), len(costs.stages))

        def cycle(drafted: int) -> float:
            # After a draft that was all right, its last token has yet to be read too.
            read = size * (drafted + mean**drafted) if drafted else 0
            width, drafting = size * (1 + drafted), self.effort(drafted, read)
            slowest = max(costs.stages[0](width) + drafting, costs.pace(width))
            return max(costs.trip(width) + drafting, groups * slowest)

        cycles = {drafted: cycle(drafted) for drafted in (0, 1, 3, 7)}
        worth = min(seconds * (1 - mean) / (1 - mean ** (n + 1)) for n, seconds in cycles.items())
        each = min((cycles[n] - cycles[0]) / n for n in (1, 3))
        return worth / size, each / worth * (HASTE if len(costs.stages) > 1 else 1)

    def _for_group(self, group: list[Sequence]) -> list[Wish]:
        if not group:
            return []
        scheduler, mean = self._scheduler, self._mean
        first_turn, self._windows = (
            self._windows != scheduler.counters.windows,
            scheduler.counters.windows,
        )
        worth, bar = self._price(len(group))
        if probing := bar >= mean:
            self._allowance += first_turn * PROBING * scheduler.costs.trip(len(group))
        wishes, gained = [], 0.0
        for sequence in group:
            if not (found := self._wish(sequence, 1.0, 0.5 if probing else bar / mean, LONGEST)):
                continue
            wish, need = found
            if probing:
                return self._probe(wish) if first_turn else []
            # Reading a long text is an investment. It is made once its lack has cost as much.
            saving = worth * sum(max(need * mean**n - bar, 0) for n in range(1, LONGEST))
            reading = self.effort(0, wish.unread - 1)
            draft = sequence.draft
            draft.regret += saving * first_turn
            if reading > max(draft.regret, saving) or reading > saving * sequence.room:
                continue
            if wish.limit:
                # In a group, each further pass is another turn, which enough of them must want.
                limit = wish.limit if len(group) == 1 else len(wish.hint) + 1
                wishes.append(replace(wish, limit=limit))
                gained += (need * mean - bar) * worth
            elif first_turn:
                return [wish]
        # The bar takes it that the whole group shares each pass.
        unshared = self.effort(1, 1) * (1 - len(wishes) / len(group))
        return self._made(wishes) if gained >= unshared else []

    def _probe(self, wish: Wish) -> list[Wish]:
        if self._allowance < self.effort(1, min(wish.unread, TURN)):
            return []
        self._probing = True
        return self._made(
            [Wish(wish.sequence, wish.guessed, min(wish.limit, 1), 1, [], wish.unread)]
        )

    def _in_time(self, seconds: float, floor: float) -> list[Wish]:
        """Drafts to follow the guesses in flight, and reading, for no longer than this."""
        active, stages = len(self._scheduler.active), len(self._scheduler.costs.stages)
        # Where groups keep every stage busy, a lull is no free time: uneven frames have made it.
        if active > stages and self._price(math.ceil(active / stages))[1] >= self._mean:
            return []
        wishes = []
        steps = round(seconds / self.effort(1, active))
        for sequence in self._scheduler.active:
            chance = sequence.draft.chance_of_guesses()
            if sequence.behind or steps < 1:
                continue
            least = max(floor, LONG_SHOT / self._mean / max(chance, 1e-9))
            if found := self._wish(sequence, 1.0, least, min(steps, LONGEST)):
                wish = found[0]
                if self.effort(0, min(wish.unread, TURN) - 1) <= max(seconds, self.effort(1, 1)):
                    wishes.append(wish)
        return self._made(wishes)

    def _wish(
        self, sequence: Sequence, reach: float, floor: float, most: int
    ) -> tuple[Wish, float] | None:
        """To draft from the first place where the chance of coming there and finding the offer
        wrong or at its end is over `floor`. Returns that chance too."""
        draft, room = sequence.draft, self._scheduler.draft_room(sequence)
        start = draft.covered.get(self.source, 0)
        for at, chance in enumerate([*draft.chances[:room], 0.0][:room]):
            need = reach * (1 - chance)
            if at >= start and need > floor and not draft.has_asked(self.source, at):
                break
            reach *= chance
            if not reach or reach <= floor or draft.offer[at] in sequence.job.ends:
                return None
        else:
            return None
        guessed = draft.guessed + draft.offer[:at]
        if (unread := self._unread(sequence, guessed)) is None:
            return None
        limit, hinted, likely = min(most, room - at), 0, 1.0
        for chance in draft.chances[at : at + min(HINT, limit - 1)]:
            likely *= chance
            hinted += likely >= HINT_CHANCE
        hint = draft.offer[at : at + hinted]
        return Wish(sequence, guessed, limit * (unread <= TURN), floor / reach, hint, unread), need

    def _made(self, wishes: list[Wish]) -> list[Wish]:
        for wish in wishes:
            if wish.limit:
                draft = wish.sequence.draft
                draft.ask(self.source, len(wish.guessed) - len(draft.guessed))
                draft.regret = 0.0
        return wishes

    def observe(self, wishes: list[Wish], drafts: list[Draft], seconds: float) -> None:
        """Learn what a turn took. A hint that was right cost no passes."""
        passes, tokens = 1, 0
        for wish, draft in zip(wishes, drafts, strict=True):
            own = max(len(draft.tokens) - shared_length(wish.hint, draft.tokens), 1)
            left = 0 if wish.limit else self._unread(wish.sequence, wish.guessed) or 0
            passes, tokens = (
                max(passes, own),
                tokens + wish.unread - left + len(wish.hint) + own - 1,
            )
        self.effort.observe(passes, tokens, seconds)
        self._allowance, self._probing = self._allowance - seconds * self._probing, False
