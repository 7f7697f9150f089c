"""Throwaway `mesh serve` processes on loopback, for `mesh run`, the demo and the benchmark."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import httpx
import psutil

from stagemesh import MeshError, UsageError
from stagemesh.runtime.peers.inviting import invite
from stagemesh.runtime.peers.state import read_state

LOOPBACK = "127.0.0.1"
MESH = (sys.executable, "-P", "-m", "stagemesh")
POLL_SECONDS = 0.1

_PORTS = range(12_000, 32_000)
"""Below the ephemeral range, so that no outgoing connection takes one before its node binds it."""
_turns = count(random.SystemRandom().randrange(len(_PORTS)))


def free_port() -> int:
    """Ports are given in turn, because one that was just given may not be bound yet."""
    while True:
        port = _PORTS[next(_turns) % len(_PORTS)]
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port


def clean_environment() -> dict[str, str]:
    """Without the user's settings, which could join a throwaway node to their real mesh."""
    return {name: text for name, text in os.environ.items() if not name.startswith("MESH_")}


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Signals wait for the block's end. A mask would do that too, but a child inherits one."""
    with ExitStack() as raising, ExitStack() as restoring:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if callable(handler := signal.getsignal(number)):
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, lambda came, _: raising.callback(signal.raise_signal, came))
        yield


class LocalNode:
    """Keeps its state, its store and its log in `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.state_dir = folder / "state"
        self.cache_dir = folder / "cache"
        self.log_file = folder / "log"
        self.port, self.bind_port = free_port(), free_port()
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def flags(self) -> dict[str, object]:
        return {
            "--name": self.name,
            "--port": self.port,
            "--bind-ip": LOOPBACK,
            "--bind-port": self.bind_port,
            "--state-dir": self.state_dir,
            "--cache-dir": self.cache_dir,
        }

    def serve(self, *flags: object, token: str = "", detach: bool = False) -> None:
        own = [word for pair in self.flags.items() for word in pair]
        self.launch([*MESH, "serve", *own, *flags], {"MESH_JOIN": token}, detach=detach)

    def serve_within(
        self, stack: ExitStack, *flags: object, token: str = "", detach: bool = False
    ) -> None:
        """Returns once it answers. The stack kills it, even after a signal as it starts."""
        with _uninterrupted():
            self.serve(*flags, token=token, detach=detach)
            stack.callback(self.kill)
        self.wait("/health")

    def launch(
        self, command: Sequence[object], variables: Mapping[str, str], *, detach: bool = False
    ) -> None:
        """Unless detached it shares this process's group, so whatever ends that ends the node."""
        with self.log_file.open("ab") as log:
            self.process = psutil.Popen(
                list(map(str, command)),
                env={**clean_environment(), **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=detach,
            )

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def token(self) -> str:
        return invite(read_state(self.state_dir))

    def answers(self, path: str) -> bool:
        try:
            # There is no TLS here, and `verify` would load every root certificate for each poll.
            return httpx.get(self.url + path, trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False

    def check(self) -> None:
        """If the node has exited, raise what it said last."""
        if (code := self.process.poll()) is None:
            return
        if code == 2 and "error: " in (log := self.log()):
            raise UsageError(("\n" + log).rpartition("\nerror: ")[2].strip())
        last = "\n".join(self.log().splitlines()[-15:])
        raise MeshError(f"The node {self.name} exited with status {code}. Its log ends:\n{last}")

    def wait(self, path: str) -> None:
        """Until `path` answers, or the node exits."""
        while not self.answers(path):
            self.check()
            time.sleep(POLL_SECONDS)

    def kill(self) -> None:
        """End it and its children at once. Nothing that it holds is worth a drain."""
        if self.process.poll() is not None:
            return
        family: list[psutil.Process] = [self.process]
        with suppress(psutil.NoSuchProcess):
            family += self.process.children(recursive=True)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
