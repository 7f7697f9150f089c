"""The callers' memories, within a budget.

A request that may share nothing comes as a caller of its own, and never again. So callers who have
come only once are kept apart, and however many there are, they push out few who have returned.
"""

from collections import OrderedDict

from stagemesh_suffix.memory import Memory, Tally

_NEWCOMERS_SHARE = 0.25  # They may keep this much, or none of them would last until it returned.


class _Shelf:
    def __init__(self) -> None:
        self.tally = Tally()
        self.memories: OrderedDict[str, Memory] = OrderedDict()
        """By caller, the least recent first."""

    def put(self, caller: str, memory: Memory) -> Memory:
        self.memories[caller] = memory
        memory.count_in(self.tally)
        return memory

    def drop_oldest(self) -> None:
        """A sequence that still runs keeps it, and may add to it."""
        self.memories.popitem(last=False)[1].count_in(Tally())


class Callers:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._new = _Shelf()
        self._returned = _Shelf()

    def recall(self, caller: str, empty: Memory) -> Memory:
        new, returned = self._new, self._returned
        if known := new.memories.pop(caller, None) or returned.memories.pop(caller, None):
            returned.put(caller, known)
        while new.tally.size + returned.tally.size > self._budget:
            crowded = new.tally.size > self._budget * _NEWCOMERS_SHARE
            (new if crowded else returned).drop_oldest()
        return returned.memories.get(caller) or (returned if known else new).put(caller, empty)
