"""Turning a link into a wire, on which two stages' processes talk with no Python between."""

import secrets
import socket
from contextlib import aclosing, suppress
from typing import Annotated

from msgspec import Meta, Struct

from stagemesh.errors import LinkError
from stagemesh.runtime.peers.channel import Channel
from stagemesh.sharing import Wire
from stagemesh.transport import Link, Wiring

KEY_BYTES = 32


class WireKey(Struct, frozen=True, tag=True):
    """Each end's last message: the key with which it will send."""

    key: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]


async def make_wire(link: Link, wiring: Wiring | None) -> Wire:
    """Both ends call it. Whatever happens, the link is spent."""
    async with aclosing(link):
        if not wiring:
            raise LinkError(f"the transport to node {link.peer[:8]} carries no wires")
        channel, sending = Channel[WireKey](link, WireKey), secrets.token_bytes(KEY_BYTES)
        await channel.send(WireKey(sending))
        receiving = (await channel.receive()).key
        return Wire(wiring.strip(link), sending, receiving)


def sever(bare: socket.socket) -> None:
    """Unlike closing, this ends the connection for every process and thread that has it."""
    with suppress(OSError):
        bare.shutdown(socket.SHUT_RDWR)
