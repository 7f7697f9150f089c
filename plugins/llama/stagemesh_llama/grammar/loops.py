"""Makes automata of a grammar's loops, which people write in ways that are slow for llguidance.

Its parser keeps an item for each place where a rule may have begun. A rule that ends in itself,
or a loop within or beside another, may have begun at every character. An automaton has no rules
to begin, so it costs the same after a page as after a word.
"""

from collections.abc import Callable, Iterator
from functools import cache

from stagemesh_llama.grammar.rules import Choice, Node, Ref, Repeat, Scan, Series

Way = tuple[Series, str | None]

_MOST_COPIED = 64
"""A loop is written out wherever it is used. A part with more than these is written only once."""


class Loops:
    def __init__(self, rule: Callable[[str], Node]) -> None:
        self._given = rule
        self._loops: dict[str, int] = {}
        """How many each rule would have copied."""
        self._tails = cache(self._find_tails)
        self.rule = cache(self._rewrite_rule)

    def _rewrite_rule(self, name: str) -> Node:
        self._loops[name] = 0
        node, self._loops[name] = _bounded(*self._rewrite(self._without_tail_calls(name)))
        return node

    def _rewrite(self, node: Node) -> tuple[Node, int]:
        """With the number of loops in it."""
        match node:
            case Ref(name):
                if name not in self._loops:
                    self.rule(name)
                return node, self._loops[name]
            case Series(items):
                parts = [*map(self._rewrite, items)]
                return Series(tuple(part for part, _ in parts)), sum(loops for _, loops in parts)
            case Choice(options):
                parts = [*map(self._rewrite, options)]
                return Choice(tuple(Series((part,)) for part, _ in parts)), sum(n for _, n in parts)
            case Repeat(item, least, most):
                copies = least + 1 if most is None else most
                item, loops = _bounded(*self._rewrite(item), copies)
                if most is not None:
                    return Repeat(item, least, most), loops * copies
                loop = Scan({"": ((Series((item,)), ""), (Series(), None))})
                return Series((Repeat(item, least, least), loop)), loops * copies + 1
            case Scan(states):
                ways = {s: [(self._rewrite(w), to) for w, to in states[s]] for s in states}
                own = {s: tuple((Series((w,)), to) for (w, _), to in ways[s]) for s in ways}
                return Scan(own), 1 + sum(n for each in ways.values() for (_, n), _ in each)
        return node, 0

    def _without_tail_calls(self, name: str) -> Node:
        """The rules that end in each other are the states of one automaton."""
        if name not in self._tails(name):
            return self._given(name)
        cycle = [name, *sorted(s for s in self._tails(name) - {name} if name in self._tails(s))]
        states = {
            state: tuple(
                (way, to) if to is None or to in cycle else (Series((way, Ref(to))), None)
                for way, to in _ways(self._given(state))
            )
            for state in cycle
        }
        ends = any(to is None for ways in states.values() for _, to in ways)
        return Scan(states) if ends else self._given(name)

    def _find_tails(self, name: str) -> set[str]:
        """The rules in which it may end."""
        found, unread = set[str](), [name]
        while unread:
            more = {to for _, to in _ways(self._given(unread.pop())) if to} - found
            found |= more
            unread += more
        return found


def _bounded(node: Node, loops: int, copies: int = 1) -> tuple[Node, int]:
    """`Writer` copies only an automaton that may end where it starts, and this one may not."""
    if loops * copies <= _MOST_COPIED:
        return node, loops
    return Scan({"": ((Series((node,)), None),)}), 0


def _ways(node: Node) -> Iterator[Way]:
    """Each way through it, and apart from that the rule in which it ends."""
    match node:
        case Ref(name):
            yield Series(), name
        case Series((*before, last)):
            yield from ((Series((*before, way)), to) for way, to in _ways(last))
        case Choice(options):
            for option in options:
                yield from _ways(option)
        case Repeat(item, 0, 1):
            yield Series(), None
            yield from _ways(item)
        case _:
            yield Series((node,)), None
