"""Does to two real nodes what a client or a disk can, at one size and at ten times that.

    python benchmarks/bounds.py [ROW...]

Meanwhile each node must answer /health within 200 ms and keep
its peer, and both together must stay under a cap on memory. Then their processes, sockets and
memory must be back at the idle level, though no client has hung up. Linux, with bindfs, user
namespaces and the test dependencies.
"""

import asyncio
import base64
import http.client
import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from PIL import Image

from harness import photos, tiny_projectors
from harness.lab import Lab, Node, until
from loopback import SMALL_MODEL, STORE, resolve
from stagemesh.cli.trial.node import LOOPBACK
from stagemesh.runtime.answering.limits import MAX_BODY_BYTES, MAX_IMAGE_BYTES

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY = "a random model that sees"
INSIDE = "STAGEMESH_ISOLATED"
HEALTH_SECONDS = 0.2
CAP_MIB = 2048
"""The kernel holds each process to it. Their sum is measured."""
KEPT_MIB = 64
"""Over the idle level, for what caches and allocators keep."""
FILES = 1024
ROW_SECONDS, SETTLE_SECONDS = 240, 20
TURNED_AWAY = "429", "closed"
CHAT, EMBED = "/v1/chat/completions", "/v1/embeddings"
SERVED = ("--ctx-size", 2048, "--parallel", 2, "--prefix-cache-ram", "16M")


class Level(NamedTuple):
    mib: int
    processes: int
    sockets: int


def level(pids: Iterable[int]) -> Level:
    """Memory is what the kernel cannot take back, with shared pages counted once."""
    kib = processes = sockets = 0
    for node in map(psutil.Process, pids):
        for file in Path(f"/proc/{node.pid}/fd").iterdir():
            with suppress(OSError):
                sockets += file.readlink().name.startswith("socket:")
        for process in (node, *node.children(recursive=True)):
            processes += 1
            with suppress(OSError):
                text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                kib += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))
    return Level(kib >> 10, processes, sockets)


def watch_health(port: int, pipe: Connection) -> None:
    worst = 0.0
    while not pipe.poll(0.02):
        start, connection = time.monotonic(), http.client.HTTPConnection(LOOPBACK, port, timeout=30)
        try:
            connection.request("GET", "/health")
            healthy = connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            healthy = False
        worst = max(worst, time.monotonic() - start if healthy else float("inf"))
        connection.close()
    pipe.send(worst)


def watch_level(pids: list[int], pipe: Connection) -> None:
    peak = level(pids)
    while not pipe.poll(0.1):
        peak = Level(*map(max, peak, level(pids)))
    pipe.send(peak)


def in_a_process(watch: Callable[..., None], what: object) -> Callable[[], Any]:
    """Calling the result ends the watch, and gives what it saw."""
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(
        target=watch, args=(what, theirs), daemon=True
    ).start()
    theirs.close()
    return lambda: ours.send(None) or ours.recv()


def chat(content: object = "Hello", **fields: object) -> bytes:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2} | fields
    return json.dumps(body, separators=(",", ":")).encode()


@cache
def png(side: int) -> bytes:
    return tiny_projectors.file_of(Image.new("RGBA", (side, side), (200, 0, 0, 128)))


def image(side: int) -> object:
    """No cache has seen it, for the bytes after its end."""
    return tiny_projectors.part_of(png(side) + os.urandom(8))


def tool(parameters: object, name: str = "look") -> object:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


class Limited(Node):
    def launch(self, command: Sequence[object], variables: Mapping[str, str], **_: bool) -> None:
        """In this session, since Linux shares the cores between sessions before it heeds `nice`."""
        limits = f"--nofile={FILES}", f"--data={CAP_MIB << 20}"
        super().launch(["prlimit", *limits, *command], variables)


