import time

import anyio

from stagemesh.runtime.serve import Loop


def test_the_loops_clock_is_neither_rounded_nor_stale_and_its_deadlines_hold():
    async def read():
        with anyio.move_on_after(0.0025) as scope:
            deadline = scope.deadline
            await anyio.sleep_forever()
        return [deadline, time.monotonic(), anyio.current_time(), time.monotonic()]

    readings = anyio.run(read, backend_options={"loop_factory": Loop})
    assert readings == sorted(readings)
