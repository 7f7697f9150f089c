"""The join token: a mesh's secret, and where some of its members were when it was made."""

import base64
import re
import secrets
import zlib
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from stagemesh.errors import UsageError

VERSION = 1
MAX_LENGTH = 8192
NEXT_STEP = "Run `mesh invite` on a member, and copy the whole line."


class MeshSecret(Struct, frozen=True, order=True, array_like=True):
    """Of two with the same id, the greater is the current one."""

    id: bytes
    serial: Annotated[int, Meta(ge=0, lt=1 << 62)]
    """How many times the secret has been rotated."""
    secret: Annotated[bytes, Meta(min_length=32, max_length=32)]

    def __repr__(self) -> str:
        return f"MeshSecret({self.id.hex()}, serial={self.serial})"

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_bytes(8), 0, secrets.token_bytes(32))

    def rotated(self) -> "MeshSecret":
        return MeshSecret(self.id, self.serial + 1, secrets.token_bytes(32))


class Token(Struct, frozen=True, array_like=True):
    mesh: MeshSecret
    transports: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()

    def encode(self) -> str:
        # zlib brings a checksum, so a damaged token is not mistaken for another mesh's.
        body = base64.b32encode(zlib.compress(msgspec.msgpack.encode(self)))
        return f"mesh{VERSION}-{body.decode().rstrip('=').lower()}"


def parse_token(text: str) -> Token:
    """Read a token, however it was wrapped or padded. No error repeats it: it is a secret."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"The join token is longer than {MAX_LENGTH} characters. {NEXT_STEP}")
    match = re.fullmatch(r"\ufeff?mesh([0-9]{1,4})-(.*)", "".join(text.lower().split()))
    if not match:
        raise UsageError(f"The join token does not start with `mesh{VERSION}-`. {NEXT_STEP}")
    version, body = match.groups()
    if int(version) > VERSION:
        raise UsageError(
            f"The join token has version {version}, but this stagemesh reads version {VERSION}. "
            "Upgrade stagemesh on this machine."
        )
    try:
        packed = base64.b32decode(body + "=" * (-len(body) % 8), casefold=True)
        return msgspec.msgpack.decode(zlib.decompress(packed), type=Token)
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError):
        raise UsageError(f"The join token is cut short or mistyped. {NEXT_STEP}") from None
