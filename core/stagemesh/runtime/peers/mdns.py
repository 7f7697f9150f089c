"""Finding members on the local network, by multicast DNS."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from itertools import islice
from urllib.parse import urlsplit

import anyio
import structlog
from zeroconf import ServiceBrowser, ServiceInfo, Zeroconf

from stagemesh.runtime.peers.state import State

SERVICE = "_stagemesh._udp.local."
MAX_ADDRESSES = 8
MAX_NODES = 1024
"""Anyone on the network can announce, so what is followed up has a bound."""
LOOK_SECONDS = 0.5

log = structlog.get_logger()


async def browse(state: State, bind_ip: str | None, found: Callable[[Sequence[str]], None]) -> None:
    """Announce this node for ever, and pass on the addresses of each node of the same mesh."""
    mesh = hashlib.sha256(b"stagemesh mdns " + state.mesh.id).hexdigest()[:16]
    seen: set[tuple[str, ...]] = set()
    while True:
        addresses = state.node.addresses
        async with AsyncExitStack() as stack:
            heard: set[tuple[str, ...]] = set()
            try:
                beacon = await anyio.to_thread.run_sync(_Beacon, mesh, addresses, bind_ip)
            except (OSError, RuntimeError) as error:
                log.warning("no mDNS until the network changes", reason=str(error))
            else:
                stack.push_async_callback(beacon.aclose)
                heard = beacon.heard
            while state.node.addresses == addresses:
                for news in islice(heard.copy() - seen, MAX_NODES - len(seen)):
                    seen.add(news)
                    found(news)
                await anyio.sleep(LOOK_SECONDS)


class _Beacon:
    """Runs on zeroconf's own threads. It tells the network a mesh's hash and where to knock."""

    def __init__(self, mesh: str, addresses: Sequence[str], bind_ip: str | None) -> None:
        self.heard: set[tuple[str, ...]] = set()
        self._mesh = mesh
        self._name = f"{mesh}-{secrets.token_hex(8)}.{SERVICE}"
        urls = [url for url in map(urlsplit, addresses) if url.hostname][:MAX_ADDRESSES]
        anonymous = [f"{url.scheme}://{url.netloc.rpartition('@')[2]}" for url in urls]
        text = {str(number): address for number, address in enumerate(anonymous)}
        narrowed = bind_ip and bind_ip not in ("0.0.0.0", "::")
        self.zeroconf = Zeroconf([bind_ip]) if bind_ip and narrowed else Zeroconf()
        ServiceBrowser(self.zeroconf, SERVICE, handlers=[self._notice])
        # The name is random, so there is no need to spend a second probing for a clash.
        info = ServiceInfo(SERVICE, self._name, port=0, properties=text)
        self.zeroconf.register_service(info, cooperating_responders=True)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.zeroconf.close)

    def _notice(self, name: str, **_: object) -> None:
        if name.startswith(self._mesh) and name != self._name:
            info = ServiceInfo(SERVICE, name)
            info.load_from_cache(self.zeroconf)
            if addresses := tuple(filter(None, info.decoded_properties.values())):
                self.heard.add(addresses[:MAX_ADDRESSES])
