"""What each caller has used, at every node.

A request is counted once, as it ends, by the owner that let it in. Each node writes only its own
counts and they only grow, so copies can be merged in any order and any number of times.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.callers import Caller, Usage
from stagemesh.runtime.wakeup import Wakeup

DAY_SECONDS = 86_400


class Count(Struct, frozen=True):
    """Of one account at one node."""

    name: str
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    day: int = 0
    """Days since 1970, in UTC."""
    tokens_that_day: int = 0

    @property
    def progress(self) -> int:
        return self.requests + self.prompt_tokens + self.completion_tokens

    def tokens_on(self, day: int) -> int:
        """Another node's clock may have passed midnight a little before this one's."""
        return self.tokens_that_day if self.day in (day, day + 1) else 0


Counts = dict[str, dict[str, Count]]
"""By node, and then by account."""


class Tab:
    """A request that has not ended. Each of its choices is a call, and they share this."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.calls = 0
        self.counts = False
        """False while it may yet be refused, or if it only tokenizes."""
        self.waived = False
        self.prompts: list[object] = []
        """Those that have been counted."""
        self.prompt_tokens = 0
        self.completion_tokens = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Book:
    def __init__(self, node: str, clock: Callable[[], float] = time.time) -> None:
        self.node = node
        self.counts: Counts = {node: {}}
        self.tabs: dict[str, dict[object, Tab]] = {}
        """This node's, by account."""
        self.active_elsewhere: dict[str, Mapping[str, int]] = {}
        """By the owners that are connected, and then by account."""
        self.counted = Wakeup()
        """`counts` has changed."""
        self.news = Wakeup()
        """This node's own counts or tabs have."""
        self._clock = clock

    def open(self, caller: Caller, ticket: object) -> Tab:
        tab = self.tabs.setdefault(caller.account, {}).setdefault(ticket, Tab(caller))
        tab.calls += 1
        self.news.notify()
        return tab

    def close(self, caller: Caller, ticket: object) -> None:
        tabs = self.tabs[caller.account]
        tabs[ticket].calls -= 1
        if tabs[ticket].calls:
            return
        if (tab := tabs.pop(ticket)).counts and not tab.waived:
            self._add(tab)
        if not tabs:
            del self.tabs[caller.account]
        self.news.notify()

    def merge(self, counts: Counts) -> None:
        """This node's own too, which others may remember better after a crash."""
        for node, rows in counts.items():
            known = self.counts.setdefault(node, {})
            for account, count in rows.items():
                if account not in known or count.progress > known[account].progress:
                    known[account] = count
                    self.counted.notify()
                    if node == self.node:
                        self.news.notify()

    def active(self, account: str) -> int:
        others = sum(each.get(account, 0) for each in self.active_elsewhere.values())
        return len(self.tabs.get(account, ())) + others

    def tokens_today(self, account: str) -> int:
        """With those of the requests that are under way here."""
        day, counts = self._day(), (rows.get(account) for rows in self.counts.values())
        ended = sum(count.tokens_on(day) for count in counts if count)
        return ended + sum(tab.tokens for tab in self.tabs.get(account, {}).values())

    def seconds_left_today(self) -> int:
        return DAY_SECONDS - int(self._clock()) % DAY_SECONDS

    def usage(self, *, here: bool = False, account: str | None = None) -> list[Usage]:
        """By name. Of every account at every node, unless it is told otherwise."""
        tables = [self.counts[self.node]] if here else list(self.counts.values())
        names = {key: count.name for rows in tables for key, count in rows.items()}
        names |= {key: tab.caller.name for key, tabs in self.tabs.items() for tab in tabs.values()}
        sums: dict[str, Counter[str]] = {}
        day = self._day()
        for key in names if account is None else names.keys() & {account}:
            total = sums.setdefault(names[key], Counter())
            total["active"] += len(self.tabs.get(key, ())) if here else self.active(key)
            for count in (rows[key] for rows in tables if key in rows):
                total.update(
                    requests=count.requests,
                    prompt_tokens=count.prompt_tokens,
                    completion_tokens=count.completion_tokens,
                    tokens_today=count.tokens_on(day),
                )
        return [Usage(name=name, **sums[name]) for name in sorted(sums)]

    def _add(self, tab: Tab) -> None:
        own, caller, day = self.counts[self.node], tab.caller, self._day()
        old = own.get(caller.account, Count(caller.name))
        own[caller.account] = replace(
            old,
            name=caller.name,
            requests=old.requests + 1,
            prompt_tokens=old.prompt_tokens + tab.prompt_tokens,
            completion_tokens=old.completion_tokens + tab.completion_tokens,
            day=day,
            tokens_that_day=old.tokens_on(day) + tab.tokens,
        )
        self.counted.notify()

    def _day(self) -> int:
        return int(self._clock()) // DAY_SECONDS
