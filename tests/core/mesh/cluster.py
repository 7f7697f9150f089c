"""Whole nodes on the fake backend and the network in memory, for a virtual clock."""

import base64
import hashlib
import json
import math
import random
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import anyio
import trio
from msgspec.structs import replace
from trio.testing import MockClock

from seeding import instant_disks, seed_tasks
from stagemesh import (
    Chat,
    Delta,
    Draft,
    Finished,
    Generate,
    Image,
    Message,
    ProposerSpec,
    RequestError,
    Sampling,
)
from stagemesh.config.settings import ModelSettings, NodeSettings, Strategy
from stagemesh.runtime import disk
from stagemesh.runtime.answering import images
from stagemesh.runtime.models import assessing
from stagemesh.runtime.node import open_node
from stagemesh.runtime.peers.grants import Terms
from stagemesh.runtime.peers.inviting import invite
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.token import MeshSecret, Token
from stagemesh.runtime.plugins import Plugins
from stagemesh.testing import FakeBackend, language
from stagemesh.testing.network import Network

PROMPT = "the cat sat on the mat, and the dog sat on the log; " * 2
SEEDED = Sampling(temperature=0.8, seed=1, presence_penalty=0.1, ignore_eos=True)
MEMORY = 100_000
# With these, the fake model needs two nodes, or three.
HALF, THIRD = 5500, 4200


class Copier:
    """Drafts by the fake language's own rule, so it is mostly right."""

    def __init__(self, _=None):
        self.history = ""

    def open(self, caller):
        return Copier()

    def extend(self, tokens):
        self.history += "".join(map(chr, tokens))

    def propose(self, guessed, limit):
        text, tokens = self.history + "".join(map(chr, guessed)), []
        while len(tokens) < min(limit, 12) and (token := language.copy(text)) is not None:
            tokens.append(token)
            text += chr(token)
        return Draft(tokens, [0.9] * len(tokens))


def model(ref="fake", drafts=True, **fields):
    sources = (ProposerSpec("copier", Copier, inline=True),) * drafts
    sizes = {"ctx_size": 512, "parallel": 2, "exact": True}
    return ModelSettings(model=ref, strategy=Strategy(sources=sources), **sizes | fields)