class Mesh:
    """The node `a` serves the model, and its peer `b` lends no memory."""

    def __init__(self, stack: ExitStack, row: "Row") -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._stack = stack
        flags, memory = ("--model", row.model, "--cache-dir", STORE), "1G"
        if row.model == TINY:  # SmolVLM would take half a minute to look at each
            flags = ("--model", tiny_projectors.tiled(folder)[0])
        elif row.act is stalled:
            (source := folder / "source").mkdir()
            (disk := folder / "disk").mkdir()
            options = "attr_timeout=0,entry_timeout=0"
            self.disk = subprocess.Popen(
                ["bindfs", "-f", "--no-allow-other", "-o", options, source, disk]
            )
            stack.callback(self.disk.wait)
            stack.callback(self.disk.terminate)
            stack.callback(self.disk.send_signal, signal.SIGCONT)
            until(disk.is_mount, "the mount")
            flags = (
                "--model",
                weights(),
                "--cache-dir",
                disk / "store",
                "--state-dir",
                disk / "state",
            )
        elif row.act is unread:
            for name in ("first", "second"):
                copy = shutil.copy(weights(), folder / f"{name}.gguf")
                Lab(folder).run("pull", copy).check_returncode()
            flags, memory = ("--no-default-model", "--cache-dir", folder / "cache"), "400M"
        self.nodes = self.a, self.b = Limited("a", folder / "a"), Limited("b", folder / "b")
        stack.callback(self.a.start(*SERVED, *flags, "--max-memory", memory).kill)
        stack.callback(self.b.start("--join", self.a.wait().token(), "--max-memory", "1M").kill)
        self.b.wait()
        self.pids = [node.process.pid for node in self.nodes]
        # Pages count only once they are touched, so the idle level is that of a used node.
        content = [image(64)] if row.model == TINY else "one " * 200
        self.b.chat(content, model="first" if row.act is unread else None, max_tokens=2)

    def whole(self) -> bool:
        return all(node.status()["peers"] and "peer lost" not in node.log() for node in self.nodes)

    async def connect(self, port: int = 0, narrow: bool = False) -> socket.socket:
        """It stays open until the row has been judged."""
        sock = self._stack.enter_context(socket.socket())
        sock.setblocking(False)
        if narrow:  # or the kernel would take megabytes that nobody reads
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        await asyncio.get_running_loop().sock_connect(sock, (LOOPBACK, port or self.a.port))
        return sock

    async def send(self, sock: socket.socket, path: str, body: bytes, missing: int = 0) -> None:
        head = (
            f"POST {path} HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Length: {len(body) + missing}\r\n"
        )
        with suppress(ConnectionError):  # it may be refused before it has all been sent
            for part in (f"{head}Connection: close\r\n\r\n".encode(), body):
                await asyncio.get_running_loop().sock_sendall(sock, part)

    async def post(self, path: str, body: bytes, missing: int = 0, port: int = 0) -> str:
        await self.send(sock := await self.connect(port), path, body, missing)
        return await outcome(sock)


async def outcome(sock: socket.socket) -> str:
    """The status, once the node has ended the connection."""
    reply = b""
    with suppress(ConnectionError):
        while piece := await asyncio.get_running_loop().sock_recv(sock, 1 << 16):
            reply = reply or piece
    return reply[9:12].decode() or "closed"


def weights() -> Path:
    resolve(SMALL_MODEL)
    return next(STORE.glob("files/*135M-Instruct-Q8_0.gguf"))


Act = Callable[[Mesh, int], Awaitable[list[str]]]


def at_once(
    count: int, path: str, body: Callable[[], bytes], missing: int = 0, peer: bool = False
) -> Act:
    async def act(mesh: Mesh, times: int) -> list[str]:
        data, port = body(), mesh.b.port * peer
        return await asyncio.gather(
            *(mesh.post(path, data, missing, port) for _ in range(count * times))
        )

    return act


async def unread(mesh: Mesh, times: int) -> list[str]:
    body = chat(
        model="first", stream=True, max_tokens=200, ignore_eos=True, logprobs=True, top_logprobs=20
    )
    for _ in range(times):
        await mesh.send(sock := await mesh.connect(narrow=True), CHAT, body)
    await asyncio.get_running_loop().sock_recv(sock, 1)
    second = await mesh.post(CHAT, chat(model="second"))
    ready = [model["id"] for model in mesh.a.status()["models"] if model["state"] == "ready"]
    assert ready == ["second"], f"there should be room for only one model: {ready}"
    return [second, await mesh.post(CHAT, chat(model="first"))]


