"""Makes a test on the virtual clock take the same course every time."""

from unittest import mock

import anyio
import trio

from stagemesh.runtime import disk


def seed_tasks(seed):
    # trio shuffles its tasks on purpose. This is how it lets hypothesis seed that.
    trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING = True
    trio._core._run._r.seed(seed)


def instant_disks():
    """The virtual clock would leap while a thread works."""

    async def at_once(work, *arguments, abandon=False):
        await anyio.lowlevel.checkpoint()
        return work(*arguments)

    return mock.patch.object(disk, "run", at_once)
