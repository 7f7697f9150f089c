"""Nodes with simulated cards."""

from contextlib import asynccontextmanager

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import model, until
from stagemesh import Device, Footprint, UsageError
from stagemesh.placement.offload import Offload
from stagemesh.runtime.models.preview import Question
from stagemesh.testing import FakeBackend


@pytest.fixture
def cards(monkeypatch):
    """Gives every node a card that holds most of a model. Lists what each stage was told."""
    told = []
    probe, stage = FakeBackend.probe, FakeBackend.stage

    async def probe_with_card(self, hardware):
        machine = await probe(self, hardware)
        devices = (Device("GPU0", "fake", True, 8000, 8000), *machine.devices)
        return replace(machine, devices=devices, speed=1e6, cpu_speed=1e4)

    @asynccontextmanager
    async def telling(self, model, layers, options, hardware, progress):
        told.append((len(layers), sum(hardware.gpu_shares), hardware.max_vram))
        async with stage(self, model, layers, options, hardware) as opened:
            yield opened

    monkeypatch.setattr(FakeBackend, "probe", probe_with_card)
    monkeypatch.setattr(FakeBackend, "stage", telling)
    return told


def test_a_model_that_spills_moves_to_a_card_that_joins(cluster, cards):
    async def scenario():
        head = await cluster.add("a", model(split=False, ctx_size=256, parallel=1))
        await head.ready()
        await cluster.add("b")
        await until(lambda: len(head.layout()) == 2)
        await head.ready()
        assert await head.ask().is_right()

    cluster.run(scenario)
    alone, *split = cards
    assert 0 < alone[1] < alone[0]
    assert [layers - on_card for layers, on_card, _ in split] == [0, 0]


def test_a_second_model_is_told_that_the_card_is_full(cluster, cards):
    async def scenario():
        first, second = (model(ref, split=False, ctx_size=256) for ref in ("fake", "fake:2"))
        node = await cluster.add("a", first, second)
        await until(lambda: node.node.status().ready)

    cluster.run(scenario)
    assert min(cards)[1:] == (0, 0)


@pytest.fixture
def measured(cards, monkeypatch):
    """Each card needs 2,000 bytes more than the arithmetic says. Lists the layers that it sized."""
    sized = []

    async def measure(self, model, layers, options, hardware, share):
        await self.assess(model, options)  # which reads the header
        if self.broken:
            self.broken = False
            raise UsageError("it crashed")
        sized.append(count := sum(hardware.gpu_shares))
        return Footprint(1024 * (len(layers) - count), (2000 + 1100 * count,))

    monkeypatch.setattr(FakeBackend, "measure", measure)
    return sized


SMALL = {"ctx_size": 256, "parallel": 1}


def test_a_plan_is_made_again_until_it_fits_as_measured_and_is_remembered(cluster, cards, measured):
    async def scenario():
        node = await cluster.add("a", model(split=False, **SMALL))
        await node.ready()
        await node.kill()
        await (await node.start()).ready()

    cluster.run(scenario)
    assert measured == [6, 6, 6, 4]  # with two spare slots, one and none
    assert cards == [(8, 4, 6400)] * 2


def test_a_worker_measures_its_own_stage_even_of_a_model_that_is_not_served(cluster, measured):
    async def scenario():
        head = await cluster.add("a")
        await cluster.add("b")
        await anyio.sleep(3)
        members = (await head.node.plan(Question("fake", **SMALL))).plan.members
        assert [member.offload for member in members] == [Offload((4,), (6400,))] * 2

    cluster.run(scenario)


def test_a_stage_that_cannot_be_measured_is_estimated(cluster, cards, measured):
    async def scenario():
        await (
            await cluster.add("a", model(split=False, **SMALL), backend={"broken": True})
        ).ready()

    cluster.run(scenario)
    assert (measured, cards[0][1]) == ([], 6)
