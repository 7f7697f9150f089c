"""Ed25519 signatures by nodes' keys. One that is made for one use is good for no other."""

from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

FOR_PLUGINS = "plugin"


def public_key(seed: bytes) -> bytes:
    return _private(seed).public_key().public_bytes_raw()


@lru_cache(maxsize=64)
def _private(seed: bytes) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(seed)


def sign(seed: bytes, use: str, message: bytes) -> bytes:
    """A signature for one `use` is good for no other."""
    return _private(seed).sign(f"stagemesh {use}\0".encode() + message)


def is_signed(key: bytes, use: str, message: bytes, signature: bytes) -> bool:
    try:
        signed = f"stagemesh {use}\0".encode() + message
        Ed25519PublicKey.from_public_bytes(key).verify(signature, signed)
    except (InvalidSignature, ValueError):
        return False
    return True
