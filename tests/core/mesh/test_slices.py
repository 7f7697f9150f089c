import hashlib
import random
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import appliances, model, shared, until
from core.mesh.test_weights import hashes, held
from stagemesh import Extent, LinkError, StageError
from stagemesh.errors import MeshError
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.weights import apportioning, hashing, slice_hashes, spares, transfer
from stagemesh.runtime.weights.guard import guarded
from stagemesh.runtime.weights.slices import Cut, Portion
from stagemesh.runtime.weights.stamps import WatchedFile, stamp
from stagemesh.runtime.weights.verifying import verify
from stagemesh.sharing import Division, Share, Slicing
from stagemesh.status import ModelStatus, ShareStatus, StageStatus

LAYERS = range(8)
SLICING = Slicing(8, (64, 192), 4)
DIVISION = Division(
    layers=(), sliced={f"layer.{n}": SLICING for n in LAYERS}, led=frozenset({"embeddings"})
)


def quiet(*_):
    pass


@pytest.fixture
def read(monkeypatch):
    """The sizes of the blobs that are read for their slices' hashes."""
    sizes, digest = [], slice_hashes.digest
    monkeypatch.setattr(slice_hashes, "digest", lambda *a: sizes.append(a[1]) or digest(*a))
    return sizes


async def served(cluster, others="b", **settings):
    head = await cluster.serve("", model())
    for name in others:
        await cluster.add(name, **settings)
    await anyio.sleep(2)
    cluster.model = head.backend.model()
    return head


async def apportion(head, names, proportions, division=DIVISION):
    nodes, manifest = [head.cluster[name].state.id for name in names], head.cluster.model.manifest
    return await apportioning.apportion(
        head.node.transfers, "fake", manifest, LAYERS, division, nodes, proportions, quiet
    )


@asynccontextmanager
async def holding(member, portion):
    manifest, head = member.cluster.model.manifest, member.cluster["a"].state.id
    async with guarded(
        member.node.transfers, "fake", manifest, LAYERS, portion, quiet, head
    ) as guard:
        yield guard


async def take(member, portion):
    async with holding(member, portion) as guard:
        return guard.model


def is_share(cluster, given, share):
    whole = cluster["a"].backend._contents("fake")
    return {name: Path(extent.path).read_bytes() for name, extent in given.slices.items()} == {
        name: b"".join(whole[name][r.start : r.stop] for r in SLICING.ranges(share))
        for name in DIVISION.sliced
    }


def rot(store, extent):
    seal = store.seals.get(path := Path(extent.path))
    path.write_bytes(bytes(path.stat().st_size))
    store.seals.put(path, replace(seal, stamp=stamp(path)))


async def restart(member):
    await member.kill()
    await member.start()
    await anyio.sleep(5)


async def test_each_node_gets_only_its_share_and_nothing_is_done_twice(cluster, pieces, read):
    head = await served(cluster, "bc")
    portions = await apportion(head, "abc", (4, 3, 1))
    assert read == [1024] * 8, "once for both of the others"
    assert portions[0] == Portion()
    for rank, name in ((1, "b"), (2, "c")):
        given = await take(cluster[name], portions[rank])
        assert is_share(cluster, given, Share((4, 3, 1), rank))
        assert given.extents.keys() == hashes(head, range(0))
        assert len(held(cluster[name])) == 9
    assert sum(pieces) == 8 * 512 + 2 * 64
    read.clear(), pieces.clear()
    await restart(head)
    await restart(cluster["b"])
    assert await apportion(head, "abc", (8, 6, 2)) == portions
    assert is_share(cluster, await take(cluster["b"], portions[1]), Share((4, 3, 1), 1))
    assert (read, pieces) == ([], [])


async def test_a_served_follower_stores_its_share_and_a_spare_all_that_it_may_need(cluster, pieces):
    cluster.backend["divides"] = True
    head = await cluster.serve("bc", model(), **shared(cluster.folder, {"a": 3, "b": 1}))
    await anyio.sleep(20)
    assert cluster["b"].node.transfers.library.store.peer_bytes() == 64 + 8 * 1024 // 4
    assert held(cluster["c"]) == hashes(head, LAYERS)
    pieces.clear()
    await restart(cluster["b"])
    assert await head.ask(tokens=10).is_right()
    assert not pieces


