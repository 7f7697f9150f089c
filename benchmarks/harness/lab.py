"""Real `mesh` processes on loopback. Tests get a `Lab` from the `lab` fixture."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx
import psutil

from stagemesh.cli.trial.node import MESH, POLL_SECONDS, LocalNode, clean_environment

PATIENCE = 3000
"""Polls before a wait fails. They are counted, not timed, so a busy machine only gets longer."""


def until(probe, what="the condition", polls=PATIENCE):
    """The first true value that `probe` returns."""
    for _ in range(polls):
        if value := probe():
            return value
        time.sleep(POLL_SECONDS)
    raise AssertionError(f"gave up waiting for {what}")


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def install_plugin(folder, package, source, entry_point):
    """Write a one-module distribution, which is installed wherever `folder` is on the path."""
    (folder / f"{package}.py").write_text(source)
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[stagemesh]\n{entry_point}\n")


class Node(LocalNode):
    """A `LocalNode` in a process group of its own."""

    prefix = ()

    def start(self, *flags, command="serve", prefix=(), env=None):
        """A flag given here replaces the node's own. It may be started again once it has ended."""
        words = [str(flag) for flag in flags]
        own = self.flags | ({"--threads": 1} if command == "serve" else {})
        for flag in own.keys() & words:
            del own[flag]
            name = flag.removeprefix("--").replace("-", "_")
            if hasattr(self, name):
                setattr(self, name, type(getattr(self, name))(words[words.index(flag) + 1]))
        self.prefix = [str(word) for word in prefix]
        arguments = [command, *(str(word) for pair in own.items() for word in pair), *words]
        self.launch([*self.prefix, *MESH, *arguments], env or {}, detach=True)
        return self

    def answers(self, path):
        if not self.prefix:
            return super().answers(path)
        url = self.url + path
        # The prefix may have put it in a network namespace, so ask from there.
        fetch = f"import urllib.request as u; u.build_opener(u.ProxyHandler({{}})).open({url!r})"
        command = [*self.prefix, MESH[0], "-S", "-c", fetch]
        return subprocess.run(command, capture_output=True).returncode == 0

    def wait(self, path="/readyz"):
        until(lambda: self.answers(path) or self.check(), f"{self.name} to answer {path}")
        return self

    def http(self, method, path, **options):
        plain = {"trust_env": False, "verify": False}  # or each poll would read the certificates
        return httpx.request(method, self.url + path, timeout=300, **plain, **options)

    def status(self):
        return self.http("GET", "/api/status").raise_for_status().json()

    def chat(self, content, **fields):
        """A whole greedy completion, as JSON."""
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0}
        body |= {"max_tokens": 16} | fields
        response = self.http("POST", "/v1/chat/completions", json=body)
        assert response.is_success, response.text
        return response.json()

    def signal(self, number):
        """Send it to the node's whole process group, as a terminal would."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def kill(self):
        super().kill()
        self.signal(signal.SIGKILL)


class Lab:
    """Owns every node that it starts, and kills them when its block ends."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.nodes = []
        self._numbers = count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()

    def start(self, name, *flags, **options):
        """Start `mesh serve`, and wait for nothing. The options are those of `Node.start`."""
        node = Node(name, self.folder / f"{next(self._numbers)}-{name}")
        self.nodes.append(node.start(*flags, **options))
        return node

    def node(self, name, *flags, **options):
        """A node that answers `/health`."""
        return self.start(name, *flags, **options).wait("/health")

    def serve(self, model, *flags, **options):
        """One node, `a`, with the model ready."""
        return self.start("a", "--model", model, *flags, **options).wait()

    def split(self, model, *flags, **options):
        """The head `a` and the worker `b`, with the model ready. The flags are the head's.

        It is split by layers unless they say how, since on loopback either way may be quicker.
        """
        if not {"--split-mode", "--split-topology-lock"} & set(flags):
            flags += ("--split-mode", "layer")
        head = self.node("a", "--model", model, "--split", *flags, **options)
        worker = self.node("b", "--join", head.token(), **options)
        return head.wait(), worker

    def run(self, *arguments, env=None, prefix=(), **options):
        """Run a `mesh` command to its end, with the lab's own default folders."""
        folders = {
            "STATE_DIRECTORY": str(self.folder / "state"),
            "CACHE_DIRECTORY": str(self.folder / "cache"),
        }
        return subprocess.run(
            [str(word) for word in (*prefix, *MESH, *arguments)],
            env=clean_environment() | folders | {"COLUMNS": "200"} | (env or {}),
            capture_output=True,
            text=True,
            **options,
        )
