"""iroh multicasts by itself, so `test_quic.py` runs this file in a network namespace."""

from contextlib import AsyncExitStack, suppress

import anyio
import iroh
import psutil
import pytest
from iroh import iroh_ffi

from stagemesh import LinkError, UsageError
from stagemesh.testing.transport_suite import SECRET, TransportSuite, join, listen
from stagemesh_quic import admission, binding, stagemesh_transports, transport

pytestmark = pytest.mark.anyio


@pytest.fixture
def spec():
    up = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    assert up == ["lo"], "this must run with no route out"
    return stagemesh_transports()[0]


class TestQuic(TransportSuite):
    pass


@pytest.mark.parametrize("size", [0, 1, 12, 13, 70_000])
def test_the_bulk_copy_writes_what_the_binding_reads_back(size):
    binding.copy_in_bulk()
    assert iroh_ffi._UniffiRustBufferBuilder.write is binding._write
    value = bytes(n % 251 for n in range(size))
    converter = iroh_ffi._UniffiFfiConverterSequenceBytes
    assert converter.lift(converter.lower([b"x", value, b"y"])) == [b"x", value, b"y"]


async def test_the_protocol_name_alone_admits_nobody(spec, monkeypatch):
    monkeypatch.setattr(transport, "protocol_name", lambda _: admission.protocol_name(SECRET))
    async with listen(spec) as a, listen(spec, lambda: b"o" * 32) as stranger, listen(spec) as b:
        with pytest.raises(LinkError):
            await stranger.connect(a.addresses()[0])
        _, first_accepted = await join(b, a)
        assert first_accepted.peer in b.addresses()[0]


async def test_the_oldest_silent_knock_makes_way(spec, monkeypatch):
    monkeypatch.setattr(admission, "MAX_STRANGERS", 2)
    monkeypatch.setattr(admission, "KNOCK_SECONDS", 3600)
    async with listen(spec) as node, listen(spec) as member, AsyncExitStack() as stack:
        callers = [
            await stack.enter_async_context(await anyio.connect_tcp("127.0.0.1", node.port))
            for _ in range(5)
        ]
        for caller in callers[:3]:
            with anyio.fail_after(30), pytest.raises(anyio.EndOfStream):
                await caller.receive()
        await member.connect(f"quic://127.0.0.1:{node.port}")


async def test_the_oldest_unfinished_handshake_makes_way(spec, monkeypatch):
    monkeypatch.setattr(admission, "MAX_STRANGERS", 2)
    monkeypatch.setattr(transport, "HANDSHAKE_SECONDS", 3600)
    async with listen(spec) as node, listen(spec) as member:
        target = await transport._resolve(node.addresses()[0], SECRET)
        name = admission.protocol_name(SECRET)
        silent = [await member._endpoint.connect(target, name) for _ in range(5)]
        with anyio.fail_after(20):
            for connection in silent[:3]:
                await connection.closed()
        assert silent[-1].close_reason() is None
        await join(member, node)


async def test_a_crowd_of_unfinished_handshakes_leaves_none_open(spec, monkeypatch):
    monkeypatch.setattr(admission, "MAX_STRANGERS", 2)
    monkeypatch.setattr(transport, "HANDSHAKE_SECONDS", 3600)
    async with listen(spec) as node, listen(spec) as member:
        target = await transport._resolve(node.addresses()[0], SECRET)
        waiting = set(range(200))

        async def call(number):
            await anyio.sleep(number / 1000)
            with suppress(iroh.IrohError):
                connection = await member._endpoint.connect(target, admission.protocol_name(SECRET))
                await connection.closed()
            waiting.remove(number)
            if len(waiting) == 2:
                tasks.cancel_scope.cancel()

        with anyio.move_on_after(20):
            async with anyio.create_task_group() as tasks:
                for number in waiting:
                    tasks.start_soon(call, number)
        assert len(waiting) <= 2


@pytest.mark.parametrize("relay", ["relay.example", "https://"])
async def test_a_relay_that_is_not_a_url_is_refused(spec, relay):
    with pytest.raises(UsageError, match="--relay"):
        await listen(spec, relays=(relay,)).__aenter__()


async def test_a_relay_that_is_down_leaves_direct_links_working(spec, monkeypatch):
    monkeypatch.setattr(transport, "RELAY_SECONDS", 0.1)
    async with listen(spec, relays=("http://127.0.0.1:1",)) as a, listen(spec) as b:
        near, far = await join(b, a)
        await near.send(b"direct")
        assert await far.receive() == b"direct"


def test_relays_are_off_unless_named():
    assert transport._relay_mode(()).relay_map().is_empty()
    public = iroh.RelayMode.default_mode().relay_map().urls()
    assert transport._relay_mode(["default"]).relay_map().urls() == public != []
