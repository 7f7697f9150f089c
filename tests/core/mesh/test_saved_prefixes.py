"""Prefixes that outlive a topology in RAM, and a node on disk."""

import anyio
import pytest

from core.mesh.cluster import PROMPT, locked, model, until
from core.mesh.test_integrity import last_layer, zero
from stagemesh.runtime.serving import prefix_files

LONG = PROMPT * 3
DISK = {"prefix_cache_disk": 1 << 20}
HYBRID = {"rewind": 24, "drafts_only": True}


async def split(cluster, **settings):
    settings |= locked(cluster.folder, "a", "b")
    return await cluster.serve("b", model(), max_memory=1 << 20, **settings)


async def cached(member, prompt=LONG, **options):
    reply = member.ask(prompt, 20, **options)
    assert await reply.is_right()
    return reply.timings.cache_n


def files(member):
    return sorted((member.settings.cache_dir / "prefixes").glob("*"))


async def restart(cluster, names="ab"):
    for name in names:
        await cluster[name].kill()
    for name in names:
        await cluster[name].start()
    await anyio.sleep(1)
    await cluster["a"].ready()


@pytest.mark.parametrize("ram", [None, 0])
@pytest.mark.parametrize("traits", [{}, HYBRID])
async def test_a_known_prompt_outlives_both_nodes(cluster, traits, ram):
    cluster.backend = traits
    head = await split(cluster, prefix_cache_ram=ram, **DISK)
    await cached(head)
    await anyio.sleep(10)
    await restart(cluster)
    assert await cached(head, caller="another") == 0
    before = head.backend.computed
    assert await cached(head) >= len(LONG) - 8
    assert head.backend.computed - before < len(LONG) / 4
    for member in cluster.members.values():
        assert {path.stat().st_mode & 0o777 for path in files(member)} == {0o600}


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("harm", ["delete", "flip", "cut", "empty", "swap", "version"])
async def test_a_lost_or_damaged_entry_is_computed_again(cluster, monkeypatch, name, harm):
    head = await split(cluster, **DISK)
    await cached(head)
    await anyio.sleep(10)
    (path,) = files(cluster[name])
    await cached(head, "something else, of some length")
    await anyio.sleep(10)
    (other,), content = {*files(cluster[name])} - {path}, bytearray(path.read_bytes())
    content[600] ^= 1
    match harm:
        case "delete":
            path.unlink()
        case "version":
            monkeypatch.setattr(prefix_files, "VERSION", prefix_files.VERSION.replace(b"1", b"2"))
        case _:
            harmed = {"flip": content, "cut": content[:700], "swap": other.read_bytes()}
            path.write_bytes(harmed.get(harm, b""))
    await restart(cluster)
    assert await cached(head) == 0
    await anyio.sleep(10)
    await restart(cluster)
    assert await cached(head) == len(LONG) - 1, "it is saved again"


async def test_the_disk_holds_each_conversations_last_turn_within_its_limit(cluster):
    head = await cluster.serve("", model(), prefix_cache_disk=40_000)
    for turns in (1, 2):
        await cached(head, PROMPT * turns)
        await anyio.sleep(10)
    assert len(files(head)) == 1
    for number in range(5):
        await cached(head, f"{number} {PROMPT}")
        await anyio.sleep(10)
    assert 1 < len(files(head)) < 6
    assert sum(path.stat().st_size for path in files(head)) <= 40_000


async def test_nothing_is_saved_of_a_caller_that_lasts_one_request(cluster):
    head = await cluster.serve("", model(), **DISK)
    await cached(head, reuse=False)
    await anyio.sleep(10)
    assert not files(head)


async def test_other_weights_do_not_use_an_entry(cluster):
    head = await cluster.serve("", model(), **DISK)
    await cached(head)
    await anyio.sleep(10)
    await head.node.load("fake:two")
    assert await cached(head, ref="fake:two") == 0


@pytest.mark.parametrize("traits", [{}, HYBRID])
async def test_stages_that_lose_only_their_link_keep_their_caches(cluster, traits):
    cluster.backend = traits
    head = await split(cluster)
    reply = head.ask(LONG, 60)
    await until(lambda: reply.text[10:], every=0.001)
    cluster.network.cut("a", "b")
    await anyio.sleep(15)
    before = head.backend.computed
    cluster.network.heal("a", "b")
    assert await reply.is_right()
    assert head.model().counters.failovers == 1
    assert head.backend.computed - before < len(LONG), "which is warm-up, drafts and the answer"


async def test_a_worker_that_restarts_in_mid_answer_reads_the_last_turn_from_its_disk(cluster):
    head, worker = await split(cluster, **DISK), cluster["b"]
    await cached(head)
    await anyio.sleep(10)
    reply = head.ask(LONG + "and then?", 60)
    await until(lambda: reply.text[10:], every=0.001)
    await worker.kill()
    before = worker.backend.computed
    await worker.start()
    assert await reply.is_right()
    assert worker.backend.computed - before < len(LONG), "which is warm-up, drafts and the answer"


@pytest.mark.parametrize(("ram", "reused"), [(None, len(LONG) - 1), (0, 0)])
async def test_ram_is_lent_to_prefixes_unless_it_is_set_to_nothing(cluster, ram, reused):
    head = await cluster.serve("", model(parallel=1), max_memory=1 << 20, prefix_cache_ram=ram)
    for prompt in (LONG, *(f"{n} {LONG}" for n in range(3))):
        await cached(head, prompt)
    assert await cached(head) == reused


async def test_a_stage_whose_weights_are_damaged_deletes_what_it_saved(cluster):
    head, worker = await split(cluster, **DISK), cluster["b"]
    await cached(head)
    await anyio.sleep(10)
    assert files(worker)
    zero(last_layer(worker))
    await until(lambda: not files(worker))