async def large_pngs(mesh: Mesh, times: int) -> list[str]:
    return await asyncio.gather(*(mesh.post(CHAT, chat([image(8000)])) for _ in range(times)))


async def largest_photos(mesh: Mesh, times: int) -> list[str]:
    """200 million pixels in the largest file, on each API, at the head and through its peer."""
    file = photos.jpeg(16_320, 12_240, MAX_IMAGE_BYTES)
    digits, outcomes = base64.b64encode(file), []
    url, words = "data:image/jpeg;base64,FILE", {"type": "text", "text": "w1 🙂"}
    block = {"type": "image", "source": {"type": "base64", "data": "FILE"}}
    said = {"role": "user", "content": "w1 🙂", "images": ["FILE"]}
    asked = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    bodies = {
        CHAT: chat([{"type": "image_url", "image_url": {"url": url}}, words]),
        "/v1/messages": chat([block, words]),
        "/v1/responses": json.dumps({"input": [asked], "max_output_tokens": 16}).encode(),
        "/api/chat": chat(model="tiled", messages=[said], options={"num_predict": 2}),
    }
    for turn, (path, body) in enumerate(bodies.items()):
        data, ports = body.replace(b"FILE", digits), [node.port for node in mesh.nodes]
        posts = (mesh.post(path, data, port=ports[(turn + n) % 2]) for n in range(times))
        outcomes += await asyncio.gather(*posts)
    return outcomes


async def silent(mesh: Mesh, times: int) -> list[str]:
    socks = [await mesh.connect() for _ in range(1100 * times)]
    return await asyncio.gather(*map(outcome, socks))


async def stalled(mesh: Mesh, times: int) -> list[str]:
    mesh.disk.send_signal(signal.SIGSTOP)
    outcomes, end = [], time.monotonic() + 8 * times
    while time.monotonic() < end:
        for node in mesh.nodes:
            outcomes.append(await asyncio.wait_for(mesh.post(CHAT, chat(), port=node.port), 10))
            node.http("GET", "/v1/models").raise_for_status()
        await asyncio.sleep(1)
    mesh.disk.send_signal(signal.SIGCONT)
    return outcomes


class Row(NamedTuple):
    act: Act
    right: str = "400"
    """What some requests must get. Of a crowd, the rest may be turned away."""
    model: str = SMALL_MODEL
    patience: int = SETTLE_SECONDS
    crowd: bool = True


def arrays(count: int) -> bytes:
    return b"[%s[1]]" % (b"[1]," * count)


def turns(count: int, content: object) -> bytes:
    return chat(
        messages=[{"role": ("user", "assistant")[n % 2], "content": content} for n in range(count)]
    )


