"""Models come and go as requests and the operator ask."""

import logging
import os
import shutil
from collections import Counter

import anyio
import pytest
import structlog

from core.mesh.cluster import HALF, MEMORY, locked, model, until
from core.mesh.guests import MODELS, WHOLE, GuestSchedule, loaded, pull
from stagemesh import Describe, Generate, RequestError, UsageError


async def answers(member, *names):
    return all([await member.ask(tokens=20, ref=f"fake:{name}").is_right() for name in names])


async def meant(member, name):
    """The id of the model that answers to a name."""
    async with member.node.call(Generate(model=name, prompt="a", max_tokens=1)) as events:
        return (await anext(events)).model


async def test_a_request_loads_a_members_stored_model_across_the_mesh(cluster):
    a, b = [await cluster.add(name, max_memory=HALF) for name in "ab"]
    await pull(b, "one")
    await until(lambda: a.node.status().stored == ("one",))
    with pytest.raises(RequestError, match="one is not loaded"):
        async with a.node.call(Describe(model="one", loads=False)):
            pass
    assert (loaded(a), a.node.status().ready) == ([], True)
    assert await answers(a, "one")
    async with b.node.call(Describe(model="one", loads=False)) as events:
        assert (await anext(events)).context == a.model("one").ctx_size
    assert (a.layout("one"), a.model("one").on_request) == (["b", "a"], True)
    assert (a.node.status().stored, a.backend.resolves) == ((), 0)


@pytest.mark.parametrize("hindrance", ["flag", "lock", "not stored", "deleted"])
async def test_a_request_never_loads_what_it_may_not(cluster, tmp_path, hindrance):
    settings = {"flag": {"load_on_request": False}, "lock": locked(tmp_path, "a", "b")}
    a = await cluster.add("a", **settings.get(hindrance, {}))
    await pull(a, "other" if hindrance == "not stored" else "fake")
    if hindrance == "deleted":
        shutil.rmtree(a.backend.folder)
    with pytest.raises(RequestError, match="There is no model 'fake'"):
        await meant(a, "fake")
    assert a.backend.resolves == 1


async def test_names_match_in_any_case_then_aliases_then_stored_models_then_any(cluster):
    a = await cluster.add("a", model("fake:Zed", alias=("Small",)), model("fake:big", alias=("*",)))
    b = await cluster.add("b")
    await pull(a, "kept")
    await until(lambda: a.node.status().ready and b.node.status().stored)
    names = {None: "Zed", "zED": "Zed", "SMALL": "Zed", "Kept": "kept", "claude-opus": "big"}
    for member in (a, b):
        assert {name: await meant(member, name) for name in names} == names
    with pytest.raises(UsageError, match="alias small of two already means Zed"):
        await a.node.load("fake:two", {"alias": ["small"]})


async def test_a_load_takes_the_id_that_is_spelt_just_so(cluster):
    a = await cluster.add("a")
    await pull(a, "One", "one")
    assert (await a.node.load("one")).id == "one"
    await a.node.unload("ONE")
    assert loaded(a) == []


async def test_a_guest_leaves_once_it_has_been_idle_for_its_keep_alive(cluster):
    a = await cluster.add("a", keep_alive=20)
    await pull(a, "one")
    for _ in range(3):
        assert await answers(a, "one")
        await anyio.sleep(15)
    assert a.model("one").expires_in == pytest.approx(5, abs=0.1)
    assert a.backend.resolves == 2
    await anyio.sleep(7)
    assert (loaded(a), cluster.leaks()) == ([], [])


async def test_the_least_recently_used_guest_makes_room_and_a_configured_model_never(cluster):
    a = await cluster.add("a", model(), max_memory=3 * WHOLE - 2000)
    await pull(a, *MODELS)
    await a.ready()
    assert await answers(a, "one", "two", "one", "three")
    assert loaded(a) == ["fake", "one", "three"]


async def test_a_guest_that_finds_no_room_is_refused_with_the_cause(cluster):
    a = await cluster.add("a", model(), max_memory=WHOLE)
    await pull(a, "one")
    await a.ready()
    error = (await a.ask(ref="fake:one").end()).error
    assert (error.status, "more memory" in str(error)) == (503, True)
    assert loaded(a) == ["fake"]


async def test_a_guest_ends_its_answers_before_it_frees_a_workers_memory(cluster):
    a, b = [await cluster.add(name, max_memory=HALF, failover_seconds=5) for name in "ab"]
    await pull(a, "one")
    await pull(b, "two")
    await anyio.sleep(3)
    a.backend.frame_seconds = 1
    slow = a.ask(ref="fake:one")
    await until(lambda: slow.text)
    waiting = b.ask(tokens=2, ref="fake:two")
    assert await slow.is_right()
    assert (a.backend.resolves, waiting.text, waiting.error) == (2, "", None)
    assert await waiting.is_right()
    assert loaded(a) == ["two"]


