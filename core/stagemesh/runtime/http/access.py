"""Who may call the API: keys, the operator, and web pages."""

import hmac
import ipaddress
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from stagemesh.config.settings import NodeSettings
from stagemesh.config.values import read_text
from stagemesh.errors import RequestError, UsageError


class Access:
    def __init__(self, settings: NodeSettings, mesh_id: bytes = b"") -> None:
        """With the mesh's id, a key is the same caller at every member and after a restart."""
        # Keys are held, compared and named only by their digests.
        self._salt = b"stagemesh caller " + (mesh_id or secrets.token_bytes(32))
        self._keys = self._read_keys(settings.api_key_file, "--api-key-file")
        self._admin_keys = self._read_keys(settings.admin_key_file, "--admin-key-file")
        origins = sorted({origin.rstrip("/").lower() for origin in settings.allow_origin})
        patterns = (".+" if origin == "*" else re.escape(origin) for origin in origins)
        self.origins = re.compile(f"(?i){'|'.join(patterns) or '(?!)'}")
        """Of the pages that may call the API."""
        self._local = _is_loopback(settings.host)
        self._names = {"localhost", settings.host.lower()}
        self._names.update(_host_name(origin.partition("//")[2]) for origin in origins)
        if not (self._local or self._keys or settings.no_auth):
            raise UsageError(
                f"--host {settings.host} would let other machines use the API with no key. "
                "Give --api-key-file FILE, or --no-auth if that is what you want."
            )

    def check_page(self, headers: Mapping[str, str]) -> None:
        """With no key to stop it, any page in the user's browser could otherwise call us."""
        if self._keys:
            return
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._is_own_name(_host_name(host)):
            message = (
                f"This server has no API key, so it does not answer to the name {host!r}. "
                "Use its address, or name the site with --allow-origin."
            )
            raise RequestError(message, status=403, code="host_not_allowed")
        if (
            origin
            and origin.lower().partition("//")[2] != host
            and not self.origins.fullmatch(origin)
        ):
            message = f"Pages from {origin!r} may not use this server. See --allow-origin."
            raise RequestError(message, status=403, code="origin_not_allowed")

    def identify(self, headers: Mapping[str, str]) -> tuple[str, bool]:
        """The caller, and whether it is the operator."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [self._digest(key.strip().encode("latin-1")) for key in offered]
        for keys, operator in ((self._admin_keys, True), (self._keys, False)):
            for digest in digests:
                if sum(hmac.compare_digest(digest, key) for key in keys):
                    return digest[:8].hex(), operator
        if self._keys:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise RequestError(message, status=401, code="invalid_api_key")
        proxied = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
        return "", self._local and not (self._admin_keys or proxied)

    def _is_own_name(self, name: str) -> bool:
        """Only a name in the public DNS can be pointed at us by a stranger."""
        on_the_lan = not self._local and ("." not in name or name.endswith(".local"))
        return name in self._names or on_the_lan or _address(name) is not None

    def _digest(self, key: bytes) -> bytes:
        return hmac.digest(self._salt, key, "sha256")

    def _read_keys(self, path: Path | None, flag: str) -> list[bytes]:
        if path is None:
            return []
        lines = read_text(path, flag).splitlines()
        keys = [key for line in lines if (key := line.strip()) and not key.startswith("#")]
        if not keys:
            raise UsageError(f"The {flag} {path} holds no key. Write one key on each line.")
        if not all(key.isascii() and key.isprintable() for key in keys):
            raise UsageError(f"The {flag} {path} holds a key that is not plain ASCII text.")
        return [self._digest(key.encode()) for key in keys]


def _host_name(authority: str) -> str:
    return authority[1:].partition("]")[0] if authority[:1] == "[" else authority.partition(":")[0]


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"
