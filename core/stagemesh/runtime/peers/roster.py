"""Who is a member, and what the owners have stated, as a pure function of the signed records.

Records are only ever added, and their order does not matter, so nodes that have the same ones
agree. A grant has to survive every removal: none can undo another.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from stagemesh.callers import Limits, Role
from stagemesh.runtime.peers.grants import (
    Bundle,
    Grant,
    Invitation,
    Joined,
    Record,
    Removal,
    Statement,
    grant_id,
)


class Bar(StrEnum):
    """Why a grant admits nobody."""

    REMOVED = "removed"
    VOID = "void"
    EXPIRED = "expired"
    USED = "used"
    UNKNOWN = "unknown"
    UNSEEN = "unseen"
    FULL = "full"
    ROLE = "role"


class Standing(Struct, frozen=True, kw_only=True):
    node: str
    name: str
    """The node's own choice, so it is neither unique nor to be trusted."""
    role: Role
    limits: Limits
    listed: bool = False


class Fact(Struct, frozen=True):
    body: bytes
    author: str
    at: float
    orphaned: bool
    """Its author has been removed since."""


class Roster:
    """It never changes. All that it is given has had its signatures checked."""

    def __init__(
        self, founding: Invitation, grants: Iterable[Grant] = (), records: Iterable[Record] = ()
    ) -> None:
        self.founding = founding
        self.grants = {grant.id: grant for grant in grants}
        self.records = {record.id: record for record in records}
        self.joins: dict[bytes, list[Record]] = {}
        """By grant, the oldest first."""
        self.names: dict[bytes, str] = {}
        self._known = dict(self.grants)
        """With the members of an older release, whose grants nobody has seen yet."""
        for record in sorted(self.records.values(), key=lambda each: (each.entry.at, each.id)):
            if isinstance(says := record.entry.says, Joined):
                self.joins.setdefault(says.grant, []).append(record)
                self.names[says.grant] = says.name or self.names.get(says.grant, "")
                if says.grant == grant_id(founding, says.node):
                    self._known.setdefault(says.grant, Grant(says.node, founding))
        self._seen = self._admitted(())
        self.removals = {
            key: record.entry.says
            for key, record in self.records.items()
            if isinstance(record.entry.says, Removal) and record.entry.author in self._seen
        }
        self.removed = {each.node for each in self.removals.values() if each.node}
        self._facts: dict[str, Mapping[str, Fact]] = {}

    def _admitted(self, but: Collection[bytes]) -> set[bytes]:
        """Built up from the founding invitation, so that no grant can vouch for itself."""
        found: set[bytes] = set()
        while more := {
            key
            for key, grant in self._known.items()
            if key not in found and key not in but
            if not grant.offer.issuer or grant.offer.issuer in found
            if not grant.offer.terms.counted
            or any(join.entry.author in found for join in self.joins.get(key, ()))
        }:
            found |= more
        return found

    @cached_property
    def _users(self) -> dict[bytes, list[bytes]]:
        """The grants under each invitation that has a number of uses, the first to join first."""
        users = defaultdict[bytes, list[tuple[float, bytes]]](list)
        for key in self._seen:
            if (grant := self._known[key]).offer.terms.uses:
                others = (each.entry for each in self.joins[key] if each.entry.author != key)
                first = next(each.at for each in others if each.author in self._seen)
                users[grant.invitation.id].append((first, key))
        return {key: [grant for _, grant in sorted(found)] for key, found in users.items()}

    @cached_property
    def _within_uses(self) -> set[bytes]:
        """Owners that could not hear each other may have let too many in. The last must go."""
        late = (each[self._known[each[0]].offer.terms.uses :] for each in self._users.values())
        surplus = {key for keys in late for key in keys}
        return self._admitted(surplus) if surplus else self._seen

    def _survives(self, grant: Grant, key: bytes) -> bool:
        removal = self.removals[key]
        while grant.node != removal.node:
            if grant.id in removal.kept:
                return True
            if removal.voids is not None:
                return grant.invitation.id not in removal.voids
            # Two owners may each have removed the same node, and then either removal will do.
            known = (self.removals.get(each) for each in grant.offer.after)
            again = removal.node and any(each and each.node == removal.node for each in known)
            if not (key in grant.offer.after or again) or grant.offer.issuer not in self._known:
                break
            grant = self._known[grant.offer.issuer]
        return False

    def bar(self, grant: Grant) -> Bar | None:
        """`UNSEEN` means that an owner may yet let it in."""
        offer = grant.offer
        if grant.node in self.removed:
            return Bar.REMOVED
        if offer.issuer and offer.issuer not in self._seen:
            return Bar.UNKNOWN
        if not all(self._survives(grant, key) for key in self.removals):
            return Bar.VOID
        if grant.id in self._within_uses:
            return None
        if offer.issuer and offer.issuer not in self._within_uses:
            return Bar.VOID
        if offer.terms.uses and len(self._users.get(grant.invitation.id, ())) >= offer.terms.uses:
            return Bar.USED
        return Bar.UNSEEN

    @cached_property
    def good(self) -> dict[bytes, Grant]:
        return {key: grant for key, grant in self._known.items() if not self.bar(grant)}

    @cached_property
    def members(self) -> dict[str, Grant]:
        """By node. One that has been invited again has its latest grant."""
        ordered = sorted(self.good.values(), key=lambda grant: (grant.offer.at, grant.id))
        return {grant.node.hex(): grant for grant in ordered}

    @cached_property
    def outcasts(self) -> set[str]:
        """Nodes that are known, and are not members."""
        nodes = self.removed | {grant.node for grant in self._known.values()}
        return {node.hex() for node in nodes} - self.members.keys()

    def stands(self, record: Record) -> bool:
        """Its author is a member, or signed it before anyone who removed that author did so."""
        author = record.entry.author
        return author in self._within_uses and all(
            record.id in removal.records or self._survives(self._known[author], key)
            for key, removal in self.removals.items()
        )

    def facts(self, kind: str) -> Mapping[str, Fact]:
        """By subject."""
        if kind not in self._facts:
            found, withdrawn = {}, set()
            for record in sorted(self.records.values(), key=lambda each: (each.entry.at, each.id)):
                author, says = record.entry.author, record.entry.says
                if not isinstance(says, Statement) or says.kind != kind or author not in self._seen:
                    continue
                if says.body is None:
                    withdrawn.add(says.subject)
                elif self.stands(record):
                    node, gone = self._known[author].node.hex(), author not in self.good
                    found[says.subject] = Fact(says.body, node, record.entry.at, gone)
            self._facts[kind] = {key: fact for key, fact in found.items() if key not in withdrawn}
        return self._facts[kind]

    def removal_of(self, node: bytes | None) -> Removal:
        """An owner may have seen any invitation, and another member only the one that it used."""
        held = [grant for grant in self._known.values() if grant.node == node]
        every = node is None or any(grant.role is Role.OWNER for grant in held)
        voids = None if every else tuple(grant.invitation.id for grant in held)
        kept = frozenset(
            key
            for key, grant in self.good.items()
            if grant.node != node and (voids is None or grant.invitation.id in voids)
        )
        records = frozenset(
            key
            for key, record in self.records.items()
            if every and record.entry.author not in kept and self.stands(record)
        )
        return Removal(node, voids, kept, records)

    def shown_to(self, role: Role, node: bytes) -> Bundle:
        """What a node needs to tell whom it may talk to. Only owners are shown it all."""
        if role is Role.OWNER:
            return Bundle(tuple(self.grants.values()), tuple(self.records.values()))
        met = (Role.OWNER, Role.WORKER) if role is Role.WORKER else (Role.OWNER,)
        grants = [each for each in self._known.values() if each.role in met or each.node == node]
        joins = (join for grant in grants for join in self.joins.get(grant.id, ()))
        return Bundle(
            tuple(grant for grant in grants if grant.id in self.grants),
            (*joins, *(self.records[key] for key in self.removals)),
        )

    def plus(self, grants: Iterable[Grant] = (), records: Iterable[Record] = ()) -> "Roster":
        """Itself, if there is nothing new."""
        grants = [grant for grant in grants if grant.id not in self.grants]
        records = [record for record in records if record.id not in self.records]
        if not grants and not records:
            return self
        return Roster(
            self.founding, (*self.grants.values(), *grants), (*self.records.values(), *records)
        )

    def at(self, now: float) -> "Roster":
        """Without the grants that have ended, of which nothing need be remembered."""
        ended = {key for key, grant in self.grants.items() if has_ended(grant, now)}
        if not ended:
            return self
        joins = {join.id for key in ended for join in self.joins.get(key, ())}
        return Roster(
            self.founding,
            (grant for key, grant in self.grants.items() if key not in ended),
            (record for key, record in self.records.items() if key not in joins),
        )


def has_ended(grant: Grant, now: float) -> bool:
    ends = grant.offer.terms.ends
    return ends is not None and now >= ends
