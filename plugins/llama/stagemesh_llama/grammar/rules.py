"""Context-free rules, and how they are written for llguidance.

Its lexer takes the longest match and never goes back, which loses answers wherever free text meets
a marker. So every terminal here is one character or one token, and only schemas have longer ones.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count

import msgspec
from msgspec import Struct


class Ref(Struct, frozen=True):
    name: str


class Series(Struct, frozen=True):
    items: tuple["Node", ...] = ()


class Choice(Struct, frozen=True):
    options: tuple[Series, ...]


class Repeat(Struct, frozen=True):
    item: "Node"
    least: int
    most: int | None


class Scan(Struct, frozen=True):
    """A finite automaton, which starts in its first state."""

    states: Mapping[str, tuple[tuple[Series, str | None], ...]]
    """For each state, what may come and the state that it leads to. None is the way out."""


Node = str | Ref | Series | Choice | Repeat | Scan
"""A string is a terminal, or the name of a rule, as Lark writes it."""

ANY = "/(?s:.)/"
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Mark(Struct, frozen=True):
    """A bracket, a bar or a count: `(`, `)`, `|`, `*`, `+`, `?` or `{M,N}`."""

    text: str


def parse(words: Iterable[Node | Mark]) -> Choice:
    """GBNF, Lark and regular expressions all group and repeat in this way."""
    rest = iter(words)
    options: list[list[Node]] = [[]]
    for word in rest:
        items = options[-1]
        if not isinstance(word, Mark):
            items.append(word)
        elif word.text == ")":
            break
        elif word.text == "(":
            items.append(parse(rest))
        elif word.text == "|":
            options.append([])
        elif items:
            items[-1] = Repeat(items[-1], *_counts(word.text))
    return Choice(tuple(Series(tuple(items)) for items in options))


def _counts(text: str) -> tuple[int, int | None]:
    if text in _COUNTS:
        return _COUNTS[text]
    least, comma, most = text[1:-1].partition(",")
    return int(least or 0), int(most) if most else None if comma else int(least)


def character(text: str) -> str:
    return msgspec.json.encode(text).decode() if text.isprintable() else f"/\\x{{{ord(text):x}}}/"


def refs(node: Node) -> Iterator[str]:
    match node:
        case Ref(name):
            yield name
        case Series(parts) | Choice(parts):
            for part in parts:
                yield from refs(part)
        case Repeat(item):
            yield from refs(item)
        case Scan(states):
            for ways in states.values():
                for way, _ in ways:
                    yield from refs(way)


class Writer:
    """Collects Lark's lines.

    Where one stretch of free text may follow another, an Earley parser keeps an item for each place
    at which the second might have begun. So a rule for free text includes all that comes before it.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = count()
        self._defined: dict[str, str] = {}

    def define(self, body: str) -> str:
        """The name of a rule with this body."""
        if body not in self._defined:
            self._defined[body] = name = self.fresh()
            self.add(name, body)
        return self._defined[body]

    def fresh(self) -> str:
        return f"r{next(self._numbers)}"

    def add(self, name: str, *options: str) -> None:
        self.lines.append(f"{name}: " + " | ".join(option.strip() or '""' for option in options))

    def write(self, root: str, rule: Callable[[str], Node]) -> str:
        """Writes `root` and the rules that it reaches, and returns what stands for it."""
        return _Grammar(self, rule).all_from(root)


class _Grammar:
    def __init__(self, writer: Writer, rule: Callable[[str], Node]) -> None:
        self._writer = writer
        self._rule = rule
        self._names: dict[str, str] = {}
        self._unwritten: list[str] = []
        self._open: dict[str, bool] = {}
        self._recursive: set[str] = set()
        self._entered: list[str] = []

    def all_from(self, root: str) -> str:
        written = self._after("", Ref(root))
        while self._unwritten:
            name = self._unwritten.pop()
            self._writer.add(self._names[name], self._after("", self._rule(name)))
        return written

    def _is_open(self, node: Node) -> bool:
        """Whether it holds free text that can end anywhere, outside any recursive rule."""
        match node:
            case Ref(name) if name in self._entered:
                self._recursive.update(self._entered[self._entered.index(name) :])
            case Ref(name):
                if name not in self._open:
                    self._entered.append(name)
                    found = self._is_open(self._rule(name))
                    self._open[name] = found and name not in self._recursive
                    self._entered.pop()
                return self._open[name]
            case Series(parts) | Choice(parts):
                return any([self._is_open(part) for part in parts])  # noqa: C419 - visits all
            case Repeat(item, _, most):
                return self._is_open(item) or (item == ANY and most is None)
            case Scan(states):
                for name in refs(node):
                    self._is_open(Ref(name))
                return (Series(), None) in next(iter(states.values()))
        return False

    def _after(self, before: str, node: Node) -> str:
        """Lark for `before` and then `node`, with no bar outside brackets."""
        writer = self._writer
        match node:
            case str():
                return f"{before} {node}"
            case Series(items):
                for item in items:
                    before = self._after(before, item)
                return before
            case Choice((only,)):
                return self._after(before, only)
            case Scan(states):
                return self._scan(before, states)
            case _ if not self._is_open(node):
                return f"{before} {self._closed(node)}"
            case Ref(name):
                return self._after(before, self._rule(name))
            case Choice(options):
                before, name = self._named(before), writer.fresh()
                writer.add(name, *[self._after(before, option) for option in options])
                return name
            case Repeat(item, least, most):
                for _ in range(least):
                    before = self._after(before, item)
                for _ in range(1 if most is None else most - least):
                    before, name = self._named(before), writer.fresh()
                    writer.add(name, before, self._after(name if most is None else before, item))
                    before = name
                return before

    def _closed(self, node: Ref | Choice | Repeat) -> str:
        match node:
            case Ref(name):
                if name not in self._names:
                    self._names[name] = self._writer.fresh()
                    self._unwritten.append(name)
                return self._names[name]
            case Choice(options):
                bodies = [self._after("", option).strip() or '""' for option in options]
                return f"({' | '.join(bodies)})"
            case Repeat(item, least, most):
                body = self._after("", item).strip()
                return (
                    f"({body}){{{least},{'' if most is None else most}}}"
                    if body and most != 0
                    else ""
                )

    def _scan(
        self, before: str, states: Mapping[str, tuple[tuple[Series, str | None], ...]]
    ) -> str:
        """Left recursion, which costs an Earley parser nothing. Right recursion is quadratic."""
        names = {state: self._writer.fresh() for state in (*states, None)}
        ways_in: dict[str | None, list[str]] = {state: [] for state in names}
        ways_in[next(iter(states))].append(before)
        for state, ways in states.items():
            for way, target in ways:
                ways_in[target].append(self._after(names[state], way))
        for target, name in names.items():
            self._writer.add(name, *ways_in[target])
        return names[None]

    def _named(self, body: str) -> str:
        body = body.strip()
        return self._writer.define(body) if " " in body else body
