"""Each transport's round trip and bulk rate, between two processes on loopback.

    python benchmarks/transports.py [TRANSPORT...]

iroh multicasts by itself, so this moves into a network namespace with no route out (Linux only).
"""

import os
import secrets
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import anyio
from anyio.streams.text import TextReceiveStream

from stagemesh import Link, LinkError, TransportContext, TransportSpec
from stagemesh.runtime.plugins import load_plugins

FRAME, ROUND_TRIPS = 4 << 10, 2000
CHUNK, CHUNKS, BULK_RUNS = 1 << 20, 256, 3
ISOLATED = "STAGEMESH_ISOLATED"


def context() -> TransportContext:
    return TransportContext(
        key=secrets.token_bytes(32), secret=lambda: bytes(32), bind_ip="127.0.0.1"
    )


async def acknowledge(spec: TransportSpec) -> None:
    """The far end: it answers every message but a bulk chunk."""
    async with spec.open(context()) as transport:
        print(transport.addresses()[0], flush=True)
        link = await transport.accept()
        with suppress(LinkError):
            while True:
                if len(await link.receive()) < CHUNK:
                    await link.send(b"ok")


async def seconds(link: Link, messages: list[bytes]) -> float:
    start = time.perf_counter()
    for message in messages:
        await link.send(message)
    await link.receive()
    return time.perf_counter() - start


async def measure(spec: TransportSpec) -> None:
    command = [sys.executable, __file__, "--far-end", spec.name]
    async with await anyio.open_process(command, stderr=None) as far, spec.open(context()) as near:
        assert far.stdout
        link = await near.connect((await TextReceiveStream(far.stdout).receive()).strip())
        frame, bulk = [os.urandom(FRAME)], [os.urandom(CHUNK)] * CHUNKS + [b""]
        trips = [1e3 * await seconds(link, frame) for _ in range(ROUND_TRIPS)]
        rates = [CHUNK * CHUNKS / 1e6 / await seconds(link, bulk) for _ in range(BULK_RUNS)]
        await link.aclose()
        await far.wait()
    print(
        f"| {spec.name} | {statistics.median(trips):.2f} ms "
        f"| {statistics.quantiles(trips, n=100)[98]:.2f} ms | {statistics.median(rates):.0f} MB/s |"
    )


def main(arguments: list[str]) -> None:
    if ISOLATED not in os.environ:
        enter = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*enter, sys.executable, __file__, *arguments]
        sys.exit(subprocess.call(command, env={**os.environ, ISOLATED: "1"}))
    transports = load_plugins().transports
    if arguments[:1] == ["--far-end"]:
        anyio.run(acknowledge, transports[arguments[1]])
        return
    print("| Transport | 4 KiB and an answer, median | 99th percentile | Bulk |\n|---|---|---|---|")
    for name in arguments or transports:
        anyio.run(measure, transports[name])


if __name__ == "__main__":
    main(sys.argv[1:])
