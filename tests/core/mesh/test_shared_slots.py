"""Turns, through whole nodes: forwarded, with images, and across failovers."""

import base64

import anyio
import pytest
from structlog.testing import capture_logs

from core.mesh.cluster import locked, model, until
from stagemesh import Chat, Image, Message
from stagemesh.runtime.answering import forwarding
from stagemesh.runtime.peers.view import MeshView

SLOW = {"frame_seconds": 0.05, "token_seconds": 0.002}


@pytest.mark.parametrize("reuse", [True, False])
async def test_a_forwarded_flood_is_one_caller_and_the_log_has_each_wait(cluster, reuse):
    cluster.backend = SLOW
    head = await cluster.serve("b", model(drafts=False))
    with capture_logs() as lines:
        flood = [
            cluster["b"].ask(f"{n} long", 30, caller="flood", reuse=reuse, id=f"{n}")
            for n in range(6)
        ]
        await anyio.sleep(0.5)
        assert await cluster["b"].ask("short", 2, caller="other", id="short").is_right()
        assert not any(reply.ended.is_set() for reply in flood)
        flood[-1].scope.cancel()
        assert all([await reply.is_right() for reply in flood[:-1]])
    ended = {line["request"]: line for line in lines if line["event"] == "request ended"}
    short = ended["short"]
    assert 0 < short["queue_seconds"] < 0.06 < short["first_token_seconds"] < 0.15
    assert max(line["queue_seconds"] for line in ended.values()) > 1.5
    assert head.model().counters.pauses == 1
    assert {reply.starts for reply in flood} == {1}


async def test_a_flood_opens_few_links_at_once_and_another_goes_ahead_of_it(cluster, monkeypatch):
    await cluster.serve("b", model(drafts=False))
    await cluster["b"].ready()
    connect, dialling, most = MeshView.connect, [], []

    async def slowly(mesh, peer, purpose):
        dialling.append(peer)
        most.append(len(dialling))
        await anyio.sleep(0.2)
        return await connect(mesh, dialling.pop(), purpose)

    monkeypatch.setattr(forwarding, "DIALS_AT_ONCE", 2)
    monkeypatch.setattr(MeshView, "connect", slowly)
    flood = [cluster["b"].ask("long", 1, caller="flood") for _ in range(12)]
    await anyio.sleep(0.1)
    with anyio.fail_after(0.4):
        assert await cluster["b"].ask("short", 1, caller="other").is_right()
    assert all([await reply.is_right() for reply in flood])
    assert max(most) == 2


@pytest.mark.parametrize("traits", [{}, {"rewind": 24, "drafts_only": True}])
async def test_a_paused_answer_with_an_image_outlives_its_worker(cluster, traits):
    cluster.backend = SLOW | traits
    served = model(parallel=1, drafts=False, mmproj="eyes")
    head = await cluster.serve("b", served, max_memory=1 << 28, **locked(cluster.folder, "a", "b"))
    image = Image(source=base64.b64encode(bytes(range(40))).decode(), param="image")
    seen = Chat(messages=(Message("user", "").holding(["what is ", image, "?"]),))
    first = head.ask(seen, 40, caller="first")
    await until(lambda: len(first.text) > 5)
    second = head.ask("another", 40, caller="second")
    await until(lambda: second.text)
    assert head.model().counters.pauses == 1
    await cluster["b"].kill()
    await cluster["b"].start()
    assert [await first.is_right(), await second.is_right()] == [True, True]
    counters = head.model().counters
    assert (counters.failovers, counters.tiles_encoded, counters.pauses > 1) == (1, 1, True)
    await anyio.sleep(5)
    assert not cluster.leaks()
