"""Makes a test on the virtual clock take the same course every time."""

import trio


def seed_tasks(seed):
    # trio shuffles its tasks on purpose. This is how it lets hypothesis seed that.
    trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING = True
    trio._core._run._r.seed(seed)
