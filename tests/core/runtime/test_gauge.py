"""Which way to a peer is used, and what is known of it."""

import random

import anyio
import pytest

from core.runtime.test_membership import mesh, round_trip  # noqa: F401
from stagemesh import LinkError
from stagemesh.runtime.peers import gauge, measuring
from stagemesh.runtime.peers.measuring import LinkProbe, bandwidth, jittery
from stagemesh.testing.network import Network

# ruff: noqa: F811
pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]
MBIT = 125_000


def lan(name="memory", rtt=0.0002, mbit=2500):
    network = Network(delay=rtt / 2, name=name)
    for hosts in "ab", "ba":
        network.limit(*hosts, mbit * MBIT)
    return network


@pytest.fixture
def bursts(monkeypatch):
    sizes, burst = [], LinkProbe.burst
    monkeypatch.setattr(LinkProbe, "burst", lambda p, size: sizes.append(size) or burst(p, size))
    return sizes


@pytest.mark.parametrize("first", [{"rtt": 0.004}, {"mbit": 100}, "wifi"])
async def test_the_fastest_address_is_used_and_watched_though_another_answered_first(mesh, first):
    mesh.network = lan(**{} if first == "wifi" else first)
    if first == "wifi":
        mesh.network.wireless("b")
    mesh.others = [cable := lan("cable")]
    a, b = await mesh.form("ab")
    assert a.peers()[b.id].transport == "memory"
    await anyio.sleep(2)
    for node, other in (a, b), (b, a):
        peer = node.peers()[other.id]
        assert (peer.transport, peer.wifi, peer.wirable) == ("cable", False, True)
        assert (peer.rtt, peer.rate) == pytest.approx((0.0002, 2500 * MBIT), rel=0.02)
        link = await round_trip(node, other)
    assert mesh.network.open_links() == 1

    cable.cut("a", "b")
    with pytest.raises(LinkError), anyio.fail_after(8):
        await link.receive()
    await anyio.sleep(5)
    await round_trip(a, b)


async def test_either_end_s_wifi_is_known_to_every_node(mesh):
    mesh.network.wireless("b")
    a, b, c = await mesh.form("abc")
    await anyio.sleep(3)
    assert [a.peers()[b.id].wifi, b.peers()[a.id].wifi, a.peers()[c.id].wifi] == [True, True, False]
    assert (a.peers()[c.id].wifis, a.peers()[c.id].wirables) == ({b.id}, {a.id, b.id})


async def test_a_lan_is_measured_again_but_never_during_an_answer(mesh, bursts, monkeypatch):
    monkeypatch.setattr(gauge, "NEAR_AGAIN_SECONDS", 40)
    mesh.network = lan()
    a, b = await mesh.form("ab")
    await anyio.sleep(20)
    for hosts in "ab", "ba":
        mesh.network.limit(*hosts, 100 * MBIT)
    mesh.idle = False
    bursts.clear()
    await anyio.sleep(90)
    assert not bursts
    mesh.idle = True
    await anyio.sleep(50)
    assert a.peers()[b.id].rate == pytest.approx(100 * MBIT, rel=0.02)


async def test_a_far_link_is_spared_and_its_second_address_gets_no_bursts(mesh, bursts):
    mesh.network, mesh.others = lan(rtt=0.04, mbit=10), [lan("other", rtt=0.04)]
    await mesh.form("ab")
    await anyio.sleep(gauge.NEAR_AGAIN_SECONDS + 60)
    assert bursts.count(measuring.LEAST_BURST) == 2
    assert sum(bursts) < 1 << 20


async def test_bursts_that_wait_for_a_processor_do_not_lower_the_bandwidth():
    class Crowded:
        calls = 0

        async def burst(self, size):
            self.calls += 1
            return 0.0002 + size / (2500 * MBIT) + 0.004 * (self.calls % 3) ** 2

    assert await bandwidth(Crowded(), 0.0002, lambda: True) == pytest.approx(2500 * MBIT)


@pytest.mark.parametrize(
    ("least", "spread", "wireless"),
    [(0.0015, 0.004, True), (0.0002, 0.01, False), (0.0015, 0.0002, False), (0.03, 0.004, False)],
)
def test_jitter_shows_a_radio_but_not_a_busy_processor_or_a_long_way(least, spread, wireless):
    draw = random.Random(0)
    assert jittery([least, *(least + draw.uniform(0, spread) for _ in range(40))]) == wireless
