import socket
import ssl
from contextlib import ExitStack
from datetime import UTC, datetime

import anyio
import pytest
from anyio.streams.tls import TLSStream
from cryptography import x509

from stagemesh import MAX_MESSAGE, LinkError
from stagemesh.runtime.peers.wires import make_wire
from stagemesh.testing.transport_suite import SECRET, TransportSuite, join, linked, listen
from stagemesh_tcp import stagemesh_transports, transport, wireless
from stagemesh_tcp.credentials import Credentials

pytestmark = pytest.mark.anyio


@pytest.fixture
def spec():
    return stagemesh_transports()[0]


class TestTcp(TransportSuite):
    @pytest.fixture(params=["asyncio", "trio"])
    def anyio_backend(self, request):
        return request.param


async def dial_tls(port, context, name):
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    plain = await anyio.connect_tcp("127.0.0.1", port)
    try:
        return await TLSStream.wrap(
            plain, server_side=False, hostname=name, ssl_context=context, standard_compatible=False
        )
    except BaseException:
        await plain.aclose()
        raise


@pytest.mark.parametrize("name", [None, "localhost"])
async def test_a_stranger_is_not_even_shown_a_certificate(spec, name):
    async with listen(spec) as node:
        with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
            await dial_tls(node.port, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), name)


@pytest.mark.parametrize("certified", [False, True])
async def test_the_server_name_alone_admits_nobody(spec, certified):
    foreign = Credentials(b"k" * 32, b"o" * 32).client
    context = foreign if certified else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    name = Credentials(b"k" * 32, SECRET).server_name
    async with listen(spec) as node, await dial_tls(node.port, context, name) as stream:
        with pytest.raises((ssl.SSLError, anyio.BrokenResourceError)):
            await stream.receive()


async def test_links_use_tls_1_3_and_certificates_that_are_valid_at_any_date(spec):
    async with linked(spec) as (near, _):
        assert near.connection.version() == "TLSv1.3"
        assert near.connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        certificate = x509.load_der_x509_certificate(near.connection.getpeercert(True))
        assert certificate.not_valid_before_utc < datetime.fromtimestamp(0, UTC)
        assert certificate.not_valid_after_utc.year == 9999


async def test_idle_and_garbled_callers_keep_no_member_out(spec, monkeypatch):
    monkeypatch.setattr(transport, "MAX_HANDSHAKES", 4)
    async with listen(spec) as node, listen(spec) as member:
        with ExitStack() as callers:
            for noise in [b"", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01"] * 4:
                callers.enter_context(socket.create_connection(("127.0.0.1", node.port))).send(
                    noise
                )
            near, far = await join(member, node)
            await near.send(b"in")
            assert await far.receive() == b"in"


async def test_a_length_over_the_limit_ends_the_link_before_its_body_comes(spec):
    async with linked(spec) as (near, far):
        near.connection.send((MAX_MESSAGE + 1).to_bytes(4))
        with pytest.raises(LinkError, match="over the limit"):
            await far.receive()


async def test_a_close_wakes_a_blocked_sender(spec):
    async def flood(link):
        with pytest.raises(LinkError):
            await link.send(bytes(MAX_MESSAGE))

    async with linked(spec) as (near, _), anyio.create_task_group() as tasks:
        tasks.start_soon(flood, near)
        await anyio.wait_all_tasks_blocked()
        await near.aclose()


async def test_loopback_is_offered_only_when_there_is_nothing_else(spec):
    async with listen(spec, bind_ip=None) as node, listen(spec) as other:
        hosts = [address.rpartition(":")[0] for address in node.addresses()]
        assert hosts == ["tcp://127.0.0.1"] or "tcp://127.0.0.1" not in hosts
        await other.connect(f"tcp://127.0.0.1:{node.port}")


async def test_a_wire_is_the_bare_connection_with_nothing_lost_or_left_over(spec):
    wires = {}

    async def make(link):
        wires[link] = await make_wire(link, spec.wiring)
        wires[link].socket.sendall(link.peer.encode())  # perhaps before the other has read the key

    async with linked(spec) as ends:
        async with anyio.create_task_group() as tasks:
            for end in ends:
                tasks.start_soon(make, end)
        with pytest.raises(LinkError, match="become a wire"):
            await ends[0].send(b"late")
    near, far = (wires[end] for end in ends)  # they outlive their links and transports
    assert near.sending_key == far.receiving_key != far.sending_key == near.receiving_key
    with near.socket, far.socket:
        for wire, sender in zip((far, near), ends, strict=True):
            assert wire.socket.recv(999) == sender.peer.encode()
            assert wire.socket.getblocking()
            assert wire.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


async def test_bare_bytes_right_behind_the_last_message_are_left_for_the_socket(spec):
    async with linked(spec) as (near, far):
        await near.send(b"last")
        with spec.wiring.strip(near) as sender:
            sender.sendall(b"bare")
            assert await far.receive() == b"last"
            with spec.wiring.strip(far) as receiver:
                assert receiver.recv(99) == b"bare"


async def test_a_probe_s_ends_take_turns_and_one_that_is_cancelled_frees_its_thread(spec):
    async with linked(spec) as ends:
        probes = [spec.wiring.probe(end) for end in ends]
    for near, far in probes, probes[::-1]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(far.answer)
            for size in 1, 256 << 10, 1_000_001:
                assert await near.burst(size) > 0
            assert len(await near.trips()) >= 3
            await near.finish()
    with anyio.move_on_after(0.01) as patience:
        await near.answer()
    assert patience.cancelled_caught
    with pytest.raises(LinkError, match="closed it"):
        await far.answer()
    for probe in probes:
        await probe.aclose()


@pytest.mark.parametrize(
    ("folders", "radio"),
    [
        (["lo/queues"], False),
        (["lo/wireless"], True),
        (["lo/lower_wlan0/phy80211"], True),
        (["lo/lower_wlan0/phy80211", "lo/lower_eth0"], False),
        (["wlan0/wireless"], False),
    ],
)
async def test_wifi_is_told_by_the_route_s_interface(spec, tmp_path, monkeypatch, folders, radio):
    monkeypatch.setattr(wireless, "INTERFACES", tmp_path)
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    async with linked(spec) as ends:
        assert [await spec.wiring.wireless(end) for end in ends] == [radio, radio]
