"""Checking what another node says of the mesh's members, and deciding how much of it to keep."""

from collections.abc import Collection, Iterable

from stagemesh.errors import LinkError
from stagemesh.runtime.peers.grants import Bundle, Grant, Joined, Record, grant_id
from stagemesh.runtime.peers.roster import Roster, has_ended


def merged(
    roster: Roster,
    bundle: Bundle,
    now: float,
    *,
    vouched: bool,
    wanted: Collection[Grant] = (),
    expected: Collection[bytes] = (),
) -> Roster:
    """`roster` with what holds of `bundle`. Raises `LinkError` if a signature is false.

    A removed owner can still sign, with any date. So its records are taken only if an owner has
    `vouched` for them, having had them before it knew. From anyone else, a record is taken only if
    it stands, and a grant only if it is `wanted` or a record needs it. The `expected` records are
    taken first, since they may show that others do not stand.
    """
    offered = [each for each in (*wanted, *bundle.grants) if not has_ended(each, now)]
    grants = _genuine(roster, offered)
    known = roster.grants | grants
    records = []
    for record in {each.id: each for each in bundle.records}.values():
        entry = record.entry
        if record.id in roster.records or entry.author not in known:
            continue
        if not record.is_genuine(known[entry.author]):
            raise LinkError("a record is not signed by an owner")
        if not isinstance(says := entry.says, Joined) or (
            says.grant in known or says.grant == grant_id(roster.founding, says.node)
        ):
            records.append(record)
    if not vouched and records:
        first = [r for r in records if r.id in expected or isinstance(r.entry.says, Joined)]
        judge = roster.plus(grants.values(), first)
        records = [each for each in records if each.id in expected or judge.stands(each)]
    if not vouched:
        needed = _with_issuers(known, [*(each.id for each in wanted), *_named_by(records)])
        grants = {key: grant for key, grant in grants.items() if key in needed}
    return roster.plus(grants.values(), records)


def _genuine(roster: Roster, offered: Iterable[Grant]) -> dict[bytes, Grant]:
    """The new grants whose chains are whole."""
    waiting: dict[bytes, list[Grant]] = {}
    for grant in offered:
        if grant.id not in roster.grants:
            waiting.setdefault(grant.offer.issuer, []).append(grant)
    found: dict[bytes, Grant] = {}
    issuers: list[Grant | None] = [None, *roster.grants.values()]
    while waiting and issuers:
        issuer = issuers.pop()
        for grant in waiting.pop(issuer.id if issuer else b"", ()):
            if grant.id in found:
                continue
            if not (issuer or grant.invitation == roster.founding) or not grant.is_genuine(issuer):
                raise LinkError("a grant is not signed for this mesh")
            found[grant.id] = grant
            issuers.append(grant)
    return found


def _named_by(records: Iterable[Record]) -> Iterable[bytes]:
    for record in records:
        yield record.entry.author
        if isinstance(record.entry.says, Joined):
            yield record.entry.says.grant


def _with_issuers(known: dict[bytes, Grant], keys: list[bytes]) -> set[bytes]:
    found = set()
    while keys:
        if (key := keys.pop()) in known and key not in found:
            found.add(key)
            keys.append(known[key].offer.issuer)
    return found
