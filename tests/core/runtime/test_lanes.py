"""Callers take turns at what comes before the queue."""

import anyio
import pytest

from stagemesh import Lane
from stagemesh.turns import on_behalf_of, take_turn

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]


async def use(lane, caller, seconds, began):
    with on_behalf_of(caller):
        async with lane.turn():
            began.append((caller, anyio.current_time()))
            await anyio.sleep(seconds)


@pytest.mark.parametrize("places", [1, 4])
async def test_a_newcomer_has_the_next_free_place(places):
    lane, began, start = Lane(places), [], anyio.current_time()
    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(use, lane, "flood", 1, began)
        await anyio.sleep(1.5)
        await use(lane, "other", 1, began)
    assert dict(began)["other"] - start == pytest.approx(2)
    assert anyio.current_time() - start == pytest.approx(20 / places + 1)


async def test_turns_go_by_work_and_not_by_calls():
    lane, began = Lane(1), []
    with anyio.move_on_after(10):
        async with anyio.create_task_group() as tasks:
            for caller, seconds in [("slow", 0.5), ("quick", 0.05)] * 150:
                tasks.start_soon(use, lane, caller, seconds, began)
    assert 9 <= sum(caller == "slow" for caller, _ in began) <= 12


@pytest.mark.parametrize("patience", [0.5, 1, 1.5])
async def test_one_that_gives_up_loses_no_place(patience):
    lane, began = Lane(1), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(use, lane, "first", 1, began)
        await anyio.wait_all_tasks_blocked()
        with anyio.move_on_after(patience):
            await use(lane, "second", 1, began)
    with anyio.fail_after(1.1):
        await use(lane, "third", 1, began)


async def test_a_flood_of_bodies_does_not_keep_another_from_being_read():
    order = []

    async def read(caller):
        with on_behalf_of(caller):
            await take_turn(1000)
        order.append(caller)

    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(read, "flood")
        for _ in range(3):
            await anyio.lowlevel.checkpoint()
        await read("other")
    assert order.index("other") <= 2
