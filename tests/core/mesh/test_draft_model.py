"""How a head finds, fits and loses its draft model."""

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import PROMPT, SEEDED, Copier, Member, model, until
from core.mesh.guests import pull
from stagemesh import Finished, Generate, ProposerSpec
from stagemesh.config.strategy import resolve_strategy
from stagemesh.runtime.models.draft_model import RETRY_SECONDS
from stagemesh.runtime.models.preview import Question
from stagemesh.runtime.plugins import Plugins
from stagemesh.testing import FakeBackend, FakeTokenizer
from stagemesh_draft import stagemesh_proposers

(DRAFT,) = stagemesh_proposers()
PLUGINS = Plugins(proposers={"copier": ProposerSpec("copier", Copier, inline=True), "draft": DRAFT})
LAYERS = {"tiny": 1, "small": 2, "foreign": 3, "middling": 5}
"""Of a tenth of the served model's bytes, about a quarter, a half, three quarters and more."""


class Family(FakeBackend):
    """The model `fake`, and smaller ones that are as much quicker. `foreign` has other tokens."""

    def __init__(self, folder):
        super().__init__(folder, frame_seconds=0.1, token_seconds=0.004)
        quick = {"layer_bytes": 200, "frame_seconds": 0.008, "token_seconds": 0.0005}
        self.relatives = {n: FakeBackend(self.folder, layers=n, **quick) for n in LAYERS.values()}

    def model(self, ref="fake"):
        layers = LAYERS.get(self.identify(ref))
        return self.relatives[layers].model(ref) if layers else super().model(ref)

    def _of(self, model):
        return self.relatives.get(model.manifest.layers) or super()

    async def assess(self, model, options):
        return await self._of(model).assess(model, options)

    def stage(self, model, layers, options, hardware, progress):
        return self._of(model).stage(model, layers, options, hardware)

    async def tokenizer(self, model, chat_template=None):
        tokenizer = FakeTokenizer()
        if model.manifest.layers == LAYERS["foreign"]:
            tokenizer.piece = lambda token: b"?"
        return tokenizer


async def serve(cluster, stored=(), max_memory=100_000, split=False, **table):
    served = replace(model(split=split), strategy=resolve_strategy(table, PLUGINS))
    head = cluster.members["a"] = Member(cluster, "a", (served,), {}, {"max_memory": max_memory})
    head.backend = Family(cluster.folder / "source")
    await pull(head, *stored)
    head.backend.resolves = 0
    await head.start()
    return head


async def accepted(head):
    reply = head.ask()
    assert await reply.is_right()
    return reply.timings.draft_n_accepted


async def test_auto_takes_the_best_stored_model_with_the_same_tokens_and_fetches_none(cluster):
    head = await serve(cluster, stored=LAYERS)
    await head.ready()
    assert (head.model().speculative_draft_model, head.backend.resolves) == ("small", 1)
    assert await accepted(head) > 75
    assert "small drafts on the head" in (await head.node.plan(Question("fake"))).drafts
    other = await head.node.plan(Question("fake", draft_model="fake:other"))
    assert (other.running, other.drafts.split()[0]) == (False, "other")


async def test_a_named_one_is_used_and_its_memory_and_time_are_counted(cluster):
    await cluster.add("b")
    head = await serve(cluster, stored=["small"], split=True, draft_model="fake:middling")
    assert await head.ready() == ["a", "b"]
    status = head.model()
    assert status.speculative_draft_model == "middling"
    assert status.stages[0].layer_end < 4
    assert head.lent > status.stages[0].memory + 5 * 200
    assert await accepted(head) > 75


async def test_one_that_does_not_fit_is_left_out_unless_it_was_named(cluster):
    head = await serve(cluster, stored=["small"], max_memory=9500)
    await head.ready()
    assert not head.model().speculative_draft_model
    assert "small could draft" in head.model().speculative_reason
    assert await accepted(head) == 0
    await head.kill()

    head = await serve(cluster, max_memory=9500, draft_model="fake:small")
    await until(lambda: head.model().state == "waiting")
    assert "more memory" in head.model().reason


async def test_its_crash_costs_drafts_until_it_has_started_again(cluster):
    head = await serve(cluster, draft_model="fake:small")
    await head.ready()
    small = head.backend.relatives[LAYERS["small"]]
    small.broken = True
    assert await accepted(head) == 0
    small.broken = False
    await anyio.sleep(RETRY_SECONDS + 1)
    assert await accepted(head) > 75
    assert head.model().counters.failovers == 0


@pytest.mark.parametrize(("strategy", "drafts"), [("copier", True), ("disabled", False)])
async def test_a_prediction_is_drafted_and_counted(cluster, strategy, drafts):
    head = await serve(cluster, strategy=strategy)
    await head.ready()
    text = head.backend.plain_text(PROMPT, SEEDED, 100)
    prediction = text[:50] + "0123456789" + text[50:]
    request = Generate(prompt=PROMPT, sampling=SEEDED, max_tokens=100, prediction=prediction)
    async with head.node.call(request) as events:
        (end,) = [event async for event in events if isinstance(event, Finished)]
    assert end.accepted_prediction_tokens + end.rejected_prediction_tokens == 110
    assert 10 <= end.rejected_prediction_tokens <= 14
    assert (end.timings.draft_n_accepted > 90) == drafts
