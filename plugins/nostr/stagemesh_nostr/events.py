"""A listing as a Nostr event. Nostr's keys are on another curve, so the node signs it as well."""

import hashlib
from collections.abc import Callable

import msgspec
import nostr_sdk as nostr
from msgspec import Struct

from stagemesh import Listing, is_signed_by

KIND = 39337
"""An addressable kind: a relay keeps only each author's latest."""
IDENTIFIER = "stagemesh-1"
"""It names the content's format."""

Sign = Callable[[bytes], bytes]


class Signed(Struct, frozen=True):
    listing: str
    """As JSON, in the very text that was signed."""
    signature: bytes


def keys_of(sign: Sign) -> nostr.Keys:
    """Ed25519 signs alike each time, so a node keeps its Nostr key without storing one."""
    return nostr.Keys(nostr.SecretKey.from_bytes(hashlib.sha256(sign(b"nostr key")).digest()))


def content_of(listing: Listing, sign: Sign) -> str:
    text = msgspec.json.encode(listing).decode()
    signature = sign(_message(keys_of(sign).public_key(), text))
    return msgspec.json.encode(Signed(text, signature)).decode()


def event_of(content: str, keys: nostr.Keys, at: int, expires: int) -> nostr.Event:
    expiration = nostr.Tag.expiration(nostr.Timestamp.from_secs(expires))
    return (
        nostr.EventBuilder(nostr.Kind(KIND), content)
        .tags([nostr.Tag.identifier(IDENTIFIER), expiration])
        .custom_created_at(nostr.Timestamp.from_secs(at))
        .finalize(keys)
    )


def listing_in(event: nostr.Event) -> Listing | None:
    try:
        signed = msgspec.json.decode(event.content(), type=Signed)
        listing = msgspec.json.decode(signed.listing, type=Listing)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    message = _message(event.author(), signed.listing)
    return listing if is_signed_by(listing.node, message, signed.signature) else None


def _message(author: nostr.PublicKey, text: str) -> bytes:
    """It names the author, so that nobody else can post it again once it is withdrawn."""
    return f"nostr listing {author.to_hex()} {text}".encode()
