import anyio
import pytest

from stagemesh.testing.network import Network
from stagemesh.testing.transport_suite import TransportSuite, expect_end, join, listen, send_all

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]


class TestMemory(TransportSuite):
    @pytest.fixture
    def spec(self):
        return Network(delay=0.001, jitter=0.001).spec("127.0.0.1")


async def test_jitter_delays_messages_and_keeps_their_order():
    network = Network()
    network.delay("a", "b", 0.5, jitter=0.25)
    messages = [bytes([number]) for number in range(50)]
    async with listen(network.spec("a")) as a, listen(network.spec("b")) as b:
        near, far = await join(a, b)
        start = anyio.current_time()
        await send_all(near, messages)
        assert [await far.receive() for _ in messages] == messages
        assert 0.7 < anyio.current_time() - start <= 0.75


async def test_a_cut_is_silent_until_it_heals_and_a_kill_is_not():
    network = Network()
    async with listen(network.spec("a")) as a, listen(network.spec("b")) as b:
        near, far = await join(a, b)
        network.cut("a", "b")
        await near.send(b"held")
        with pytest.raises(TimeoutError), anyio.fail_after(3600):
            await far.receive()
        network.heal("a", "b")
        assert await far.receive() == b"held"
        network.kill("a")
        await expect_end(far)
        assert network.open_links() == 0
