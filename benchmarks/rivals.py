"""Starts llama.cpp's or ik_llama.cpp's `llama-server` on the cores that `mesh bench` would use."""

import math
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import gguf
import httpx

from stagemesh.cli.trial.link import slow_link
from stagemesh.cli.trial.node import LOOPBACK, free_port
from stagemesh.runtime.resources import cores

CONTEXT = 8192


@contextmanager
def llama_server(
    program: Path, model: Path, *flags: object, rtt_ms: float | None = None, mbit: float = math.inf
) -> Iterator[str]:
    """Its URL. With `rtt_ms`, half the layers are on the `ggml-rpc-server` that lies beside it.

    The other half are in RAM, unless `flags` say otherwise.
    """
    threads = cores() if rtt_ms is None else max(cores() // 2, 1)
    with ExitStack() as stack:
        if rtt_ms is not None:
            rpc = free_port()
            worker = program.with_name("ggml-rpc-server"), "-t", threads, "-p", rpc
            stack.enter_context(
                _running(worker, lambda: socket.create_connection((LOOPBACK, rpc)).close())
            )
            link = stack.enter_context(slow_link(rpc, rtt_ms, mbit))
            half = "-ngl", _layers(model) // 2, "--fit", "off"
            flags = "--rpc", f"{LOOPBACK}:{link}", *half, *flags
        url = f"http://{LOOPBACK}:{(port := free_port())}"
        flags += "-m", model, "-t", threads, "-c", CONTEXT, "-np", 1, "--jinja"
        server = program, "--host", LOOPBACK, "--port", port, *flags
        stack.enter_context(_running(server, lambda: httpx.get(f"{url}/health").raise_for_status()))
        yield url


@contextmanager
def _running(command: tuple[object, ...], probe: Callable[[], object]) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, cwd=folder)
        try:
            while process.poll() is None:
                with suppress(OSError, httpx.HTTPError):
                    probe()
                    break
                time.sleep(0.2)
            else:
                raise SystemExit(f"{command[0]} ended:\n{log.read_text(errors='replace')[-2000:]}")
            yield
        finally:
            process.kill()
            process.wait()


def _layers(model: Path) -> int:
    fields = gguf.GGUFReader(model).fields
    return fields[f"{fields['general.architecture'].contents()}.block_count"].contents()
