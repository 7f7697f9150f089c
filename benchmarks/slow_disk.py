"""Serves a model from a slow disk with a cold page cache (Linux, FUSE and user namespaces).

    python benchmarks/slow_disk.py MODEL.gguf [--mb-s 12]

A request is sent as soon as the node answers. It must be answered, however long the reading takes,
with progress in the status all the while, no stage judged stuck, and nothing left to read.
"""

import argparse
import ctypes
import errno
import os
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from stagemesh.cli.trial.node import LocalNode

LOOKUP, FORGET, GETATTR, OPEN, READ, RELEASE, INIT, INTERRUPT = 1, 2, 3, 14, 15, 18, 26, 36
ROOT, FILE, KEEP_CACHE, DAY = 1, 2, 2, 86400
REQUEST = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 4}


class SlowDisk:
    """A read-only FUSE file system with one file. See the kernel's `include/uapi/linux/fuse.h`."""

    def __init__(self, source: Path, folder: Path, speed: float) -> None:
        self.path = folder / source.name
        self.read = 0
        self._source = os.open(source, os.O_RDONLY)
        self._speed = speed
        self._device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={self._device},rootmode=40000,user_id=0,group_id=0".encode()
        if ctypes.CDLL(None, use_errno=True).mount(b"slow", bytes(folder), b"fuse", 1, options):
            raise OSError(ctypes.get_errno(), "cannot mount")
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            request = os.read(self._device, 1 << 18)
            _, operation, unique, node = struct.unpack_from("=IIQQ", request)
            if operation not in (FORGET, INTERRUPT):
                answer = self._answer(operation, node, request[40:])
                error, body = (-answer, b"") if isinstance(answer, int) else (0, answer)
                os.write(self._device, struct.pack("=IiQ", 16 + len(body), error, unique) + body)

    def _answer(self, operation: int, node: int, body: bytes) -> bytes | int:
        if operation == INIT:
            return struct.pack("=4I2HI", 7, 22, 1 << 17, 0, 0, 0, 4096)
        if operation == LOOKUP:
            if body.rstrip(b"\0") != os.fsencode(self.path.name):
                return errno.ENOENT
            return struct.pack("=4Q2I", FILE, 0, DAY, DAY, 0, 0) + self._attributes(FILE)
        if operation == GETATTR:
            return struct.pack("=Q2I", DAY, 0, 0) + self._attributes(node)
        if operation == OPEN:
            return struct.pack("=Q2I", 0, KEEP_CACHE, 0)
        if operation == READ:
            _, offset, size = struct.unpack_from("=QQI", body)
            time.sleep(size / self._speed)
            self.read += size
            return os.pread(self._source, size, offset)
        return b"" if operation == RELEASE else errno.ENOSYS

    def _attributes(self, node: int) -> bytes:
        mode = stat.S_IFDIR | 0o555 if node == ROOT else stat.S_IFREG | 0o444
        size = os.fstat(self._source).st_size
        return struct.pack("=6Q10I", node, size, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)


def measure(disk: SlowDisk, node: LocalNode, patience: float) -> None:
    start = time.monotonic()
    node.wait("/health")
    shown = set()
    with (
        httpx.Client(base_url=node.url, timeout=None, trust_env=False) as client,
        ThreadPoolExecutor() as pool,
    ):
        reply = pool.submit(client.post, "/v1/chat/completions", json=REQUEST)
        while (model := client.get("/api/status").json()["models"][0])["state"] != "ready":
            if model["state"] == "failed" or (model["reason"] and model["head"]):
                node.kill()
                sys.exit(f"FAILED after {time.monotonic() - start:.0f} s: {model['reason']}")
            shown.add(model["progress"]["done"] if model["progress"] else 0)
            time.sleep(0.5)
        ready, read = time.monotonic() - start, disk.read
        status = reply.result().status_code
        client.post("/v1/chat/completions", json=REQUEST).raise_for_status()
    size = disk.path.stat().st_size
    print(f"ready after {ready:.0f} s, having read {read / 1e6:,.0f} of {size / 1e6:,.0f} MB")
    print(f"{len(shown)} steps of progress; the waiting request got a {status}")
    print(f"{(disk.read - read) / 1e3:,.0f} kB were read for the first requests")
    if ready < patience:
        print(f"That is within a request's patience of {patience:.0f} s. Try a lower --mb-s.")
    # A kernel that reclaims idle pages may already have taken a few back.
    if status != 200 or len(shown) < 2 or disk.read - read > size / 1000:
        sys.exit("FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--mb-s", type=float, default=12)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not arguments.inside:
            command = ["unshare", "-rm", sys.executable, *sys.argv, "--inside"]
            sys.exit(subprocess.call(command, env=os.environ | {"TMPDIR": folder}))
        mount, node = Path(folder, "disk"), LocalNode("a", Path(folder, "node"))
        mount.mkdir()
        disk = SlowDisk(arguments.model, mount, arguments.mb_s * 1e6)
        node.serve("--model", disk.path, "--ctx-size", 512, "--parallel", 1, "--threads", 1)
        try:
            measure(disk, node, patience=60)
        finally:
            node.kill()


if __name__ == "__main__":
    main()
