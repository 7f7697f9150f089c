"""Making a token, and taking one."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import msgspec

from stagemesh.callers import Limits, Role
from stagemesh.errors import LinkError, UsageError, first_error
from stagemesh.runtime.peers.grants import Invitation, Offer, Terms
from stagemesh.runtime.peers.roster import Bar, has_ended
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.token import (
    MAX_LENGTH,
    NEXT_STEP,
    MeshSecret,
    Ticket,
    Token,
    parse_token,
)
from stagemesh.signatures import public_key

TOKEN_ADDRESSES = 8
GONE, GONE_BYTES = 32, 6


def require_owner(state: State, action: str) -> None:
    if state.role is not Role.OWNER:
        raise UsageError(f"This node is a {state.role}, so it cannot {action}. Ask an owner.")
    if state.roster.bar(state.grant):
        raise UsageError(f"This node has not been admitted to its mesh, so it cannot {action}.")


def invite(state: State, terms: Terms = Terms(), transports: tuple[str, ...] = ()) -> str:  # noqa: B008
    """The token names other owners too, so that it still works when this node has gone."""
    require_owner(state, "invite")
    try:
        terms = msgspec.convert(msgspec.to_builtins(terms), Terms)
    except msgspec.ValidationError as error:
        raise UsageError(f"The invitation is out of range: {error}.") from None
    if terms.role is not Role.CLIENT and (terms.limits != Limits() or terms.ends):
        raise UsageError(f"Only a client has limits, and this invitation's role is {terms.role}.")
    roster, seed = state.roster, secrets.token_bytes(32)
    removals = sorted(roster.removals.items(), key=lambda item: roster.records[item[0]].entry.at)
    after = tuple(key for key, removal in removals if removal.voids is None)
    gone = tuple(removal.node[:GONE_BYTES] for _, removal in removals if removal.node)[-GONE:]
    offer = Offer(public_key(seed), terms, state.grant.id, float(state.clock()), after)
    ticket = Ticket(state.mesh, Invitation.signed(state.node.key, offer), seed, gone)

    transports = transports or tuple(state.node.ports)
    owners = (
        addresses
        for node, addresses in state.node.members.items()
        if node in roster.members and roster.members[node].role is Role.OWNER
    )
    known = dict.fromkeys(chain(state.node.addresses, *owners))
    addresses = tuple(each for each in known if each.partition("://")[0] in transports)
    token = Token(ticket, transports, addresses[:TOKEN_ADDRESSES]).encode()
    if len(token) > MAX_LENGTH:
        raise UsageError(f"The token would be longer than {MAX_LENGTH} characters.")
    return token


@contextmanager
def following(join: str | None, state: State) -> Iterator[Token | None]:
    """Take the token's grant if the node needs it. A wrong one must not cost it what it had."""
    if join is None:
        yield None
        return
    token, before = parse_token(join), (state.node, state.mesh, state.grant, state.roster)
    ticket, former = token.ticket, state.former
    another = ticket.mesh.id != state.mesh.id or ticket.mesh.serial > state.mesh.serial
    removed = public_key(state.node.key).startswith(ticket.gone) and ticket.mesh == state.mesh
    if another or removed or (ticket.mesh == state.mesh and _is_needed(ticket, state)):
        if removed:
            state.remember(key=secrets.token_bytes(32))
        try:
            state.take(ticket, afresh=another or removed)
        except LinkError:
            state.remember(key=before[0].key)
            raise UsageError(f"The join token is not signed for its mesh. {NEXT_STEP}") from None
        state.keep_roster()
        if ticket.mesh.id != before[1].id:
            state.former = None
            state.remember(members={})
        state.on_trial = True
    if isinstance(token.admits, MeshSecret) and ticket.mesh == state.mesh:
        state.former = token.admits.secret
    state.remember(invited=True)
    try:
        yield token
    except Exception as error:
        if state.on_trial and isinstance(first_error(error), UsageError):
            node, state.mesh, state.grant, state.roster = before
            state.former, state.on_trial = former, False
            state.remember(key=node.key, members=node.members, invited=node.invited)
            state.keep_roster()
        raise


def _is_needed(ticket: Ticket, state: State) -> bool:
    """A member is often started with a token that has long been spent, or void."""
    held, given, roster = state.grant.offer, ticket.invitation.offer, state.roster
    rights = [(each.role, each.limits, each.ends) for each in (held.terms, given.terms)]
    if given.issuer == state.grant.id:
        if rights[0] != rights[1]:
            raise UsageError(
                f"This node made the join token, for a {given.terms.role} on another machine. "
                "To run a second node here, give it a --state-dir of its own."
            )
        return False
    if given == held or roster.bar(ticket.grant(state.node.key)) in (Bar.REMOVED, Bar.VOID):
        return False
    if not set(given.after) <= roster.records.keys():  # it may not have survived that removal
        return True
    lost = roster.bar(state.grant) or has_ended(state.grant, state.clock()) or state.node.shut_out
    return bool(lost) or (given.at > held.at and rights[0] != rights[1])
