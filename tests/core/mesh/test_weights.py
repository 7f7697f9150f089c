from contextlib import aclosing

import anyio
import pytest

from core.mesh.cluster import HALF, locked, model, until
from stagemesh import LinkError
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.weights import transfer


def held(member):
    return {path.name for path in (member.settings.cache_dir / "peers").iterdir()}


def hashes(member, layers):
    return {blob.sha256 for blob in member.backend.model().manifest.needed(layers)}


async def test_a_worker_gets_only_its_own_blobs_and_keeps_them_across_a_restart(cluster, pieces):
    head = await cluster.serve("b", max_memory=HALF)
    assert held(cluster["b"]) == hashes(head, range(4, 8))
    pieces.clear()
    await cluster["b"].kill()
    await cluster["b"].start()
    assert await head.ask().is_right()
    assert (pieces, cluster["b"].backend.downloads) == ([], 0)


async def test_a_transfer_shows_its_progress_and_resumes_in_mid_blob(cluster, pieces):
    worker = await cluster.add("b", max_memory=HALF)
    head = await cluster.add("a", model(), max_memory=HALF)
    await until(lambda: sum(pieces) > 2000)
    progress = head.model().stages[1].progress
    assert 0 < progress.done < progress.total
    await worker.kill()
    await worker.start()
    assert await head.ask().is_right()
    assert progress.total <= sum(pieces) <= progress.total + transfer.PIECE


async def test_a_damaged_blob_is_never_kept_or_computed_with(cluster):
    head = await cluster.add("a", model(), max_memory=HALF)
    await until(lambda: head.model().state == "waiting")
    (source,) = head.backend.folder.iterdir()
    intact = source.read_bytes()
    source.write_bytes(intact[:-1] + b"?")
    worker = await cluster.add("b", max_memory=HALF)
    await until(lambda: f"{source} is damaged" in head.model().reason)
    assert hashes(head, range(4, 8)) - held(worker)
    source.write_bytes(intact)
    assert await head.ask().is_right()


async def test_weights_come_from_another_member_if_the_head_cannot_give_them(cluster):
    head = await cluster.serve("b", max_memory=HALF)
    (source,) = head.backend.folder.iterdir()
    source.write_bytes(source.read_bytes()[:-2000])
    await cluster.add("c", max_memory=HALF)
    cluster.tasks.start_soon(cluster["b"].node.drain)
    await until(lambda: head.layout() == ["a", "c"])
    assert await head.ask().is_right()


async def test_a_spare_fetches_the_workers_weights_ahead_of_need(cluster, pieces):
    head = await cluster.serve("bc", max_memory=HALF)
    await anyio.sleep(60)
    pieces.clear()
    await cluster[head.layout()[1]].kill()
    assert await head.ask().is_right()
    assert not pieces


async def test_only_the_blobs_of_a_served_model_can_be_asked_for(cluster):
    head = await cluster.serve("b", model())
    await head.node.load("fake:secret")
    await head.node.unload("secret")
    await anyio.sleep(1)
    node = cluster["b"].node
    served, secret = (head.backend.model(ref).manifest for ref in ("fake", "fake:secret"))
    assert (await node.transfers.holdings(head.state.id, served.sha256)).blobs
    assert await node.transfers.holdings(head.state.id, secret.sha256) == transfer.Holdings(None)
    for wanted in (secret.blobs[-1].sha256, "../version"):
        async with aclosing(await node.mesh.connect(head.state.id, transfer.PURPOSE)) as link:
            channel = Channel(link, transfer.Holdings)
            await channel.send(transfer.Ask(served.sha256))
            await channel.receive()
            await channel.send(transfer.Ask(served.sha256, [(wanted, 0)]))
            with pytest.raises(LinkError):
                await link.receive()


async def test_a_worker_that_names_the_model_under_a_lock_keeps_only_its_layers(cluster, tmp_path):
    for name in "ab":
        await cluster.add(name, model(split=True), **locked(tmp_path, "a", "b"))
    await anyio.sleep(30)
    assert held(cluster["b"]) == hashes(cluster["a"], range(2, 8))
