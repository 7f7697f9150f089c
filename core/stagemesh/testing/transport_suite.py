"""What the core relies on in a transport, as tests for pytest with anyio's plugin."""

import random
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio
import pytest

from stagemesh.errors import LinkError, NotAdmittedError
from stagemesh.runtime.peers.state import node_id
from stagemesh.transport import MAX_MESSAGE, Link, Transport, TransportContext, TransportSpec

SECRET = b"s" * 32
OTHER_SECRET = b"o" * 32


def listen(
    spec: TransportSpec, secret: Callable[[], bytes] = lambda: SECRET, **fields: Any
) -> AbstractAsyncContextManager[Transport]:
    fields = {"key": secrets.token_bytes(32), "bind_ip": "127.0.0.1"} | fields
    return spec.open(TransportContext(secret=secret, **fields))


async def join(dialler: Transport, listener: Transport) -> tuple[Link, Link]:
    return await dialler.connect(listener.addresses()[0]), await listener.accept()


@asynccontextmanager
async def linked(spec: TransportSpec) -> AsyncIterator[tuple[Link, Link]]:
    async with listen(spec) as a, listen(spec) as b:
        yield await join(a, b)


async def send_all(link: Link, messages: list[bytes], then_close: bool = False) -> None:
    for message in messages:
        await link.send(message)
    if then_close:
        await link.aclose()


async def expect_end(link: Link) -> None:
    with pytest.raises(LinkError):
        await link.receive()


class TransportSuite:
    """Subclass it, with the fixture `spec`: a transport that can listen on 127.0.0.1."""

    pytestmark = pytest.mark.anyio

    async def test_each_end_learns_the_key_of_the_other(self, spec: TransportSpec) -> None:
        keys = b"a" * 32, b"b" * 32
        async with listen(spec, key=keys[0]) as a, listen(spec, key=keys[1]) as b:
            near, far = await join(a, b)
            assert (far.peer, near.peer) == tuple(map(node_id, keys))

    async def test_messages_arrive_whole_and_in_order_both_ways(self, spec: TransportSpec) -> None:
        sizes = [0, 1, 4096, 16380, 16384, 16385, 0, 3_000_000, *range(200)]
        messages = [random.Random(size).randbytes(size) for size in sizes]
        async with linked(spec) as ends, anyio.create_task_group() as tasks:
            for end in ends:
                tasks.start_soon(send_all, end, messages)
            for end in ends:
                assert [await end.receive() for _ in messages] == messages

    async def test_the_longest_message_passes_and_a_longer_one_ends_the_link(
        self, spec: TransportSpec
    ) -> None:
        async with linked(spec) as (near, far):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(near.send, bytes(MAX_MESSAGE))
                assert len(await far.receive()) == MAX_MESSAGE
            with pytest.raises(LinkError):
                await near.send(bytes(MAX_MESSAGE + 1))
            await expect_end(far)

    async def test_what_was_sent_before_a_close_is_delivered(self, spec: TransportSpec) -> None:
        messages = [bytes([number]) * 100_000 for number in range(40)]
        async with linked(spec) as (near, far), anyio.create_task_group() as tasks:
            await far.send(b"never read")
            tasks.start_soon(send_all, near, messages, True)
            assert [await far.receive() for _ in messages] == messages
            await expect_end(far)

    async def test_a_close_wakes_both_ends_and_is_final(self, spec: TransportSpec) -> None:
        async with linked(spec) as (near, far):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(expect_end, near)
                tasks.start_soon(expect_end, far)
                await anyio.wait_all_tasks_blocked()
                with anyio.CancelScope() as scope:
                    scope.cancel()
                    await near.aclose()
            await near.aclose()
            with pytest.raises(LinkError):
                await near.send(b"late")

    async def test_a_cancelled_receive_loses_nothing(self, spec: TransportSpec) -> None:
        messages = [bytes([number]) * 1_000_000 for number in range(4)]
        received: list[bytes] = []
        async with linked(spec) as (near, far), anyio.create_task_group() as tasks:
            tasks.start_soon(send_all, near, messages)
            while len(received) < len(messages):
                with anyio.move_on_after(0.0005):
                    received.append(await far.receive())
        assert received == messages

    async def test_a_link_that_nobody_reads_holds_up_no_other(self, spec: TransportSpec) -> None:
        async with listen(spec) as a, listen(spec) as b, anyio.create_task_group() as tasks:
            clogged, _ = await join(a, b)
            tasks.start_soon(send_all, clogged, [bytes(4 << 20)] * 8)
            near, far = await join(a, b)
            for _round in range(50):
                await near.send(b"beat")
                assert await far.receive() == b"beat"
            tasks.cancel_scope.cancel()

    async def test_links_end_with_their_transport(self, spec: TransportSpec) -> None:
        async with listen(spec) as a:
            async with listen(spec) as b:
                near, _ = await join(a, b)
            await expect_end(near)

    async def test_another_secret_is_neither_admitted_nor_trusted(
        self, spec: TransportSpec
    ) -> None:
        key = b"m" * 32
        async with (
            listen(spec) as a,
            listen(spec, lambda: OTHER_SECRET) as stranger,
            listen(spec, key=key) as member,
        ):
            with pytest.raises(NotAdmittedError):
                await stranger.connect(a.addresses()[0])
            with pytest.raises(NotAdmittedError):
                await stranger.connect(f"{spec.name}://127.0.0.1:{a.port}")
            with pytest.raises(NotAdmittedError):
                await a.connect(stranger.addresses()[0])
            _, first_accepted = await join(member, a)
            assert first_accepted.peer == node_id(key)

    async def test_a_host_and_port_are_enough_to_dial(self, spec: TransportSpec) -> None:
        key = b"b" * 32
        async with listen(spec) as a, listen(spec, key=key) as b:
            link = await a.connect(f"{spec.name}://127.0.0.1:{b.port}")
            assert link.peer == node_id(key)

    @pytest.mark.parametrize("place", ["127.0.0.1:1", "", "127.0.0.1", "127.0.0.1:port", "[:9"])
    async def test_a_dead_or_malformed_address_is_a_link_error(
        self, spec: TransportSpec, place: str
    ) -> None:
        async with listen(spec) as a:
            with pytest.raises(LinkError) as raised:
                await a.connect(f"{spec.name}://{place}")
            assert not isinstance(raised.value, NotAdmittedError)

    async def test_an_advertised_address_is_the_only_one(self, spec: TransportSpec) -> None:
        async with listen(spec, advertise="localhost:7") as a:
            (address,) = a.addresses()
            assert address.startswith(f"{spec.name}://")
            assert address.endswith("localhost:7")

    async def test_a_busy_port_is_an_os_error(self, spec: TransportSpec) -> None:
        async with listen(spec) as a:
            with pytest.raises(OSError, match="in use"):
                await listen(spec, bind_port=a.port).__aenter__()
