"""Counts what JSON holds before it is parsed, which takes time and memory for each value."""

import re
from itertools import accumulate

from stagemesh.errors import RequestError
from stagemesh.turns import take_turn

MAX_NESTING = 64
"""Parsers recurse, and llama.cpp's would overflow the stack."""
MAX_CONTAINERS = 200_000
MAX_STRINGS = 400_000
MAX_VALUES = 1_200_000
VALUE_BYTES, CONTAINER_BYTES = 32, 192

_PIECE = 64 << 10
_SHORT = 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'{}[],"'))
_DEPTHS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")
_WIDE = re.compile(rb"\\u0?[1-9a-fA-F]")


def _is_encoded(text: bytes) -> bool:
    """Some writers of JSON escape `/`, `+` or `=`. One wide character would widen all the rest."""
    return text.isascii() and b" " not in text and not (b"\\" in text and _WIDE.search(text))


class Shape:
    def __init__(self) -> None:
        self.values = 0
        self._depth = self._brackets = self._quotes = 0
        self._escape = b""
        self._encoded = 0
        self._open: int | None = 0
        """The length of the string that has yet to end, while it may be a file."""

    @property
    def encoded(self) -> int:
        """Its bytes that may be files in base64. Those are parsed quickly, and do not grow."""
        return self._encoded + (self._open or 0)

    @property
    def weight(self) -> int:
        """About how many bytes its objects will take, beside their text."""
        return VALUE_BYTES * self.values + CONTAINER_BYTES * (self._brackets // 2)

    async def read(self, json: bytes, what: str, param: str | None = None) -> None:
        """Take more of the text, and refuse it as soon as it is past a limit."""
        for start in range(0, len(json), _PIECE):
            await take_turn(len(piece := json[start : start + _PIECE]))
            if excess := self._count(piece):
                raise RequestError(f"{what} {excess}.", code="limit_exceeded", param=param)

    async def read_another(self, json: bytes, what: str, param: str) -> None:
        """A text of its own, which counts towards the same limits. The last may have been cut."""
        self._depth, self._quotes, self._escape = 0, self._quotes + self._quotes % 2, b""
        await self.read(json, what, param)

    def _count_encoded(self, first: bytes, *others: bytes) -> None:
        """Takes a piece's stretches between quotes."""
        goes_on = self._open is not None and _is_encoded(first)
        self._open = (self._open or 0) + len(first) if goes_on else None
        if others:
            whole = [each for each in others[:-1] if len(each) > _SHORT and _is_encoded(each)]
            self._encoded = self.encoded + sum(map(len, whole))
            self._open = len(others[-1]) if _is_encoded(others[-1]) else None

    def _count(self, piece: bytes) -> str:
        text = (self._escape + piece).replace(b"\\\\", b"")
        self._escape = b"\\" * text.endswith(b"\\")
        text = text.replace(b'\\"', b"")
        self._count_encoded(*text.split(b'"'))
        parts = text.translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(parts[self._quotes % 2 :: 2])
        steps = memoryview(structure.translate(_DEPTHS, b",")).cast("b")
        depths = list(accumulate(steps, initial=self._depth))
        self._depth = depths[-1]
        self._quotes += len(parts) - 1
        self._brackets += len(steps)
        self.values += len(structure) - len(steps)
        if max(depths) > MAX_NESTING:
            return f"is nested more than {MAX_NESTING} levels deep"
        for count, limit, what in (
            (self._brackets // 2, MAX_CONTAINERS, "arrays and objects"),
            (self._quotes // 2, MAX_STRINGS, "strings"),
            (self.values, MAX_VALUES, "values"),
        ):
            if count > limit:
                return f"has more than {limit:,} {what}"
        return ""
