"""A node as a process: the event loop, signals, the HTTP server and services."""

import ctypes
import gc
import signal
import time
from importlib import import_module

import anyio
import structlog
import uvloop
from anyio import to_thread

from stagemesh.config.settings import NodeSettings
from stagemesh.frontend import ServiceSpec
from stagemesh.runtime.accounts.operator import operator_key
from stagemesh.runtime.faults import contained
from stagemesh.runtime.http import Access, listen, serve_http
from stagemesh.runtime.logs import logging_on_a_thread
from stagemesh.runtime.node import Node, open_node
from stagemesh.runtime.peers.state import open_state
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.progress import show_progress

TRIM_SECONDS = 5

log = structlog.get_logger()


class Loop(uvloop.Loop):
    """uvloop's clock counts whole milliseconds. A frame or a LAN's round trip may take less."""

    def time(self) -> float:
        return time.monotonic()


def serve(settings: NodeSettings, plugins: Plugins) -> None:
    with logging_on_a_thread():
        anyio.run(_serve, settings, plugins, backend_options={"loop_factory": Loop})


async def _serve(settings: NodeSettings, plugins: Plugins) -> None:
    with (
        listen(settings) as sock,
        open_state(settings.state_dir) as state,
        operator_key(settings.state_dir, *sock.getsockname()[:2]) as key,
        show_progress() as progress,
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
    ):
        async with (
            open_node(settings, plugins, state, progress) as node,
            anyio.create_task_group() as tasks,
        ):
            access = Access(settings, state.mesh.id, key, node.keys)
            tasks.start_soon(serve_http, node, access, plugins.frontends, sock)
            tasks.start_soon(_give_memory_back)
            if settings.computes:  # or the first plan that needs numpy would hold up the loop
                tasks.start_soon(_import, "stagemesh.placement.cutting")
            for service in plugins.services:
                tasks.start_soon(_run_service, service, node)
            host, port = sock.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            log.info("node started", name=settings.name, url=url)
            gc.freeze()  # or each full collection would walk every imported module, in mid-answer

            if await anext(signals) == signal.SIGTERM:
                log.info("draining")
                tasks.start_soon(_drain, node, tasks.cancel_scope)
                await anext(signals)
            tasks.cancel_scope.cancel()


async def _import(module: str) -> None:
    await to_thread.run_sync(import_module, module)


async def _give_memory_back() -> None:
    """glibc keeps what large requests have freed for as long as anything lives above it."""
    while trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        await anyio.sleep(TRIM_SECONDS)
        await to_thread.run_sync(trim, ctypes.c_size_t(0))


async def _run_service(service: ServiceSpec, node: Node) -> None:
    with contained("service failed", service=service.name):
        await service.run(node)


async def _drain(node: Node, scope: anyio.CancelScope) -> None:
    await node.drain()
    scope.cancel()
