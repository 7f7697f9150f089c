"""Stages that run out of memory."""

import math
import time
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import HALF, MEMORY, PROMPT, model, until
from stagemesh import Device, NoMemoryError, system
from stagemesh.runtime.serving import shortages
from stagemesh.testing import FakeBackend
from stagemesh.testing.stage import FakeStage

FITTED = {"ctx_size": None, "parallel": None}


def lent(member):
    return sum(lease.ram for lease in member.node.advert().lent.values())


def capacity(member):
    return member.node.advert().capacity


@pytest.fixture
def memory(cluster, monkeypatch):
    """A node's stages fail while it lends more than its `room`, or when they meet the `glutton`.

    `free` is what the system says is.
    """
    memory = SimpleNamespace(room={}, free=10 * MEMORY, glutton=None, failures=0)
    spend = FakeStage._spend

    async def spend_or_fail(self, windows, activations):
        await spend(self, windows, activations)
        (member,) = (each for each in cluster.members.values() if each.backend is self._backend)
        greedy = any(memory.glutton in window.tokens for window in windows)
        if greedy or lent(member) > memory.room.get(member.name, math.inf):
            memory.failures += 1
            raise NoMemoryError("it is full")

    monkeypatch.setattr(FakeStage, "_spend", spend_or_fail)
    monkeypatch.setattr(shortages, "free_memory", lambda: memory.free)
    return memory


async def test_a_load_goes_on_with_smaller_sizes_however_many_tries_it_takes(cluster, memory):
    cluster.backend["layer_bytes"], memory.room["a"] = 64, 1800
    head = await cluster.serve("", model(**FITTED))
    assert memory.failures >= 4
    assert head.model().parallel == 1
    assert await head.ask().is_right()


async def test_an_answer_goes_on_with_fewer_slots_if_nothing_else_fits(cluster, memory):
    head = await cluster.serve("", model(**FITTED))
    before, reply = head.model(), head.ask()
    await until(lambda: reply.text)
    memory.room["a"] = 0.8 * lent(head)
    assert await reply.is_right()
    assert head.model().ctx_size == before.ctx_size
    assert head.model().parallel < before.parallel


@pytest.mark.parametrize("mode", ["layer", "tensor"])
@pytest.mark.parametrize("short", "ab")
async def test_the_other_node_takes_more_and_the_sizes_stay(cluster, memory, short, mode):
    cluster.backend["divides"] = True
    head = await cluster.serve("b", model(split=True, split_mode=mode), max_memory=HALF + 2000)
    assert head.layout() == {"layer": ["a", "b"], "tensor": ["ab"]}[mode]
    reply = head.ask()
    await until(lambda: reply.text)
    memory.room[short] = 0.9 * lent(cluster[short])
    assert await reply.is_right()
    assert reply.pause < 5
    assert 0 < lent(cluster[short]) <= memory.room[short]
    assert head.model().counters.failovers == 1
    assert len(head.layout()) == {"layer": 2, "tensor": 1}[mode]


async def test_memory_that_another_program_took_is_lent_again_once_it_is_free(cluster, memory):
    head = await cluster.serve("", model(**FITTED))
    memory.room["a"] = memory.free = 14_000
    assert await head.ask().is_right()
    assert (memory.failures, capacity(head)) == (1, 12_600)
    memory.free = 1000
    await anyio.sleep(30)
    assert capacity(head) == 12_600
    memory.free = 10 * MEMORY
    await until(lambda: capacity(head) == MEMORY, seconds=shortages.LOOK_SECONDS, every=5)


async def test_a_model_that_cannot_run_with_less_has_the_memory_tried_again(cluster, memory):
    head = await cluster.serve("", model(prefix_cache=False))
    memory.room["a"], reply = 0, head.ask()
    await until(lambda: head.model().state == "waiting")
    memory.room.clear()
    assert await reply.is_right()

    memory.room["a"], memory.failures = 0, 0
    head.ask()
    await anyio.sleep(100)
    assert memory.failures == 2  # at once, and after 80 s


async def test_the_next_start_remembers_a_wrong_plan_for_a_while(cluster, memory, tmp_path):
    head = await cluster.serve("", model(**FITTED))
    await head.kill()
    head.state.folder, memory.room["a"] = tmp_path, 14_000
    await (await head.start()).ready()
    failures, less = memory.failures, capacity(head)
    assert less < 14_000 / shortages.KEPT

    await head.kill()
    head.state.clock = lambda: time.time() + 600
    await (await head.start()).ready()
    assert (memory.failures, capacity(head)) == (failures, less)

    await head.kill()
    head.state.clock = lambda: time.time() + shortages.LATE_SECONDS + 60
    assert capacity(await head.start()) == MEMORY


async def test_layers_leave_a_card_that_is_taken_and_return_to_it(cluster, monkeypatch):
    card, probe, spend = SimpleNamespace(free=20_000), FakeBackend.probe, FakeStage._spend

    async def with_card(self, hardware):
        gpu = Device("GPU0", "fake", True, card.free, card.free)
        return replace(await probe(self, hardware), devices=(gpu,), speed=1e6, cpu_speed=1e4)

    def on_card():
        return sum(sum(lease.vram) for lease in cluster["a"].node.advert().lent.values())

    async def spend_or_fail(*arguments):
        await spend(*arguments)
        if on_card() > card.free:
            raise NoMemoryError("it is full", ["GPU0"])

    monkeypatch.setattr(FakeBackend, "probe", with_card)
    monkeypatch.setattr(FakeStage, "_spend", spend_or_fail)
    head = await cluster.serve("", model())
    whole, card.free = on_card(), 5000
    assert await head.ask().is_right()
    assert 0 < on_card() <= 4500
    card.free = 20_000
    await until(lambda: on_card() == whole, seconds=60, every=2)
    assert head.model().counters.failovers == 1


async def test_a_request_that_always_runs_out_is_given_up(cluster, memory):
    head = await cluster.serve("", model(**FITTED))
    memory.glutton = ord("#")
    glutton = head.ask(PROMPT + "#")
    assert (await glutton.end()).error.status in (500, 503)
    assert 3 <= memory.failures <= 5
    assert await head.ask().is_right()


def test_a_mac_counts_cached_files_as_free(monkeypatch):
    pages = {"free": 1 << 20, "purgeable": 1 << 10, "pageable_external": 1 << 30}
    known = {f"vm.page_{kind}_count": n for kind, n in pages.items()} | {"hw.pagesize": 16384}
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system, "sysctl", lambda *names: [known[name] for name in names])
    assert system.available_memory() == 16384 * sum(pages.values())
