"""A link has a bandwidth, which is measured, shown, and counted in plans and frames."""

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import HALF, Cluster, model
from stagemesh import UsageError
from stagemesh.decoding.controller import chunk_length, refill_pays
from stagemesh.decoding.costs import Costs
from stagemesh.decoding.frames import Visit
from stagemesh.testing.backend import FakeBackend

MBIT = 125_000


@pytest.mark.parametrize(("mbit", "delay"), [(1, 0.05), (10, 0.01), (940, 0.0002)])
async def test_each_direction_is_measured(cluster, mbit, delay):
    cluster.network.delay("a", "b", delay)
    cluster.network.limit("a", "b", mbit * MBIT)
    cluster.network.limit("b", "a", 4 * mbit * MBIT)
    nodes = [await cluster.add(name) for name in "ab"]
    await anyio.sleep(10)
    found = [member.node.status().peers[0].mbit for member in nodes]
    assert found == pytest.approx([mbit, 4 * mbit], rel=0.15)


@pytest.mark.parametrize(("slow", "chosen"), ["bc", "cb"])
async def test_a_plan_goes_round_a_narrow_link(cluster, monkeypatch, slow, chosen):
    async def with_wide_rows(*arguments, assess=FakeBackend.assess):
        return replace(await assess(*arguments), row_bytes=32768)

    monkeypatch.setattr(FakeBackend, "assess", with_wide_rows)
    cluster.network.limit("a", slow, 2 * MBIT)
    assert (await cluster.serve("bc", max_memory=HALF)).layout() == ["a", chosen]


@pytest.mark.parametrize(
    ("exact", "known", "message"),
    [(True, ("f32", "q8"), "--exact cannot hold"), (None, ("f32",), "no --activation-type q8")],
)
def test_rounded_activations_are_refused_with_the_cause(tmp_path, exact, known, message):
    cluster = Cluster(tmp_path, activation_types=known)
    with pytest.RaisesGroup(pytest.RaisesExc(UsageError, match=message), flatten_subgroups=True):
        cluster.run(lambda: cluster.serve("", model(activation_type="q8", exact=exact)))


def costs_with_a_link(seconds_a_token):
    def trip(width):
        busy = 0.01 + width / 10_000
        return [Visit(width, 0, busy)] * 2, 2 * busy + 0.02 + width * seconds_a_token

    return Costs.measured([trip(width) for width in (1, 4, 16, 128)]), trip


def test_a_link_that_is_slower_than_every_stage_sets_the_pace():
    (wide, _), (narrow, trip) = costs_with_a_link(0), costs_with_a_link(0.02)
    assert (wide.pace(64), narrow.pace(64)) == pytest.approx((0.0164, 1.28))
    assert chunk_length(narrow, 8000, 128) < 20 < chunk_length(wide, 8000, 128)
    assert refill_pays(wide, 32, 0.5, [0.1], alone=True)
    assert not refill_pays(narrow, 32, 0.5, [0.1], alone=True)

    depth, (visits, seconds) = narrow.depth(16), trip(16)
    for _ in range(100):  # each has queued behind all the others in flight
        narrow.observe(visits, seconds + (narrow.depth(16) - 1) * narrow.pace(16))
    assert narrow.depth(16) == depth <= 4
