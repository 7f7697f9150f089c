"""The messages of sd_notify(3), from the node's status."""

import socket

import anyio
import structlog

from stagemesh import Mesh, ModelStatus, Status

REFRESH_SECONDS = 1.0
EXTEND_SECONDS = 30
"""The node ends a drain by itself once no answer goes on, so systemd need not."""


async def report(mesh: Mesh, *, address: str, watchdog_seconds: float) -> None:
    """Report until cancelled. Each message proves that the event loop is running."""
    interval = min(REFRESH_SECONDS, watchdog_seconds / 4 or REFRESH_SECONDS)
    path = "\0" + address[1:] if address.startswith("@") else address
    failing = False
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.setblocking(False)
        while True:
            try:
                systemd.sendto(message(mesh.status()).encode(errors="replace"), path)
                failing = False
            except OSError as error:
                # Every message holds the whole state, so the next one makes up for this.
                if not failing:
                    structlog.get_logger().warning(f"Cannot notify systemd at {address}: {error}")
                failing = True
            await anyio.sleep(interval)


def message(status: Status) -> str:
    # A node is started once it listens. A download or a wait for peers may take any time, and
    # must not run into the start timeout; /readyz says when the models are ready.
    lines = ["STOPPING=1" if status.draining else "READY=1", f"STATUS={summary(status)}"]
    if not status.stalled:
        lines.append("WATCHDOG=1")
        if status.draining:
            lines.append(f"EXTEND_TIMEOUT_USEC={EXTEND_SECONDS * 10**6}")
    return "\n".join(lines)


def summary(status: Status) -> str:
    peers = len(status.peers)
    parts = [
        *(["draining"] if status.draining else []),
        *(["a stage has stalled"] if status.stalled else []),
        *([_describe(model) for model in status.models] or ["no model"]),
        f"{peers} peer" + "s" * (peers != 1),
    ]
    # Peers choose these words. A line break would start another command, and systemd ignores a
    # message that holds a NUL or is over 4 KiB, watchdog and all.
    return "".join(c if c.isprintable() else " " for c in "; ".join(parts)[:500])


def _describe(model: ModelStatus) -> str:
    details = [model.reason] if model.reason else []
    if model.progress and model.progress.total:
        details.append(f"{model.progress.what} {model.progress.done / model.progress.total:.0%}")
    if model.active_requests:
        details.append(f"{model.active_requests} active")
    return f"{model.id} {model.state}" + (f" ({', '.join(details)})" if details else "")
