"""One caller's text, and a sorted index of the context in which each token came.

A context is the last few dozen tokens packed into one integer, the latest in the highest bits.
Sorted, the contexts that end most like a given one lie next to it, so one binary search finds the
longest matches whatever the text, and an exclusive or says how long each is. Nothing is hashed.
"""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeAlias

Passage: TypeAlias = "array[int]"
"""Tokens that one sequence added in a row."""

Match: TypeAlias = tuple[int, Passage, int]
"""How many tokens match, the passage, and the offset in it of the token that followed them."""

NEIGHBOURS = 5
"""Occurrences that a lookup reads on each side of the context."""

_MIN_WIDTH = 32  # Text that repeats for this many tokens is taken to have been sent again.
_PAGE = 1024  # An insertion moves at most this many entries.
_OFFSET_BITS = 28
_PLACE_BITS = 2 * _OFFSET_BITS
_OFFSET = (1 << _OFFSET_BITS) - 1
_LAST_PLACE = (1 << _PLACE_BITS) - 1


class Memory:
    def __init__(self, vocabulary: int, ngram_max: int) -> None:
        self.width = max(ngram_max, _MIN_WIDTH)
        self._bits = vocabulary.bit_length()
        self._top = self._bits * (self.width - 1)
        self._passages: list[Passage] = []
        # An entry is a context, then a passage's number, then an offset.
        self._pages: list[list[int]] = [[]]
        self._bounds: list[int] = []
        self._entries = 0

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        entry = sys.getsizeof(1 << (self._top + self._bits + _PLACE_BITS)) + 24
        return entry * (self._entries + len(self._passages) + 4)

    def after(self, context: int, tokens: Sequence[int]) -> int:
        """The context once `tokens` have followed it. The empty context is 0."""
        bits, top = self._bits, self._top
        for token in tokens[-self.width :]:
            context = context >> bits | token + 1 << top
        return context

    def matches(self, context: int, shortest: int) -> list[Match]:
        """The occurrences that end most like `context`, if by `shortest` tokens or more."""
        key = context << _PLACE_BITS | _LAST_PLACE
        pages = self._pages
        number = bisect_left(self._bounds, key)
        page = pages[number]
        at = bisect_left(page, key)
        if at < NEIGHBOURS and number:
            page = pages[number - 1][-NEIGHBOURS:] + page[: 2 * NEIGHBOURS]
            at += NEIGHBOURS
        elif at + NEIGHBOURS > len(page) and number + 1 < len(pages):
            at -= len(page) - NEIGHBOURS * 2
            page = page[-2 * NEIGHBOURS :] + pages[number + 1][:NEIGHBOURS]
        bits, width, passages = self._bits, self.width, self._passages
        total = bits * width + _PLACE_BITS
        found = []
        for side in reversed(page[max(at - NEIGHBOURS, 0) : at]), page[at : at + NEIGHBOURS]:
            for entry in side:
                length = (total - (entry ^ key).bit_length()) // bits
                if length < shortest:
                    break
                place = entry & _LAST_PLACE
                passage = passages[place >> _OFFSET_BITS]
                found.append((length if length < width else width, passage, place & _OFFSET))
        return found

    def _start(self) -> tuple[int, Passage]:
        self._passages.append(array("I"))
        return len(self._passages) - 1, self._passages[-1]

    def _seek(self, context: int) -> tuple[int, int]:
        """The page and the index in it just after every occurrence of `context`."""
        key = context << _PLACE_BITS | _LAST_PLACE
        number = bisect_left(self._bounds, key)
        return number, bisect_left(self._pages[number], key)


class Writer:
    """Adds one sequence to a memory, leaving out what an earlier sequence has put there."""

    def __init__(self, memory: Memory) -> None:
        self.context = 0
        self.length = 0
        self.tail: Passage = array("I")
        """The passage that it is adding to. Empty while it retraces an older one."""
        self._memory = memory
        self._own: set[int] = set()
        self._number = 0
        self._retraced: Passage = array("I")
        self._offset = 0

    def write(self, tokens: Passage) -> None:
        done = 0
        while done < len(tokens):
            known = agreement(self._retraced, self._offset, tokens, done)
            self._offset += known
            self.context = self._memory.after(self.context, tokens[done : done + known])
            done = self._add(tokens, done + known)
        self.length += len(tokens)

    def _add(self, tokens: Passage, start: int) -> int:
        """Index tokens up to one that another sequence had in the same context, and say which."""
        memory = self._memory
        pages, bits, top = memory._pages, memory._bits, memory._top
        for index in range(start, len(tokens)):
            token, context = tokens[index], self.context
            number, at = memory._seek(context)
            page = pages[number]
            if at and page[at - 1] >> _PLACE_BITS == context and self._rejoin(page, at, token):
                return index
            if not self.tail:
                self._number, self.tail = memory._start()
                self._own.add(self._number)
                self._retraced = array("I")
            entry = context << _PLACE_BITS | self._number << _OFFSET_BITS | len(self.tail)
            page.insert(bisect_left(page, entry, 0, at), entry)
            if len(page) > _PAGE:
                pages[number : number + 1] = page[: _PAGE // 2], page[_PAGE // 2 :]
                memory._bounds.insert(number, page[_PAGE // 2])
            memory._entries += 1
            self.tail.append(token)
            self.context = context >> bits | token + 1 << top
        return len(tokens)

    def _rejoin(self, page: list[int], at: int, token: int) -> bool:
        for entry in reversed(page[max(at - NEIGHBOURS, 0) : at]):
            number, offset = entry >> _OFFSET_BITS & _OFFSET, entry & _OFFSET
            if number not in self._own and entry >> _PLACE_BITS == self.context:
                passage = self._memory._passages[number]
                if passage[offset] == token:
                    self._retraced, self._offset, self.tail = passage, offset, array("I")
                    return True
        return False


def agreement(one: Passage, start: int, other: Passage, other_start: int) -> int:
    """For how many tokens two passages agree, from these offsets."""
    most = min(len(one) - start, len(other) - other_start)
    agreed = 0
    while agreed < most:
        step = min(most - agreed, 64)
        ours = one[start + agreed : start + agreed + step]
        theirs = other[other_start + agreed : other_start + agreed + step]
        if ours != theirs:
            differing = int.from_bytes(ours) ^ int.from_bytes(theirs)
            return agreed + step - 1 - (differing.bit_length() - 1) // (8 * ours.itemsize)
        agreed += step
    return agreed
