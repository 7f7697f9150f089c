"""Who may call the API: keys, the operator, and web pages."""

import hmac
import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from stagemesh.callers import Caller
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import RequestError, UsageError
from stagemesh.runtime.accounts.keys import LOCK, Keyring, known
from stagemesh.runtime.accounts.operator import OPERATOR
from stagemesh.runtime.http.key_files import KeyFile
from stagemesh.runtime.peers.state import read_state

NOBODY = Caller(id="", name="anonymous", account="anonymous")
"""Everyone who has no key."""


class Access:
    def __init__(
        self,
        settings: NodeSettings,
        mesh_id: bytes = b"",
        operator_key: str = "",
        keyring: Keyring | None = None,
    ) -> None:
        self._operator_key = operator_key.encode()
        self._keyring = keyring
        self._no_auth = settings.no_auth
        files = (
            (settings.admin_key_file, "--admin-key-file", True),
            (settings.api_key_file, "--api-key-file", False),
        )
        self.files = [KeyFile(path, flag, mesh_id, operator=op) for path, flag, op in files if path]
        origins = sorted({origin.rstrip("/").lower() for origin in settings.allow_origin})
        patterns = (".+" if origin == "*" else re.escape(origin) for origin in origins)
        self.origins = re.compile(f"(?i){'|'.join(patterns) or '(?!)'}")
        """Of the pages that may call the API."""
        self._local = _is_loopback(settings.host)
        self._names = {"localhost", settings.host.lower()}
        self._names.update(_host_name(origin.partition("//")[2]) for origin in origins)

    def check_page(self, headers: Mapping[str, str]) -> None:
        """With no key to stop it, any page in the user's browser could otherwise call us."""
        if self._needs_key():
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

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        keys = [key.strip().encode("latin-1") for key in offered if key.strip()]
        if any(hmac.compare_digest(key, self._operator_key) for key in keys):
            return OPERATOR
        for file in self.files if keys else ():
            await file.refresh()
        holders: list[KeyFile | Keyring] = [*self.files, *filter(None, [self._keyring])]
        if callers := [found for each in holders for key in keys if (found := each.find(key))]:
            return max(callers, key=lambda caller: caller.operator)
        if self._needs_key():
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise RequestError(message, status=401, code="invalid_api_key")
        proxied = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
        return replace(NOBODY, operator=self._local and not (self.files or proxied))

    def _needs_key(self) -> bool:
        keyring = self._keyring
        if any(not file.operator for file in self.files) or (keyring and keyring.has_keys):
            return True
        return not self._no_auth and bool(not self._local or (keyring and keyring.had_keys))

    def _is_own_name(self, name: str) -> bool:
        """Only a name in the public DNS can be pointed at us by a stranger."""
        on_the_lan = not self._local and ("." not in name or name.endswith(".local"))
        return name in self._names or on_the_lan or _address(name) is not None


def check_access(settings: NodeSettings) -> None:
    """Raises for a bad key file, or for a host on which no caller could be let in."""
    Access(settings)
    if _is_loopback(settings.host) or settings.api_key_file or settings.no_auth:
        return
    with suppress(UsageError):  # there is no state yet, or the node is about to say what is wrong
        state = read_state(settings.state_dir)
        if known(state) or known(state, LOCK):
            return
    raise UsageError(
        f"--host {settings.host} would let other machines use the API with no key. First run "
        "`mesh keys add NAME` with the node on loopback. Or give --api-key-file FILE, or --no-auth "
        "if that is what you want."
    )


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
