"""Prefixes that every stage holds, whether in a slot or saved, and where a prompt may branch."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

MOST_SAVED = 256
"""Saved prefixes that a head keeps track of."""

WORTH_A_COPY = 8
"""Fewer tokens than this are computed, not copied, saved, checkpointed or waited for."""

CHECKPOINT_MARGIN = 8
"""A checkpoint is saved this far before a prompt's end, since templates rewrite the very end."""


@dataclass(eq=False, kw_only=True)
class Prefix:
    caller: str | None = None
    """None if nobody may reuse it."""
    tokens: Sequence[int] = ()
    confirmed: int = 0
    """How many of `tokens` the last stage is known to hold."""
    messages: int = 0
    """Where its prompt's messages end. Tokens that begin with all these are its next turn."""
    floor: float = 0
    """The earliest position that a window may start at without a checkpoint."""
    checkpoints: dict[int, int] = field(default_factory=dict)
    """Their positions, by number."""
    branches: set[int] = field(default_factory=set)
    """Positions at which other conversations are likely to part from it."""

    def common(self, caller: str | None, tokens: Sequence[int], most: int) -> int:
        """How many tokens the two begin with, up to `most`. Callers have none in common."""
        if tokens is self.tokens:  # a paused sequence finds its own slot, even with no caller
            return min(most, len(tokens))
        if caller is None or caller != self.caller:
            return 0
        low, high = 0, min(most, len(self.tokens), len(tokens))
        while low < high:
            middle = (low + high + 1) // 2
            same = self.tokens[low:middle] == tokens[low:middle]
            low, high = (middle, high) if same else (low, middle - 1)
        return low

    def shared(self, caller: str | None, tokens: Sequence[int]) -> int:
        """How many of these tokens it holds. The last is left, to give an output."""
        return self.common(caller, tokens, min(self.confirmed, len(tokens) - 1))

    def start_for(self, shared: int) -> int:
        """The latest position, up to `shared`, that every stage can go back to."""
        return shared if shared >= self.floor else self.checkpoint_for(shared)

    def checkpoint_for(self, shared: int) -> int:
        return max((at for at in self.checkpoints.values() if at <= shared), default=0)

    def copy(self, end: int, floor: float) -> "Prefix":
        return Prefix(
            caller=self.caller,
            tokens=self.tokens[:end],
            confirmed=end,
            messages=min(self.messages, end),
            floor=floor,
            checkpoints={n: at for n, at in sorted(self.checkpoints.items()) if at <= end},
            branches={at for at in self.branches if at <= end},
        )


def key_of(*parts: object) -> str:
    """The name under which every stage keeps its part of a saved prefix."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


class Saved:
    """The head's index of saved prefixes. Any stage may have lost any of them.

    Each has a note, which the head's own stage keeps beside its part, for the next index.
    """

    def __init__(self, notes: Mapping[str, bytes]) -> None:
        self.prefixes: dict[str, Prefix] = {}
        """By key, the longest unused first."""
        self.notes: dict[str, bytes] = {}
        """Of those that the next frame saves."""
        self.dropped: list[str] = []
        """What the next frame tells the stages to forget."""
        for key, note in list(notes.items())[-MOST_SAVED:]:
            with suppress(msgspec.DecodeError):
                self.prefixes[key] = msgspec.msgpack.decode(note, type=Prefix)

    def add(self, prefix: Prefix) -> str | None:
        """Its key, unless it is saved already. It replaces its conversation's earlier turns."""
        key = key_of(prefix.caller, prefix.tokens, prefix.checkpoints)
        if key in self.prefixes:
            return None
        earlier = [
            other
            for other, old in self.prefixes.items()
            if old.common(prefix.caller, prefix.tokens, old.messages) == old.messages > 0
        ]
        self._drop(earlier or list(self.prefixes)[: -MOST_SAVED + 1])
        self.dropped = [other for other in self.dropped if other != key]
        self.prefixes[key], self.notes[key] = prefix, msgspec.msgpack.encode(prefix)
        return key

    def use(self, key: str | None) -> None:
        if key in self.prefixes:
            self.prefixes[key] = self.prefixes.pop(key)

    def forget(self, key: str | None) -> None:
        self.prefixes.pop(key or "", None)

    def _drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            del self.prefixes[key]
            self.dropped.append(key)


def message_ends(prompt: Sequence[int], ends: Set[int]) -> list[int]:
    """A template closes each message with a token that would end an answer."""
    return [at for at, token in enumerate(prompt[:-1], 1) if token in ends]


def spare_checkpoint(prefix: Prefix, numbers: int) -> int:
    """A free number, or the oldest turn's. The first branch, the system prompt, is never spare."""
    first = min(prefix.branches & set(prefix.checkpoints.values()), default=None)

    def worth(number: int) -> tuple[bool, float]:
        at = prefix.checkpoints.get(number, -1)
        return at in prefix.branches, math.inf if at == first else at

    return min(range(numbers), key=worth)
