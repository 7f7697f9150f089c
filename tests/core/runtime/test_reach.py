"""What a listed mesh may have a client dial. The transport here only writes that down."""

import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from stagemesh import LinkError, TransportSpec
from stagemesh.runtime.listed import reach
from stagemesh.runtime.listed.reach import MOST_ADDRESSES, Reach, fenced, reach_of_relay

pytestmark = pytest.mark.anyio

NAMES = {
    "mesh.example.org": ["93.184.216.34"],
    "inward.example.org": ["127.0.0.1"],
    "mixed.example.org": ["10.0.0.1", "93.184.216.34"],
    "localhost": ["127.0.0.1", "::1"],
    "nas.local": ["192.168.1.9"],
}
HOSTS = {
    Reach.PUBLIC: ["93.184.216.34", "[2606:2800::1]", "mesh.example.org", "[::ffff:5db8:d822]"],
    Reach.PRIVATE: [
        *("10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "[fd00::1]", "[fec0::1]"),
        *("[::ffff:10.0.0.1]", "[64:ff9b::a00:1]", "[2002:a00:1::]", "nas.local"),
        "[2a00:1:2:3::77]",  # on this machine's own link
    ],
    Reach.LOOPBACK: [
        *("127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "[::1]", "[::ffff:127.0.0.1]"),
        *("localhost", "inward.example.org", "mesh.example.org@127.0.0.1"),
    ],
    Reach.NEVER: ["0.0.0.0", "[::]", "169.254.1.1", "[fe80::1]", "224.0.0.1", "255.255.255.255"],
}


@pytest.fixture(autouse=True)
def surroundings(monkeypatch):
    async def getaddrinfo(host, port, **options):
        if host in NAMES:
            return [(0, 0, 0, "", (each, port)) for each in NAMES[host]]
        return socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST, **options)

    monkeypatch.setattr(reach.anyio, "getaddrinfo", getaddrinfo)
    own = SimpleNamespace(
        family=socket.AF_INET6, address="2a00:1:2:3::5", netmask="ffff:ffff:ffff:ffff::"
    )
    monkeypatch.setattr(reach.psutil, "net_if_addrs", lambda: {"eth0": [own]})


async def dialled(addresses, allowed):
    seen = []

    async def connect(address):
        seen.append(address)
        raise LinkError("nobody is there")

    @asynccontextmanager
    async def open_(context):
        yield SimpleNamespace(port=1, connect=connect)

    specs = {"tcp": TransportSpec("tcp", open_), "nat": TransportSpec("nat", open_, relays=True)}
    (spec,) = fenced(specs, allowed).values()
    async with spec.open(None) as transport:
        for address in addresses:
            with pytest.raises(LinkError):
                await transport.connect(address)
    return seen


@pytest.mark.parametrize("allowed", list(Reach)[:-1])
async def test_nothing_nearer_than_the_relay_is_dialled(allowed):
    hosts = [host for each in HOSTS.values() for host in each]
    reached = [host for host in hosts if await dialled([f"tcp://{host}:9338"], allowed)]
    assert reached == [host for level, each in HOSTS.items() if level <= allowed for host in each]


async def test_a_name_is_dialled_by_the_number_that_was_checked():
    seen = await dialled(["tcp://mixed.example.org:1/x?y"], Reach.PUBLIC)
    assert seen == ["tcp://93.184.216.34:1"]


async def test_a_malformed_address_is_one_that_cannot_be_reached():
    addresses = ["", "tcp://", "tcp://[::1", "tcp://10.0.0.1:x", f"tcp://{'a' * 99}:1"]
    assert await dialled(addresses, Reach.LOOPBACK) == []


async def test_a_mesh_cannot_scan_through_its_client():
    addresses = [f"tcp://93.184.216.34:{port}" for port in (*range(1, 100), 1)]
    assert await dialled(addresses, Reach.PUBLIC) == addresses[:MOST_ADDRESSES] + addresses[:1]


async def test_only_a_number_or_a_local_name_makes_a_relay_near():
    expected = {
        "127.0.0.1:7": Reach.LOOPBACK,
        "localhost": Reach.LOOPBACK,
        "192.168.1.9": Reach.PRIVATE,
        "nas.local": Reach.PRIVATE,
        "93.184.216.34": Reach.PUBLIC,
        "inward.example.org": Reach.PUBLIC,
    }
    assert {host: await reach_of_relay(f"ws://{host}") for host in expected} == expected
