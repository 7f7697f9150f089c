"""Whether a connection goes out over Wi-Fi."""

import re
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil

INTERFACES = Path("/sys/class/net")


def leaves_by_wifi(connection: socket.socket) -> bool:
    """It blocks. Replies follow the route, which may not be the way by which the peer came in."""
    try:
        with socket.socket(connection.family, socket.SOCK_DGRAM) as route:
            route.connect(connection.getpeername())  # which sends nothing
            hosts = {_plain(each.getsockname()[0]) for each in (connection, route)}
        return any(
            name in _mac_radios() if sys.platform == "darwin" else _is_radio(INTERFACES / name)
            for name, entries in psutil.net_if_addrs().items()
            if any(_plain(entry.address) in hosts for entry in entries)
        )
    except (OSError, subprocess.SubprocessError):
        return False


def _plain(host: str) -> str:
    return host.removeprefix("::ffff:").partition("%")[0]


def _is_radio(interface: Path) -> bool:
    """Or a bridge, a bond or a VLAN with nothing else below it."""
    below = list(interface.glob("lower_*"))
    radio = (interface / "wireless").exists() or (interface / "phy80211").exists()
    return radio or (bool(below) and all(map(_is_radio, below)))


@cache
def _mac_radios() -> list[str]:
    command = "/usr/sbin/networksetup", "-listallhardwareports"
    ports = subprocess.check_output(command, text=True, timeout=2)
    return re.findall(r"^Hardware Port: (?:Wi-Fi|WLAN|AirPort)\nDevice: (\S+)", ports, re.M)
