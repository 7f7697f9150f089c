"""Nodes with simulated cards."""

from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from core.mesh.cluster import model, until
from stagemesh import Device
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