async def test_a_model_that_is_always_busy_still_takes_turns(cluster):
    a, b = [await cluster.add(name, max_memory=HALF) for name in "ab"]
    await pull(a, *MODELS)
    await anyio.sleep(3)
    served = Counter()

    async def client(member, name):
        while min(served[each] for each in MODELS) < 3:
            assert await answers(member, name)
            served[name] += 1

    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            for number, name in enumerate(["one", "one", "one", "two", "three"]):
                tasks.start_soon(client, (a, b)[number % 2], name)


async def test_a_guests_sizes_do_not_depend_on_who_came_first(cluster):
    a = await cluster.add("a", max_memory=24_000, defaults=model("", ctx_size=None, parallel=None))
    await pull(a, "one", "two")
    sizes = []
    for name in ("one", "two"):
        assert await answers(a, name)
        sizes.append((a.model(name).ctx_size, a.model(name).parallel))
    assert sizes[0] == sizes[1]


async def test_a_load_evicts_guests_and_survives_restarts_until_it_is_undone(cluster):
    a = await cluster.add("a", max_memory=WHOLE)
    await pull(a, "one")
    assert await answers(a, "one")
    await a.node.load(
        "fake:two", {"ctx_size": 256, "alias": "2", "speculative_strategy": "disabled"}
    )
    for _ in range(2):
        await a.ready("two")
        status = a.model("two")
        assert (loaded(a), status.ctx_size, status.aliases) == (["two"], 256, ("2",))
        assert status.speculative_strategy == "disabled"
        await a.kill()
        await a.start()
    await a.node.unload("TWO")
    await a.kill()
    await a.start()
    assert loaded(a) == []


async def test_a_load_keeps_a_guest_or_changes_a_models_settings(cluster):
    a = await cluster.add("a", model(), keep_alive=5, max_memory=MEMORY)
    await pull(a, "one")
    assert await answers(a, "one")
    await a.node.load("one")
    await anyio.sleep(20)
    assert (a.model("one").on_request, a.model("one").counters.requests) == (False, 1)
    assert (await a.node.load("one", {"parallel": 3})).parallel == 3
    with pytest.raises(UsageError, match="configured"):
        await a.node.load("fake", {"parallel": 3})
    with pytest.raises(UsageError, match="Did you mean ctx_size"):
        await a.node.load("one", {"ctx_sise": 3})


async def test_a_load_that_fails_is_not_remembered(cluster):
    a = await cluster.add("a")
    with pytest.raises(UsageError, match="chat template"):
        await a.node.load("fake", {"chat_template_file": "/absent"})
    assert a.state.orders == ()


async def test_a_model_whose_head_is_down_is_a_503_that_names_it(cluster):
    head = await cluster.serve("b", model())
    await anyio.sleep(2)
    await head.kill()
    await anyio.sleep(300)
    error = (await cluster["b"].ask().end()).error
    assert (error.status, "its head, a, is down" in str(error)) == (503, True)


def test_loads_and_evictions_that_race_with_failures_leave_nothing(tmp_path, request):
    """Set STAGEMESH_SCHEDULES for more of them."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    request.addfinalizer(structlog.reset_defaults)
    tally = Counter()
    for seed in range(int(os.environ.get("STAGEMESH_SCHEDULES", "15"))):
        try:
            tally += GuestSchedule(tmp_path / str(seed), seed).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert tally["right"] > 3 * tally["ended early"]


@pytest.mark.parametrize("under_way", [False, True])
async def test_a_node_that_stores_a_lost_heads_model_loads_it_at_once(cluster, under_way):
    head, b = await cluster.serve("", model()), await cluster.add("b")
    await pull(b, "fake")
    await b.ready()
    await anyio.sleep(5)
    if under_way:
        reply = b.ask()
        await until(lambda: reply.text)
    await head.kill()
    if not under_way:
        await anyio.sleep(1)
        reply = b.ask()
    with anyio.fail_after(10):
        await until(lambda: b.node.status().models and b.model().head == "b")
    assert await reply.is_right()
    await head.start()
    await until(lambda: [each.head for each in b.node.status().models] == ["a"])


async def test_if_it_does_not_fit_there_the_request_still_waits_for_that_head(cluster):
    head, b = await cluster.serve("", model()), await cluster.add("b", max_memory=100)
    await pull(b, "fake")
    await b.ready()
    await head.kill()
    await anyio.sleep(1)
    reply = b.ask()
    await anyio.sleep(30)
    await head.start()
    assert await reply.is_right()
    await head.kill()
    await anyio.sleep(1)
    assert "more memory" in str((await b.ask().end()).error)
