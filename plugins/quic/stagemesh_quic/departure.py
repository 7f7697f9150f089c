"""Telling a killed node from a slow one.

When a process dies, its kernel resets its TCP connections, but QUIC just goes quiet. The kernel
does refuse datagrams to the closed port, though iroh never hears of that. So ask it directly.
"""

import socket
from urllib.parse import urlsplit

import anyio
import iroh

LOOK_SECONDS = 0.5


async def wait_for_departure(connection: iroh.Connection) -> None:
    """Return once the peer has stopped answering, and its port has closed."""
    trusted: dict[str, bool] = {}
    before = connection.stats()
    while True:
        await anyio.sleep(LOOK_SECONDS)
        now = connection.stats()
        answered = now.udp_rx_datagrams > before.udp_rx_datagrams
        asked, before = now.udp_tx_datagrams > before.udp_tx_datagrams, now
        for place in [p.remote_addr for p in connection.paths() if p.is_selected and p.is_ip]:
            if answered and place not in trusted:
                # A NAT refuses strangers even while the node behind it lives.
                trusted[place] = not await _refuses(place)
            elif asked and not answered and trusted.get(place) and await _refuses(place):
                return


async def _refuses(place: str) -> bool:
    url = urlsplit(f"//{place}")
    family = socket.AF_INET6 if place.startswith("[") else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe, anyio.move_on_after(LOOK_SECONDS):
            probe.setblocking(False)
            probe.connect((url.hostname, url.port))
            probe.send(b"\0")
            await anyio.wait_readable(probe)
            probe.recv(1)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
