"""Where a stranger's mesh may have this node dial: no nearer than the relay that listed it."""

import ipaddress
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from enum import IntEnum
from functools import partial
from urllib.parse import urlsplit

import anyio
import psutil
from msgspec.structs import replace

from stagemesh.errors import LinkError
from stagemesh.transport import Link, Transport, TransportContext, TransportSpec

MOST_ADDRESSES = 64
"""That one mesh may have this node dial, or it could scan others from here."""

_LOCAL_NAMES = (".local", ".lan", ".internal", ".home.arpa", ".localhost")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Reach(IntEnum):
    PUBLIC = 0
    PRIVATE = 1
    LOOPBACK = 2
    NEVER = 3


def reach_of(host: str) -> Reach:
    """By an IP address's range. Raises `ValueError` for a name."""
    ip = _unwrapped(ipaddress.ip_address(host))
    if ip.is_loopback:
        return Reach.LOOPBACK
    if ip.is_unspecified or ip.is_link_local or ip.is_multicast or ip.is_reserved:
        return Reach.NEVER
    site = isinstance(ip, ipaddress.IPv6Address) and ip.is_site_local
    return Reach.PUBLIC if ip.is_global and not site else Reach.PRIVATE


def _unwrapped(ip: Address) -> Address:
    if isinstance(ip, ipaddress.IPv4Address):
        return ip
    if ip in _NAT64:
        return ipaddress.IPv4Address(ip.packed[-4:])
    return ip.ipv4_mapped or ip.sixtofour or ip


def _reach_from_here(host: str) -> Reach:
    """With IPv6, this machine and the others in its home have public addresses."""
    ip = _unwrapped(ipaddress.ip_address(host))
    family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
    for entries in psutil.net_if_addrs().values():
        for entry in (each for each in entries if each.family == family):
            own = int(ipaddress.ip_address(entry.address))
            mask = int(ipaddress.ip_address(entry.netmask)) if entry.netmask else -1
            if not (own ^ int(ip)) & mask:
                return max(reach_of(host), Reach.PRIVATE)
    return reach_of(host)


async def _resolved(host: str) -> list[str]:
    found = await anyio.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def reach_of_relay(url: str) -> Reach:
    """A name in the public DNS counts as public, since its owner can answer with any address."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    with suppress(ValueError):
        reach = reach_of(host)
        return Reach.PRIVATE if reach is Reach.NEVER else reach
    if "." not in host or host.endswith(_LOCAL_NAMES):
        with suppress(OSError, ValueError):
            reach = min(map(reach_of, await _resolved(host)))
            return Reach.PRIVATE if reach is Reach.NEVER else reach
    return Reach.PUBLIC


def direct(transports: Mapping[str, TransportSpec]) -> dict[str, TransportSpec]:
    """One that crosses NATs also tries addresses that the other end names, out of our sight."""
    return {name: spec for name, spec in transports.items() if not spec.relays}


def fenced(transports: Mapping[str, TransportSpec], reach: Reach) -> dict[str, TransportSpec]:
    """The fence is at the dial, since addresses come by gossip too, and not just in the token."""
    return {
        name: replace(spec, open=partial(_open_fenced, spec, reach), wiring=None)
        for name, spec in direct(transports).items()
    }


@asynccontextmanager
async def _open_fenced(
    spec: TransportSpec, reach: Reach, context: TransportContext
) -> AsyncIterator[Transport]:
    async with spec.open(context) as transport:
        yield _Fenced(transport, reach)


class _Fenced:
    def __init__(self, transport: Transport, reach: Reach) -> None:
        self.port = transport.port
        self._transport = transport
        self._reach = reach
        self._dialled: set[str] = set()

    def addresses(self) -> Sequence[str]:
        return ()

    async def connect(self, address: str) -> Link:
        if address not in self._dialled and len(self._dialled) >= MOST_ADDRESSES:
            raise LinkError(f"the mesh has named more than {MOST_ADDRESSES} addresses")
        self._dialled.add(address)
        try:
            url = urlsplit(address)
            if not url.hostname or not url.port:
                raise ValueError("it is not HOST:PORT")
            found = (await _resolved(url.hostname))[:4]
            hosts = [each for each in found if _reach_from_here(each) <= self._reach]
        except (OSError, ValueError) as error:
            raise LinkError(f"cannot reach {address}: {error}") from None
        failure = LinkError(f"{address} is not dialled: it is nearer than the relay that listed it")
        for host in hosts:  # by number, since a second look-up might give another answer
            try:
                place = f"[{host}]" if ":" in host else host
                return await self._transport.connect(f"{url.scheme}://{place}:{url.port}")
            except LinkError as error:
                failure = error
        raise failure

    async def accept(self) -> Link:
        """A client does all the dialling, and anyone can read the secret that opens this door."""
        while True:
            await (await self._transport.accept()).aclose()