async def test_a_node_that_stood_by_shares_out_what_it_has_fetched(cluster):
    cluster.backend["divides"] = True
    head = await appliances(cluster, "abc", served=model(split_mode="tensor"))
    heirs = [member for member in cluster.members.values() if member is not head]
    await until(lambda: all(held(each) >= hashes(head, LAYERS) for each in heirs), every=1)
    await head.kill()
    assert await heirs[0].ask(tokens=10).is_right()
    assert [sorted(stage) for stage in heirs[0].layout()] == [[each.name for each in heirs]]
    assert [each.backend.downloads for each in heirs] == [0, 0]


async def test_no_slice_is_made_of_all_the_units_or_of_none(cluster, read):
    head = await served(cluster, "bc")
    division = replace(DIVISION, sliced=dict.fromkeys(DIVISION.sliced, Slicing(1, (1024,))))
    _, everything, nothing = await apportion(head, "abc", (1, 1, 1), division)
    assert (everything, read) == (Portion(unneeded=frozenset({"embeddings"})), [])
    given = await take(cluster["c"], nothing)
    assert (given.slices, held(cluster["c"])) == ({}, hashes(head, range(0)))
    with pytest.raises(MeshError, match=r"does not divide layer\.0"):
        await apportion(head, "ab", (1, 1), replace(DIVISION, sliced={"layer.0": Slicing(2, (8,))}))


async def test_a_node_with_the_whole_blobs_fetches_nothing(cluster, pieces, read):
    head = await served(cluster, "bc")
    await take(cluster["b"], Portion())
    await anyio.sleep(2)
    pieces.clear()
    _, unnamed = await apportion(head, "ab", (1, 1))
    assert not read
    _, named = await apportion(head, "ac", (1, 1))
    for portion in (unnamed, named):
        given = await take(cluster["b"], portion)
        assert (len(given.extents), given.slices, pieces) == (9, {}, [])


async def test_whole_blobs_make_way_for_the_slices_that_fit(cluster):
    head = await served(cluster, max_peer_cache=5000)
    manifest, transfers = cluster.model.manifest, cluster["b"].node.transfers
    await transfers.fetch(
        transfers.library.know("fake", manifest), manifest.needed(range(1, 5)), quiet
    )
    _, portion = await apportion(head, "ab", (1, 1))
    assert is_share(cluster, await take(cluster["b"], portion), Share((1, 1), 1))
    _, portion = await apportion(head, "ab", (1, 7))
    with pytest.raises(MeshError, match="max-peer-cache"):
        await take(cluster["b"], portion)


async def test_a_slice_resumes_and_comes_from_a_peer_that_has_only_that(cluster, pieces):
    head = await served(cluster, "bc")
    _, portion = await apportion(head, "ab", (3, 5))
    with anyio.move_on_after(0.95):
        await take(cluster["b"], portion)
    assert list((cluster["b"].settings.cache_dir / "unfinished").iterdir())
    assert is_share(cluster, await take(cluster["b"], portion), Share((3, 5), 1))
    assert 0 <= sum(pieces) - (64 + 8 * 640) <= transfer.PIECE
    await restart(cluster["b"])
    (source,) = head.backend.folder.iterdir()
    source.write_bytes(source.read_bytes()[:64])
    assert is_share(cluster, await take(cluster["c"], portion), Share((3, 5), 1))


async def test_a_damaged_slice_is_found_and_fetched_again(cluster, monkeypatch):
    head, member = await served(cluster), cluster["b"]
    _, portion = await apportion(head, "ab", (1, 1))
    store = member.node.transfers.library.store
    monkeypatch.setattr(WatchedFile, "written", False)  # as when a disk rots
    monkeypatch.setattr(WatchedFile, "touched", False)
    async with holding(member, portion) as guard:
        rot(store, guard.model.slices["layer.3"])
        assert [each.model for each in verify(store, quiet).damaged] == ["fake"]
        await take(member, portion)
        rot(store, guard.model.slices["layer.4"])
        await head.node.transfers.holdings(member.state.id, cluster.model.manifest.sha256, True)
        with anyio.fail_after(1), pytest.raises(StageError, match=r"layer\.4 is damaged"):
            await guard.run()
    assert is_share(cluster, await take(member, portion), Share((1, 1), 1))


async def test_damage_at_the_head_gets_no_hash(cluster, monkeypatch):
    head = await served(cluster)
    monkeypatch.setattr(WatchedFile, "written", False)
    monkeypatch.setattr(WatchedFile, "touched", False)
    (source,) = head.backend.folder.iterdir()
    source.write_bytes(source.read_bytes()[:-1000] + b"?" + source.read_bytes()[-999:])
    with pytest.raises(MeshError, match="1 blobs of fake did not arrive"):
        await apportion(head, "ab", (1, 1))
    assert [len(each.hashes) for each in head.node.transfers.library.store.sliced] == [7]


