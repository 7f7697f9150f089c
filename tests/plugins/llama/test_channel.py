"""A call to a child holds up the node for no longer than its socket's buffer takes to fill."""

import random
import socket
import tracemalloc

import anyio
import pytest
from anyio import to_thread

from stagemesh_llama.channel import ANSWER, Channel, send

pytestmark = pytest.mark.anyio


async def test_a_long_call_arrives_whole_and_its_bulk_is_not_copied():
    pick = random.Random(0)
    body, bulk = pick.randbytes(700_000), pick.randbytes(3_000_000)
    arrived = bytearray(12 + len(body) + len(bulk))
    ours, theirs = socket.socketpair()

    def child():
        theirs.recv_into(arrived, 0, socket.MSG_WAITALL)
        send(theirs, ANSWER, b"done")

    with ours, theirs:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(to_thread.run_sync, child)
            tracemalloc.start()
            try:
                assert (await Channel(ours).call(body, bulk)).body == b"done"
                assert tracemalloc.get_traced_memory()[1] < len(bulk) / 2
            finally:
                tracemalloc.stop()
    assert arrived[12:] == body + bulk
