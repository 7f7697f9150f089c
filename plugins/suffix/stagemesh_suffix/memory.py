"""One caller's text, and the context in which each of its tokens came.

A context is the last few dozen tokens packed into one integer, the latest in the highest bits.
Sorted, the contexts that end most like a given one lie next to it, so one binary search finds the
longest matches whatever the text, and an exclusive or says how long each is. Nothing is hashed.
"""

import sys
from collections.abc import Container, Sequence

from stagemesh_suffix.index import Index

Passage = list[int]
"""Tokens that one sequence added in a row."""

Match = tuple[int, Passage, int]
"""How many tokens match, the passage, and the offset in it of the token that followed them."""

NEIGHBOURS = 4
"""Occurrences that a lookup reads on each side of the context."""

_MIN_WIDTH = 32  # Text that repeats for this many tokens is taken to have been sent again.
_OFFSET_BITS = 28
_OFFSET = (1 << _OFFSET_BITS) - 1
_PLACE_BITS = 2 * _OFFSET_BITS
_PLACE = (1 << _PLACE_BITS) - 1
_BYTES_BESIDE_AN_ENTRY = 56  # The token, two list cells and the allocator's rounding.
_BYTES_WHEN_EMPTY = 1000  # Its objects, and its caller's name and place.
_BYTES_BESIDE_A_PASSAGE = 96


class Tally:
    """About how many bytes some memories take."""

    size = 0


class Memory:
    def __init__(self, vocabulary: int, ngram_max: int) -> None:
        self.size = 0
        """About how many bytes it takes."""
        self._tally = Tally()
        self._grow(_BYTES_WHEN_EMPTY)
        self._width = max(ngram_max, _MIN_WIDTH)
        self._bits = vocabulary.bit_length()
        self._latest = self._bits * (self._width - 1)
        self._entry_bits = self._bits * self._width + _PLACE_BITS
        self._entry_bytes = sys.getsizeof(1 << self._entry_bits) + _BYTES_BESIDE_AN_ENTRY
        self._passages: list[Passage] = []
        self._index = Index()
        """An entry is a context, then a passage's number, then an offset."""

    def count_in(self, tally: Tally) -> None:
        """In place of the one that it has counted in so far."""
        self._tally.size -= self.size
        self._tally = tally
        tally.size += self.size

    def after(self, context: int, tokens: Sequence[int]) -> int:
        """The context once `tokens` have followed it. The empty context is 0."""
        bits, latest = self._bits, self._latest
        for token in tokens[-self._width :]:
            context = context >> bits | token + 1 << latest
        return context

    def matches(self, context: int, shortest: int, longest: int) -> list[Match]:
        """The occurrences that end most like `context`. Of equals, the latest are preferred."""
        key = context << _PLACE_BITS | _PLACE
        found = []
        for side in self._index.around(key, NEIGHBOURS):
            for entry in side:
                length = (self._entry_bits - (entry ^ key).bit_length()) // self._bits
                if length > longest:
                    length = longest
                if length < shortest:
                    break
                place = entry & _PLACE
                found.append((length, self._passages[place >> _OFFSET_BITS], place & _OFFSET))
        return found

    def find(self, context: int, token: int, own: Container[int]) -> tuple[Passage, int] | None:
        """Where `token` followed this very context, in a passage whose number is not in `own`."""
        for entry in self._index.around(context << _PLACE_BITS | _PLACE, NEIGHBOURS)[0]:
            if entry >> _PLACE_BITS != context:
                break
            number, offset = entry >> _OFFSET_BITS & _OFFSET, entry & _OFFSET
            if number not in own and self._passages[number][offset] == token:
                return self._passages[number], offset
        return None

    def open(self, passage: Passage) -> int:
        self._passages.append(passage)
        self._grow(_BYTES_BESIDE_A_PASSAGE)
        return len(self._passages) - 1

    def append(self, number: int, context: int, token: int) -> None:
        passage = self._passages[number]
        self._index.add(context << _PLACE_BITS | number << _OFFSET_BITS | len(passage))
        passage.append(token)
        self._grow(self._entry_bytes)

    def holds_more_than(self, passages: int) -> bool:
        return len(self._passages) > passages

    def _grow(self, size: int) -> None:
        self.size += size
        self._tally.size += size


class Writer:
    """Adds one sequence to a memory, leaving out what another sequence has put there."""

    def __init__(self, memory: Memory) -> None:
        self.context = 0
        self.tail: Passage = []
        """The passage that it is adding to. Empty while it retraces an older one."""
        self._memory = memory
        self._number = 0
        self._own: set[int] = set()
        self._retraced: Passage = []
        self._offset = 0

    def write(self, tokens: list[int]) -> None:
        memory = self._memory
        if self._retraced[self._offset : self._offset + len(tokens)] == tokens:
            self._offset += len(tokens)
            self.context = memory.after(self.context, tokens)
            return
        for token in tokens:
            if self._offset < len(self._retraced) and self._retraced[self._offset] == token:
                self._offset += 1
            elif memory.holds_more_than(len(self._own)) and (
                known := memory.find(self.context, token, self._own)
            ):
                self._retraced, self._offset, self.tail = known[0], known[1] + 1, []
            else:
                if not self.tail:
                    self._number, self._retraced = memory.open(self.tail), []
                    self._own.add(self._number)
                memory.append(self._number, self.context, token)
            self.context = memory.after(self.context, (token,))
