"""Finds the operator's key of a node on this machine, in that node's state folder."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from stagemesh.errors import UsageError
from stagemesh.runtime.accounts.operator import OperatorRecord, read_operator

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def own_addresses(host: str) -> list[str]:
    """Those of the host's addresses that are this machine's."""
    found = []
    with suppress(OSError, UnicodeError):
        for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                found.append(str(address[0]))
    return found


def address_of(node: OperatorRecord) -> str:
    """One at which no other program can be listening on the node's port."""
    return _LOOPBACK.get(node.host, node.host)


def find_node(host: str, port: int, folder: Path | None) -> OperatorRecord | None:
    """The node that listens there, if this user can read its state folder."""
    if not (addresses := own_addresses(host)):
        return None
    for node in filter(None, [read_operator(folder)]) if folder else _running_nodes():
        everywhere = node.host == "::" or (
            node.host == "0.0.0.0" and any(":" not in each for each in addresses)
        )
        if node.port == port and (everywhere or node.host in addresses):
            return node
    return None


def _running_nodes() -> Iterator[OperatorRecord]:
    """A node holds its folder's lock open, wherever a flag, a config file or systemd has put it."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if {"serve", "client"}.isdisjoint(process.cmdline()):
                continue
            for path in (Path(each.path) for each in process.open_files()):
                with suppress(UsageError):
                    if path.name == "lock" and (node := read_operator(path.parent)):
                        yield node
