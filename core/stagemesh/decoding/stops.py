"""Cuts a text that comes in pieces at the first of some stop strings."""

from bisect import bisect_left
from collections.abc import Iterable

from msgspec import Struct

from stagemesh.requests import Logprob


class Piece(Struct):
    token: int
    text: str
    """The characters that this token completed."""
    drafted: bool
    logprob: Logprob | None


class Stops:
    """Pieces wait here for as long as their text could be the start of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.strings = sorted(set(stops) - {""})
        self.met: str | None = None
        self._held: list[Piece] = []
        self._tail = ""
        """The end of the held text, from where a stop string may have begun."""

    def add(self, piece: Piece) -> None:
        self._held.append(piece)
        if not self.strings:
            return
        tail = self._tail + piece.text
        if found := [(tail.index(stop), stop) for stop in self.strings if stop in tail]:
            start, self.met = min(found)
            self._cut(len(tail) - start)
            tail = ""
        while tail and not self._starts_a_stop(tail):
            tail = tail[1:]
        self._tail = tail

    def release(self, *, final: bool) -> list[Piece]:
        """The pieces that can be no part of a stop string or, if the text ends here, all."""
        if final:
            self._tail = ""
        count, doubtful = len(self._held), len(self._tail)
        while doubtful > 0:
            count -= 1
            doubtful -= len(self._held[count].text)
        pieces, self._held = self._held[:count], self._held[count:]
        return pieces

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)

    def _cut(self, characters: int) -> None:
        while characters:
            last = self._held[-1]
            if len(last.text) > characters:
                last.text = last.text[:-characters]
                return
            characters -= len(self._held.pop().text)
