"""The signed things of which a mesh's membership is made.

An owner signs an *invitation*, which names a key of its own. Whoever has that key's seed, which is
in the token, signs a *grant* for its node's key. So a grant can be made with no node up, and is
checked along a chain that ends at the mesh's founding invitation. Owners sign *records* too.
"""

import hashlib
from functools import cached_property
from typing import Annotated, Self, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stagemesh.callers import Limits, Positive, Role
from stagemesh.signatures import is_signed, sign

ID_BYTES = 16
Key = Annotated[bytes, Meta(min_length=32, max_length=32)]
Id = Annotated[bytes, Meta(min_length=ID_BYTES, max_length=ID_BYTES)]
Time = Annotated[float, Meta(ge=0, le=1e12)]
"""Seconds since 1970."""

T = TypeVar("T")


def grant_id(invitation: "Invitation", node: bytes) -> bytes:
    return _digest(invitation.id + node)


def _digest(message: bytes) -> bytes:
    return hashlib.sha256(message).digest()[:ID_BYTES]


def _decode(text: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from None


class Terms(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    role: Role = Role.OWNER
    limits: Limits = Limits()
    expires: Time | None = None
    """Nobody joins later than this."""
    uses: Positive | None = None
    ends: Time | None = None
    """Those who have joined are members until then."""
    listed: bool = False
    """Anyone can read the invitation, so all who come by such ones share their limits and seats."""

    @property
    def counted(self) -> bool:
        """An owner has to see the node join, for only then can anyone tell that it was in time."""
        return self.expires is not None or self.uses is not None


class Offer(Struct, frozen=True, array_like=True):
    key: Key
    terms: Terms = Terms()
    issuer: bytes = b""
    """The id of its signer's grant. The founding invitation has none."""
    at: Time = 0.0
    after: tuple[Id, ...] = ()
    """The removals that void all older invitations, as its signer knew them."""


class Invitation(Struct, frozen=True, array_like=True, dict=True):
    text: Annotated[bytes, Meta(max_length=32 << 10)]
    """An `Offer`, in the very bytes that were signed."""
    signature: Annotated[bytes, Meta(max_length=64)] = b""

    def __post_init__(self) -> None:
        _ = self.offer

    @classmethod
    def founding(cls, root: bytes) -> Self:
        return cls(msgspec.msgpack.encode((root,)))

    @classmethod
    def signed(cls, seed: bytes, offer: Offer) -> Self:
        text = msgspec.msgpack.encode(offer)
        return cls(text, sign(seed, "invitation", text))

    @cached_property
    def offer(self) -> Offer:
        return _decode(self.text, Offer)

    @cached_property
    def id(self) -> bytes:
        return _digest(self.text)


class Grant(Struct, frozen=True, array_like=True, dict=True):
    node: Key
    invitation: Invitation
    signature: Annotated[bytes, Meta(max_length=64)] = b""

    @classmethod
    def signed(cls, seed: bytes, invitation: Invitation, node: bytes) -> Self:
        return cls(node, invitation, sign(seed, "grant", invitation.id + node))

    @cached_property
    def id(self) -> bytes:
        return grant_id(self.invitation, self.node)

    @property
    def offer(self) -> Offer:
        return self.invitation.offer

    @property
    def role(self) -> Role:
        return self.offer.terms.role

    def is_genuine(self, issuer: "Grant | None") -> bool:
        """With no issuer, the caller has found its invitation to be the founding one."""
        invitation = self.invitation
        return is_signed(self.offer.key, "grant", invitation.id + self.node, self.signature) and (
            not issuer
            or (
                issuer.role is Role.OWNER
                and is_signed(issuer.node, "invitation", invitation.text, invitation.signature)
            )
        )


class Joined(Struct, frozen=True, array_like=True, tag=True):
    """An owner has seen a node with this grant."""

    grant: Id
    node: Key
    name: str


class Removal(Struct, frozen=True, array_like=True, tag=True):
    """It says who stays, since no list could name every key that the removed node might sign."""

    node: Key | None
    """None if only invitations are voided."""
    voids: tuple[Id, ...] | None
    """Invitations. None is all that were made without knowing of this."""
    kept: frozenset[Id]
    """The grants under those that stand."""
    records: frozenset[Id]
    """The records that stand, of owners that do not."""


class Statement(Struct, frozen=True, array_like=True, tag=True):
    """What another part of the node has all owners know."""

    kind: str
    subject: str
    body: bytes | None
    """None withdraws the subject for good."""


class Entry(Struct, frozen=True, array_like=True):
    author: Id
    """The id of its signer's grant."""
    at: Time
    says: Joined | Removal | Statement


class Record(Struct, frozen=True, array_like=True, dict=True):
    text: bytes
    """An `Entry`."""
    signature: Annotated[bytes, Meta(max_length=64)] = b""

    def __post_init__(self) -> None:
        _ = self.entry

    @classmethod
    def signed(cls, seed: bytes, entry: Entry) -> Self:
        record = cls(msgspec.msgpack.encode(entry))
        return replace(record, signature=sign(seed, "record", record.text))

    @cached_property
    def entry(self) -> Entry:
        return _decode(self.text, Entry)

    @cached_property
    def id(self) -> bytes:
        return _digest(self.text)

    def is_genuine(self, author: Grant) -> bool:
        owner = author.role is Role.OWNER
        return owner and is_signed(author.node, "record", self.text, self.signature)


class Bundle(Struct, frozen=True, array_like=True):
    grants: tuple[Grant, ...] = ()
    records: tuple[Record, ...] = ()
