"""A sorted list of integers, kept in pages so that an insertion moves few of them."""

from bisect import bisect_left, insort

_PAGE = 512


class Index:
    def __init__(self) -> None:
        self._pages: list[list[int]] = [[]]
        self._firsts: list[int] = []
        """Of every page but the first."""

    def add(self, entry: int) -> None:
        number = bisect_left(self._firsts, entry)
        page = self._pages[number]
        insort(page, entry)
        if len(page) == 2 * _PAGE:
            self._pages[number : number + 1] = page[:_PAGE], page[_PAGE:]
            self._firsts.insert(number, page[_PAGE])

    def around(self, key: int, count: int) -> tuple[list[int], list[int]]:
        """Up to `count` entries below `key`, and as many above it, each the nearest first."""
        number = bisect_left(self._firsts, key)
        page = self._pages[number]
        at = bisect_left(page, key)
        below, above = page[at - count if at > count else 0 : at], page[at : at + count]
        if len(below) < count and number:
            below[:0] = self._pages[number - 1][len(below) - count :]
        if len(above) < count and number < len(self._firsts):
            above += self._pages[number + 1][: count - len(above)]
        below.reverse()
        return below, above