HEIC = tiny_projectors.part_of(photos.heic(16_320, 12_240, photos.turned(3)))
TOOLS = {"stream": True, "tools": [tool({"type": "object"})], "tool_choice": "required"}
ROWS = {
    "unread": Row(unread, "200", patience=90, crowd=False),
    "arrays": Row(at_once(3, EMBED, lambda: b'{"input":%s}' % arrays(3_900_000))),
    "schema": Row(
        at_once(3, CHAT, lambda: chat(tools=[tool({"enum": [[]] * 5_000_000})])),
    ),
    # The largest bodies that are let in, and so are parsed.
    "values": Row(at_once(1, "/v1/completions", lambda: chat(prompt=[1000] * 1_199_000))),
    "objects": Row(at_once(1, CHAT, lambda: chat(tools=[tool({"enum": [{"a": "b"}] * 199_000})]))),
    "lists": Row(at_once(1, CHAT, lambda: chat(tools=[tool({"enum": [[1000] * 5] * 199_000})]))),
    "fields": Row(at_once(1, CHAT, lambda: chat(**{f"k{n}": 1 for n in range(399_000)})), "200"),
    "biases": Row(at_once(1, CHAT, lambda: chat(logit_bias=dict.fromkeys(range(399_000), 1)))),
    "messages": Row(at_once(1, CHAT, lambda: turns(20_000, [{"type": "text", "text": "a"}] * 2))),
    "forwarded": Row(at_once(1, CHAT, lambda: turns(20_000, "a"), peer=True)),
    "string": Row(at_once(1, CHAT, lambda: chat("word " * 3_300_000))),
    "surrogates": Row(at_once(1, CHAT, lambda: chat("\ud83d" * 2_750_000))),
    "images": Row(at_once(2, CHAT, lambda: chat([image(64) for _ in range(256)])), model=SMOLVLM),
    "png": Row(large_pngs, "200", TINY, crowd=False),
    "photos": Row(largest_photos, "200", TINY),
    "heic": Row(at_once(1, CHAT, lambda: chat([HEIC])), "200", TINY, crowd=False),
    "letters": Row(at_once(1, CHAT, lambda: chat("a" * (MAX_BODY_BYTES - 100))), "413"),
    "silent": Row(silent, "closed"),
    "uploads": Row(at_once(100, CHAT, lambda: b" " * (15 << 20), missing=1), "408"),
    "tools": Row(at_once(60, CHAT, lambda: chat(**TOOLS)), "200"),
    "refused": Row(at_once(150, CHAT, lambda: chat("one " * 3000, **TOOLS))),
    "disk": Row(stalled, "200", crowd=False),
}


def measure(mesh: Mesh, name: str, times: int, idle: Level) -> bool:
    row, start = ROWS[name], time.monotonic()
    probes = [in_a_process(watch_health, node.port) for node in mesh.nodes]
    gauge = in_a_process(watch_level, mesh.pids)
    try:
        outcomes = Counter(asyncio.run(asyncio.wait_for(row.act(mesh, times), ROW_SECONDS)))
    except TimeoutError:
        outcomes = Counter(["timeout"])
    end, allowed = time.monotonic(), idle._replace(mib=idle.mib + KEPT_MIB)
    while not (back := all(map(int.__le__, final := level(mesh.pids), allowed))):
        if time.monotonic() > end + row.patience:
            break
        time.sleep(0.5)
    worst, peak = max(probe() for probe in probes), gauge()
    checks = {
        "outcomes": row.right in outcomes
        and outcomes.keys() <= {row.right, *TURNED_AWAY * row.crowd},
        "health": worst <= HEALTH_SECONDS,
        "cap": peak.mib <= CAP_MIB,
        "idle": back,
        "peer": mesh.whole(),
    }
    missed = [what for what, held in checks.items() if not held]
    levels = "".join(
        f"{'/'.join(map(str, each)):>17}" for each in zip(idle, peak, final, strict=True)
    )
    print(
        f"{name:11}{times:2}x{end - start:5.0f}{worst * 1e3:8.0f}{levels}"
        f"  {'stayed' if checks['peer'] else 'LEFT':8}{dict(outcomes)}",
        *(f"MISSED: {what}" for what in missed),
        flush=True,
    )
    return not missed


def main(*names: str) -> int:
    if unknown := set(names) - set(ROWS):
        sys.exit(f"No such row: {', '.join(unknown)}. There are: {', '.join(ROWS)}.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(
        f"Idle/peak/final, of both nodes. Capped at {CAP_MIB} MiB by RLIMIT_DATA and by measuring."
    )
    print(f"{'s':>19}{'health':>8}{'MiB':>17}{'processes':>17}{'sockets':>17}  peer    outcomes")
    passed = True
    for name in names or ROWS:
        with ExitStack() as stack:
            mesh = Mesh(stack, ROWS[name])
            idle = level(mesh.pids)
            for times in (1, 10):
                passed &= measure(mesh, name, times, idle)
    return not passed


if __name__ == "__main__":
    if not os.environ.get(INSIDE):  # so that the mount and every node end with this process
        alone = ["unshare", "-rmpf", "--kill-child", "--mount-proc", sys.executable, *sys.argv]
        os.execvpe("unshare", alone, os.environ | {INSIDE: "1"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a first process would ignore it
    sys.exit(main(*sys.argv[1:]))