def chat(text, image):
    """For a model with `mmproj`."""
    shown = Image(base64.b64encode(image).decode(), "image", len(text) // 2)
    return Chat(messages=(Message("user", text, images=(shown,)),))


def locked(folder, *names):
    bounds = [(0, 2), (2, 8)]
    stages = [
        {"node": node, "layer_start": start, "layer_end": end}
        for node, (start, end) in zip(names, bounds, strict=True)
    ]
    (folder / "lock.json").write_text(json.dumps({"version": 1, "model": "fake", "stages": stages}))
    return {"split_topology_lock": folder / "lock.json"}


def shared(folder, *stages):
    """A lock for these stages, of equal depth: each is its nodes' shares."""
    ends = [8 * n // len(stages) for n in range(len(stages) + 1)]
    pinned = [
        {"node": next(iter(shares)), "layer_start": start, "layer_end": end}
        | ({"shares": shares} if len(shares) > 1 else {})
        for shares, (start, end) in zip(stages, pairwise(ends), strict=True)
    ]
    (folder / "lock.json").write_text(json.dumps({"version": 2, "model": "fake", "stages": pinned}))
    return {"split_topology_lock": folder / "lock.json"}


async def until(probe, seconds=120, every=0.05):
    with anyio.fail_after(seconds):
        while not (value := probe()):  # noqa: ASYNC110
            await anyio.sleep(every)
    return value


async def appliances(cluster, order="abcd", gap=0, served=None, **settings):
    """Each knows the others' addresses, and nothing more."""
    peers = tuple(f"{name}:1" for name in order)
    for name in order:
        cluster.addresses.clear()
        await cluster.add(name, served or model(), peer=peers, **settings)
        await anyio.sleep(gap)
    await until(lambda: all(m.node.status().ready for m in cluster.members.values()))
    await anyio.sleep(5)
    (status,) = cluster[order[0]].node.status().models
    return cluster[status.head]


@dataclass
class Reply:
    """An answer, as far as it has come."""

    right: str
    usage: tuple[int, int]
    """The right counts of the prompt's tokens and the answer's."""
    text: str = ""
    error: RequestError | None = None
    timings: object = None
    starts: int = 0
    logprobs: list[int] = field(default_factory=list)
    pause: float = 0.0
    """The longest wait for more text."""
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)

    @property
    def prompt_tokens(self):
        return self.timings.prompt_n + self.timings.cache_n

    async def end(self):
        with anyio.fail_after(900):
            await self.ended.wait()
        assert self.right.startswith(self.text)
        return self

    async def is_right(self):
        await self.end()
        assert self.error is None
        return self.text == self.right


class Member:
    """A machine. Its key and its disk outlive the node that runs on it."""

    def __init__(self, cluster, name, models, backend, settings):
        folder = cluster.folder / name
        self.name = name
        self.cluster = cluster
        self.backend = FakeBackend(folder / "source", **cluster.backend | backend)
        self.state = State(hashlib.sha256(name.encode()).digest(), cluster.secret)
        self.settings = NodeSettings(
            name=name,
            state_dir=folder,
            cache_dir=folder / "cache",
            models=models,
            bind_port=1,
            threads=1,
            join=Token(cluster.secret, ("memory",), tuple(cluster.addresses)).encode(),
            **{"max_memory": MEMORY, "defaults": model("")} | settings,
        )
        self.node = None
        self.running = False

    async def start(self):
        await self.cluster.tasks.start(self._run)
        return self

    async def _run(self, task_status):
        transports = {"memory": self.cluster.network.spec(self.name)}
        plugins = Plugins(transports=transports, backends=[self.backend])
        self._scope, self._stopped = anyio.CancelScope(), anyio.Event()
        with self._scope:
            async with (
                open_node(self.settings, plugins, self.state) as self.node,
                anyio.create_task_group() as self._clients,
            ):
                self.running = True
                task_status.started()
                await anyio.sleep_forever()
        self.node = None
        self._stopped.set()

    async def kill(self):
        self.running = False
        self.cluster.network.kill(self.name)
        self._scope.cancel()
        await self._stopped.wait()

    def forget_token(self):
        self.settings = replace(self.settings, join=None)

    def start_soon(self, function, *arguments):
        """Run it as a request to this node. Returns an event that is set when it has ended."""
        ended = anyio.Event()

        async def run():
            try:
                await function(*arguments)
            finally:
                ended.set()

        self._clients.start_soon(run)
        return ended

    def ask(self, prompt=PROMPT, tokens=150, sampling=SEEDED, ref="fake", read_seconds=0, **more):
        """Start a request, which ends with this node if not before."""
        right = self.backend.plain(prompt, sampling, tokens, ref)
        text = bytes(token for token in right if token != language.END).decode()
        reply = Reply(text, (len(language.inputs_of(prompt)), len(right)))
        name = self.backend.identify(ref)
        request = Generate(model=name, prompt=prompt, sampling=sampling, max_tokens=tokens, **more)
        self._clients.start_soon(self._read, request, reply, read_seconds)
        return reply

    async def _read(self, request, reply, read_seconds):
        last = anyio.current_time()
        try:
            with reply.scope:
                async with self.node.call(request) as events:
                    async for event in events:
                        if isinstance(event, Delta):
                            reply.text += event.text
                            reply.logprobs += (each.token for each in event.logprobs)
                            reply.pause = max(reply.pause, anyio.current_time() - last)
                            await anyio.sleep(read_seconds)
                            last = anyio.current_time()
                        elif isinstance(event, Finished):
                            reply.timings = event.timings
                        else:
                            reply.starts += 1
        except RequestError as error:
            reply.error = error
        finally:
            reply.ended.set()

    def model(self, name="fake"):
        """Its status: this node's own, if it is one of the heads."""
        return next((m for m in self.node.status().models if m.id == name), None)

    def layout(self, name="fake"):
        """The stages in order, if the model is ready. Each is its nodes' names, joined."""
        status = self.model(name)
        stages = status.stages if status and status.state == "ready" else ()
        return ["".join(stage.nodes) for stage in stages]

    def serving(self):
        return any(m.id == "fake" and m.state == "ready" for m in self.node.status().models)

    def busy(self):
        return any(status.active_requests for status in self.node.advert().heads)

    async def ready(self, name="fake", seconds=120):
        return await until(lambda: self.layout(name), seconds)

    @property
    def lent(self):
        status = self.node.status().node
        return status.computes and self.settings.max_memory - status.memory_free


class Cluster:
    def __init__(self, folder, network=None, **backend):
        self.folder = folder
        self.network = network or Network(delay=0.002)
        self.backend = backend
        self.secret = MeshSecret.new()
        self.members = {}
        self.addresses = []

    def run(self, scenario, seed=0):
        async def main():
            async with anyio.create_task_group() as self.tasks:
                await scenario()
                self.tasks.cancel_scope.cancel()

        seed_tasks(seed)
        random.seed(seed)
        # A fake image has a few bytes: it needs no thread, and its rows no memory set aside.
        with (
            instant_disks(),
            mock.patch.object(images, "to_thread", SimpleNamespace(run_sync=disk.run)),
            mock.patch.object(assessing, "KEPT_BYTES", 0),
        ):
            trio.run(main, clock=MockClock(autojump_threshold=0))

    def __getitem__(self, name):
        return self.members[name]

    async def add(self, name, *models, backend=None, **settings):
        """Start a node, with a token that names those before it."""
        self.members[name] = Member(self, name, models, backend or {}, settings)
        self.addresses.append(f"memory://{name}:1")
        return await self.members[name].start()

    async def invite(self, name, by, *models, **terms):
        """Start a node, with a token that the owner `by` has made on those terms."""
        member = self.members[name] = Member(self, name, models, {}, {})
        member.state = State(member.state.node.key)
        member.settings = replace(member.settings, join=invite(self[by].state, Terms(**terms)))
        return await member.start()

    async def serve(self, workers, served=None, seconds=120, **settings):
        """The head `a`, once its model is ready. The workers are there first."""
        for name in workers:
            await self.add(name, **settings)
        await anyio.sleep(2)
        head = await self.add("a", served or model(split=True), **settings)
        await head.ready(seconds=seconds)
        return head

    def leaks(self):
        """What is held, beyond the stages that a head lists. Ask when the mesh is at rest."""
        running = [member for member in self.members.values() if member.node]
        heads = [s for m in running for s in m.node.status().models if s.head == m.name]
        found = [f"{s.head} has requests" for s in heads if s.active_requests or s.queued_requests]
        shares = [share for s in heads for stage in s.stages for share in stage.shares]
        for member in self.members.values():
            stages = [share for share in shares if share.node == member.name]
            found += member.backend.misuses
            if len(member.backend.stages) != len(stages):
                found.append(f"{member.name} holds {len(member.backend.stages)} stages")
            if member.node and member.lent != sum(stage.memory for stage in stages):
                found.append(f"{member.name} has lent {member.lent} bytes")
            if any(stage.open_sequences for stage in member.backend.stages):
                found.append(f"{member.name} has a sequence open")
        pairs = math.comb(len(running), 2)
        needed = 2 * pairs  # for control, and for usage
        needed += sum(max(2 * len(s.stages) - 3, 0) for s in heads)
        for followers in (len(stage.nodes) - 1 for s in heads for stage in s.stages):
            needed += 2 * followers + math.comb(followers + 1, 2)  # leases, moves and wires
        if self.network.open_links() > needed:
            found.append(f"{self.network.open_links()} links are open, not {needed}")
        return found
