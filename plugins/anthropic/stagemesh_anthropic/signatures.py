"""A thinking block's signature. Clients send a block back only if it has one."""

import base64
import hashlib

_CARRIED = "thinking:"


def sign(thinking: str, *, shown: bool) -> str:
    """Thinking that is not shown travels in it, so that the model reads it again next turn."""
    if shown:
        return hashlib.sha256(thinking.encode()).hexdigest()
    return _CARRIED + base64.b64encode(thinking.encode()).decode()


def carried_by(signature: str) -> str:
    try:
        coded = signature.removeprefix(_CARRIED) if signature.startswith(_CARRIED) else ""
        return base64.b64decode(coded).decode()
    except ValueError:  # it is not one of ours after all
        return ""
