"""A mixture of experts reads far more weights for a prompt's chunk than for one token."""

import pytest
from msgspec.structs import replace

from core.mesh.cluster import model
from fake_ring import fake_ring, job
from stagemesh.testing import FakeBackend


@pytest.fixture
def sparse(monkeypatch):
    """Makes every fake model a mixture. Lists the widths that it was assessed for."""
    widths, assess = [], FakeBackend.assess

    async def assess_sparse(self, model, options):
        widths.append(options.width)
        experts = (model.manifest.blobs[-1].name,)
        return replace(await assess(self, model, options), expert_blobs=experts)

    monkeypatch.setattr(FakeBackend, "assess", assess_sparse)
    return widths


@pytest.fixture
def backend(tmp_path):
    return FakeBackend(tmp_path, layers=4, frame_seconds=0.1, token_seconds=0.004)


def test_its_frames_are_as_wide_on_a_cpu_as_on_a_gpu(cluster, sparse):
    async def scenario():
        head = await cluster.add("a", model(split=False, ctx_size=1024, parallel=1))
        await head.ready()
        assert await head.ask().is_right()

    cluster.run(scenario)
    assert sparse == [128, 512]


async def test_a_lone_prompt_is_read_in_fewer_chunks(cluster, backend, sparse, monkeypatch):
    async def chunks():
        async with fake_ring(backend, stages=1, width=512) as ring:
            await ring.ask(job("x" * 500, 1))
            return ring.counters.windows

    assert await chunks() == 2
    monkeypatch.undo()
    assert await chunks() == 5


async def test_a_prompt_beside_another_stream_is_still_cut_short(cluster, backend, sparse):
    async with fake_ring(backend, stages=1, parallel=2, width=512) as ring:
        story, _ = await ring.ask_all([job("hello", 60), job("x" * 3000, 1)])
    assert story.longest_gap < 1
