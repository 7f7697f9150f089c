"""The bare connection under a link."""

import socket
import sys

from anyio import to_thread

from stagemesh import Link, Probe
from stagemesh_tcp.link import TcpLink
from stagemesh_tcp.probe import SocketProbe
from stagemesh_tcp.wireless import leaves_by_wifi

_IDLE = socket.TCP_KEEPALIVE if sys.platform == "darwin" else socket.TCP_KEEPIDLE  # type: ignore[attr-defined,unused-ignore]
KEEPALIVE = {_IDLE: 15, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 6}
"""An idle stage sends nothing, and a NAT or a firewall would forget its connection."""


class TcpWiring:
    def strip(self, link: Link) -> socket.socket:
        assert isinstance(link, TcpLink)
        bare = link.strip()
        bare.setblocking(True)
        bare.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEPALIVE.items():
            bare.setsockopt(socket.IPPROTO_TCP, option, value)
        return bare

    def probe(self, link: Link) -> Probe:
        return SocketProbe(self.strip(link))

    async def wireless(self, link: Link) -> bool:
        assert isinstance(link, TcpLink)
        return await to_thread.run_sync(leaves_by_wifi, link.connection)
