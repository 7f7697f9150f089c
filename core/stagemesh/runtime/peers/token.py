"""The join token: an invitation with its seed, and where some owners were when it was made."""

import base64
import re
import secrets
import zlib
from typing import Annotated, Any, Self

import msgspec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import Meta, Struct

from stagemesh.errors import UsageError
from stagemesh.runtime.peers.grants import Grant, Invitation, Key
from stagemesh.signatures import public_key

VERSION = 2
MAX_LENGTH = 65536
NEXT_STEP = "Run `mesh invite` on an owner, and copy the whole line."

Serial = Annotated[int, Meta(ge=0, lt=1 << 62)]


class Charter(Struct, frozen=True, array_like=True):
    """What every member knows of its mesh. It makes nobody a member."""

    id: bytes
    serial: Serial
    """Of two with the same id, the greater is the current one."""
    root: Key
    """The founding invitation's key."""
    door: Key
    """The transports' secret, which only keeps outsiders from seeing who is there."""

    def __repr__(self) -> str:
        return f"Charter({self.id.hex()}, serial={self.serial})"


class Ticket(Struct, frozen=True, array_like=True):
    mesh: Charter
    invitation: Invitation
    seed: Key
    gone: tuple[bytes, ...] = ()
    """How the keys of the last nodes to be removed start. Each needs a new one to come back."""

    def __repr__(self) -> str:
        return f"Ticket({self.mesh!r}, {self.invitation.offer.terms})"

    def grant(self, node_key: bytes) -> Grant:
        return Grant.signed(self.seed, self.invitation, public_key(node_key))


class MeshSecret(Struct, frozen=True, array_like=True):
    """What a mesh is founded on. It is an invitation for owners, which no node has signed."""

    id: bytes
    serial: Serial
    secret: Key

    def __repr__(self) -> str:
        return f"MeshSecret({self.id.hex()}, serial={self.serial})"

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_bytes(8), 0, secrets.token_bytes(32))

    def ticket(self) -> Ticket:
        seed, door = (
            HKDF(SHA256(), 32, salt=None, info=b"stagemesh " + use).derive(self.secret)
            for use in (b"founding", b"door")
        )
        mesh = Charter(self.id, self.serial, public_key(seed), door)
        return Ticket(mesh, Invitation.founding(mesh.root), seed)


class Token(Struct, frozen=True, array_like=True):
    admits: MeshSecret | Ticket
    """In versions 1 and 2."""
    transports: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()

    @property
    def ticket(self) -> Ticket:
        return self.admits if isinstance(self.admits, Ticket) else self.admits.ticket()

    @property
    def mesh(self) -> Charter:
        return self.ticket.mesh

    def encode(self) -> str:
        # zlib brings a checksum, so a damaged token is not mistaken for another mesh's.
        body = base64.b32encode(zlib.compress(msgspec.msgpack.encode(self)))
        version = VERSION if isinstance(self.admits, Ticket) else 1
        return f"mesh{version}-{body.decode().rstrip('=').lower()}"


def parse_token(text: str) -> Token:
    """Read a token, however it was wrapped or padded. No error repeats it: it is a secret."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"The join token is longer than {MAX_LENGTH} characters. {NEXT_STEP}")
    match = re.fullmatch(r"\ufeff?mesh([0-9]{1,4})-(.*)", "".join(text.lower().split()))
    if not match:
        raise UsageError(f"The join token does not start with `mesh1-` or `mesh2-`. {NEXT_STEP}")
    version, body = match.groups()
    if int(version) > VERSION:
        raise UsageError(
            f"The join token has version {version}, but this stagemesh reads version {VERSION}. "
            "Upgrade stagemesh on this machine."
        )
    words = tuple[str, ...]
    kind: Any = (
        tuple[Ticket, words, words] if int(version) == 2 else tuple[MeshSecret, words, words]
    )
    try:
        packed = base64.b32decode(body + "=" * (-len(body) % 8), casefold=True)
        return Token(*msgspec.msgpack.decode(zlib.decompress(packed), type=kind))
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError):
        raise UsageError(f"The join token is cut short or mistyped. {NEXT_STEP}") from None
