"""Tells systemd that the node has started, what it is doing, that it lives and that it stops."""

import os
from functools import partial

from stagemesh import ServiceSpec, hookimpl
from stagemesh_systemd.notify import report


@hookimpl
def stagemesh_services() -> list[ServiceSpec]:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return []
    watchdog = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
    return [ServiceSpec("systemd", partial(report, address=address, watchdog_seconds=watchdog))]