@pytest.mark.parametrize("could_head", [True, False])
async def test_a_head_without_the_blobs_takes_hashes_only_from_a_node_that_could_head(
    cluster, monkeypatch, could_head
):
    monkeypatch.setattr(apportioning, "BATCH", 3000)
    head = await served(cluster, "bcd")
    right = await apportion(head, "cd", (1, 3))
    await take(cluster["b"], Portion())
    await anyio.sleep(2)
    if not could_head:
        monkeypatch.setattr(head.node.transfers.library, "located", lambda _: {})
    assert await apportion(cluster["c"], "cd", (1, 3)) == right
    assert len(held(cluster["c"])) == (0 if could_head else 8)
    (remembered,) = cluster["c"].node.transfers.library.store.sliced
    assert len(remembered.hashes) == 16


async def test_a_request_for_a_slice_is_checked(cluster):
    head = await served(cluster)
    manifest, secret = cluster.model.manifest, head.backend.model("fake:secret").manifest
    good = Cut(manifest.blobs[2].sha256, SLICING, 2, 5)
    slicings = [(0, (1024,)), (8, (1024,), 2), (8, (2048, -1024)), (8, (4, 1020)), (8, (), 1)]
    bad = [replace(good, slicing=Slicing(*each)) for each in [*slicings, (8, (-1024,), -1)]]
    bad += [replace(good, start=-1), replace(good, end=9), replace(good, end=2)]
    bad += [replace(good, blob=secret.blobs[2].sha256)]
    asks = [transfer.Ask("", [("x", 0)], cuts={"x": cut}) for cut in bad]
    asks += [transfer.Ask("", hashes=cuts) for cuts in ([bad[-1]], [bad[0]], [good] * 65)]
    for ask in [*asks, transfer.Ask("", [("x", -1)], cuts={"x": good})]:
        mesh = cluster["b"].node.mesh
        async with aclosing(await mesh.connect(head.state.id, transfer.PURPOSE)) as link:
            channel = Channel(link, transfer.Holdings)
            await channel.send(transfer.Ask(manifest.sha256))
            await channel.receive()
            await channel.send(ask)
            with pytest.raises(LinkError):
                await link.receive()
    for name, cut in [*(("layer.0", cut) for cut in bad), ("layer.9", good)]:
        with pytest.raises(MeshError, match="its share"):
            await take(cluster["b"], Portion({name: (cut, "0" * 64)}))
    with pytest.raises(MeshError, match="arrived damaged"):
        await take(cluster["b"], Portion({"layer.0": (good, "0" * 64)}))


async def test_the_hashes_of_slices_go_with_their_model(cluster):
    head = await served(cluster)
    await apportion(head, "ab", (1, 1))
    store = head.node.transfers.library.store
    assert len(list(store.sliced)) == 1
    store.forget(store.records.get("fake"))
    assert not list(store.sliced)


@pytest.mark.parametrize(("ram", "layers"), [(99, ()), (100, range(4)), (200, range(8))])
def test_a_spare_wants_the_stages_in_which_it_could_take_a_workers_share(ram, layers):
    def stage(start, *memory):
        shares = tuple(ShareStatus(node="", node_id="", memory=each) for each in memory)
        return StageStatus(
            node="", node_id="", shares=shares, layer_start=start, layer_end=start + 4
        )

    stages = stage(0, 50, 100), stage(4, 300, 200)
    status = ModelStatus(id="fake", state="ready", head="a", stages=stages)
    assert [*spares._worth_having(Advert(ram=ram), status)] == [*layers]


@pytest.mark.parametrize("piece", [1, 7, 48, 100, 5000])
def test_pieces_and_ranges_may_end_anywhere(tmp_path, piece):
    data, cut = random.Random(0).randbytes(1024), Cut("", SLICING, 1, 3)
    (path := tmp_path / "file").write_bytes(b"before" + data + b"after")
    right = b"".join(data[r.start : r.stop] for r in cut.ranges())
    sieve, extent = slice_hashes._Sieve(cut), Extent(str(path), 6)
    for each in hashing.pieces(extent, [range(1024)], piece):
        sieve.feed(each)
    assert sieve.hasher.digest() == hashlib.sha256(right).digest()
    for skip in (0, 5, 16, 70, 255, 256):
        parts = list(hashing.pieces(extent, cut.ranges(), piece, skip))
        assert b"".join(parts) == right[skip:]
        assert {len(part) for part in parts[:-1]} <= {piece}
