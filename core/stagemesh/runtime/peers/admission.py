"""The one place where a node is let in, whatever the transport.

The transport has proved the other node's key. The dialler shows its grant for that key, and only if
it is admitted does the other end show its own. Both messages stay the same in later protocols.
"""

from msgspec import Struct

from stagemesh.callers import Role
from stagemesh.errors import LinkError, NotAdmittedError
from stagemesh.runtime.peers.allowance import STRANGER_BYTES
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.contact import Greeting
from stagemesh.runtime.peers.grants import Bundle, Grant, Joined
from stagemesh.runtime.peers.merging import merged
from stagemesh.runtime.peers.registry import Registry
from stagemesh.runtime.peers.roles import may_meet
from stagemesh.runtime.peers.roster import Bar, has_ended
from stagemesh.transport import Link

MOST_MEMBERS = 256
"""Of each role. A listing's clients have as many again, so that they keep no friend out."""
MOST_SHOWN = 2048
"""Grants and records in one proof. Each may cost the check of a signature."""

_FINAL = {
    Bar.REMOVED: "it has been removed from the mesh",
    Bar.VOID: "its invitation was made void by `mesh remove` or `mesh invite --rotate`",
    Bar.EXPIRED: "its invitation has expired",
    Bar.USED: "its invitation has been used up",
}
_WORDS = _FINAL | {
    Bar.UNKNOWN: "the owner that invited it is not known there yet",
    Bar.UNSEEN: "only an owner can let it in",
    Bar.FULL: f"the mesh has {MOST_MEMBERS} members of its role",
    Bar.ROLE: "a client talks only to owners",
}


class Proof(Struct, frozen=True, tag=True):
    grant: Grant
    support: Bundle
    """What the other end may have missed: the owners, the removals, and who saw this node join."""


class Refusal(Struct, frozen=True, tag=True):
    bar: Bar


class ShutOutError(NotAdmittedError):
    """The other end has this node's grant, and trying again will not help."""


async def present(link: Link, registry: Registry) -> Grant:
    """As the dialler. Returns the other node's grant."""
    if link.peer in registry.state.roster.outcasts:
        raise LinkError(f"node {link.peer[:8]} is no longer a member")
    channel = Channel[Proof | Refusal](link, Proof | Refusal, STRANGER_BYTES)
    await channel.send(Greeting())
    await channel.send(_own_proof(registry))
    reply = await channel.receive()
    if isinstance(reply, Refusal):
        error = ShutOutError if reply.bar in _FINAL else LinkError
        raise error(f"node {link.peer[:8]} does not admit this one: {_WORDS[reply.bar]}")
    if bar := await _judge(link.peer, reply, registry):
        raise LinkError(f"node {link.peer[:8]} is not admitted here: {_WORDS[bar]}")
    return reply.grant


async def examine(link: Link, registry: Registry) -> Grant:
    """As the one that was dialled."""
    channel = Channel[Proof](link, Proof, STRANGER_BYTES)
    proof = await channel.receive()
    bar = await _judge(link.peer, proof, registry)
    await channel.send(Refusal(bar) if bar else _own_proof(registry))
    if bar:
        raise LinkError(f"node {link.peer[:8]} is not admitted: {_WORDS[bar]}")
    return proof.grant


def _own_proof(registry: Registry) -> Proof:
    grant = registry.state.grant
    return Proof(grant, registry.state.roster.shown_to(Role.CLIENT, grant.node))


async def _judge(peer: str, proof: Proof, registry: Registry) -> Bar | None:
    """Nothing is kept of a proof that fails."""
    grant, support = proof.grant, proof.support
    if grant.node.hex() != peer or len(support.grants) + len(support.records) > MOST_SHOWN:
        raise LinkError(f"node {peer[:8]} has shown another's grant, or too many")
    # Any token can sign grants without end, but only an owner's can matter to this one.
    owners = tuple(each for each in support.grants if each.role is Role.OWNER)
    support = Bundle(owners, support.records)
    await registry.look()
    state = registry.state
    now, own, terms = state.clock(), state.grant, grant.offer.terms
    if has_ended(grant, now):
        return Bar.EXPIRED
    if not may_meet(grant.role, own.role):
        return Bar.ROLE
    roster = merged(
        state.roster, support, now, vouched=False, wanted=[grant, own], expected=own.offer.after
    )
    bar = roster.bar(grant)
    held = (each.offer.terms for each in state.roster.members.values())
    alike = sum((each.role, each.listed) == (terms.role, terms.listed) for each in held)
    if bar in (None, Bar.UNSEEN) and peer not in state.roster.members and alike >= MOST_MEMBERS:
        return Bar.FULL
    if bar is Bar.UNSEEN and own.role is Role.OWNER and not roster.bar(own):
        if terms.expires is not None and now >= terms.expires:
            return Bar.EXPIRED
        roster = roster.plus(records=[state.signed(Joined(grant.id, grant.node, ""))])
        bar = roster.bar(grant)
    if not bar and not set(own.offer.after) <= roster.removals.keys():
        # Without the removals that came before its own invitation, a newcomer could be deceived.
        raise LinkError(f"node {peer[:8]} has not heard of a removal that came before this node")
    if not bar:
        registry.accept(roster)
    return bar
