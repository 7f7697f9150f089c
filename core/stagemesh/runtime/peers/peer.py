"""What the rest of the node is told of a peer."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from stagemesh.callers import Role
from stagemesh.runtime.peers.contact import Contact
from stagemesh.runtime.peers.switchboard import transport_of


class Peer(Struct, frozen=True):
    id: str
    name: str
    version: str
    transport: str
    rtt: float
    """In seconds: the wire's own once `rate` is known, and until then the heartbeats'."""
    rtts: Mapping[str, float]
    """Its own, to other peers."""
    settled: bool
    """False until a peer that comes and goes has stayed up a while."""
    advert: bytes
    rate: float | None = None
    """Bytes a second from this node to it, once measured."""
    rates: Mapping[str, float] = {}
    """Its own, to other peers."""
    wirable: bool = False
    """Whether a link to it can become a wire."""
    wirables: frozenset[str] = frozenset()
    wifi: bool = False
    """Whether the way to it has a wireless hop."""
    wifis: frozenset[str] = frozenset()
    role: Role = Role.OWNER

    @classmethod
    def of(cls, contact: Contact) -> Self:
        figures = contact.figures
        return cls(
            id=contact.id,
            name=contact.hello.name,
            version=contact.hello.version,
            transport=transport_of(contact.route) if figures else contact.transport,
            rtt=contact.rtt,
            rtts=contact.heard.rtts,
            settled=contact.settled,
            advert=contact.heard.advert,
            rate=figures.rate if figures else None,
            rates=contact.heard.rates,
            wirable=bool(figures and figures.wirable),
            wirables=contact.heard.wirables,
            wifi=bool(figures and figures.wifi),
            wifis=contact.heard.wifis,
            role=contact.role,
        )
