"""The `tcp` transport: mutual TLS 1.3, for a LAN or a VPN."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from stagemesh import Transport, TransportContext, TransportSpec, hookimpl
from stagemesh_tcp.wiring import TcpWiring


def _open(context: TransportContext) -> AbstractAsyncContextManager[Transport]:
    from stagemesh_tcp.transport import open_tcp  # commands that open no link skip X.509

    return open_tcp(context)


@hookimpl
def stagemesh_transports() -> Iterable[TransportSpec]:
    return [TransportSpec("tcp", _open, wiring=TcpWiring())]
