"""Seeded schedules in which loads and evictions race with each other and with failures."""

import random
from collections import Counter
from contextlib import suppress

import anyio

from core.mesh.cluster import HALF, PROMPT, Cluster, until
from stagemesh import MeshError
from stagemesh.runtime.weights import resolving
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.testing.network import Network

MODELS = ["one", "two", "three"]
WHOLE = 2 * HALF
"""A node that lends this has room for one fake model."""


async def pull(member, *names):
    for name in names:
        store = ModelStore(member.settings.cache_dir)
        await resolving.pull(Named(name, f"fake:{name}", member.backend), store, lambda *_: None)


def loaded(member):
    return sorted(status.id for status in member.node.status().models)


class GuestSchedule:
    def __init__(self, folder, seed):
        self.seed = seed
        self.random = pick = random.Random(seed)
        self.names = "abc"[: pick.choice([2, 2, 3])]
        self.memory = pick.choice([HALF, HALF, WHOLE])
        delay = pick.choice([0.0005, 0.01, 0.04])
        self.cluster = Cluster(folder, Network(delay, jitter=delay * pick.random(), seed=seed))
        self.faults = pick.sample(["kill", "cut", "freeze", "unload"], pick.choice([0, 1, 1, 2]))
        self.tally = Counter()

    def run(self):
        self.cluster.run(self._play, self.seed)
        return self.tally

    async def _play(self):
        pick, cluster = self.random, self.cluster
        settings = {"max_memory": self.memory, "keep_alive": pick.choice([0, 3, 10])}
        peers = tuple(f"{name}:1" for name in self.names)
        for name in self.names:
            await cluster.add(name, peer=peers, **settings)
        for model in MODELS:
            for name in pick.sample(self.names, pick.choice([1, 2])):
                await pull(cluster[name], model)
        await anyio.sleep(3)
        async with anyio.create_task_group() as tasks:
            for _ in range(pick.randint(2, 5)):
                tasks.start_soon(self._client)
            for fault, victim in zip(self.faults, pick.sample(self.names, 2), strict=False):
                tasks.start_soon(self._fault, fault, cluster[victim], pick.uniform(0, 2))
        await until(lambda: not any(map(loaded, cluster.members.values())), 60, every=1)
        await until(lambda: not cluster.leaks(), 20, every=1)
        adverts = (member.node.advert() for member in cluster.members.values())
        assert not any(entry.claim for advert in adverts for entry in advert.models.values())

    async def _client(self):
        pick = self.random
        for _ in range(3):
            await anyio.sleep(pick.uniform(0, 0.5))
            if (asked := self.cluster[pick.choice(self.names)]).running:
                reply = asked.ask(
                    PROMPT[:20], pick.randint(1, 20), ref=f"fake:{pick.choice(MODELS)}"
                )
                if hung_up := pick.random() < 0.1:
                    await anyio.sleep(pick.uniform(0, 0.5))
                    reply.scope.cancel()
                await reply.end()
                if reply.timings:
                    assert reply.text == reply.right
                elif reply.error:
                    assert self.faults, reply.error
                    assert reply.error.status == 503, reply.error
                else:
                    assert hung_up or "kill" in self.faults
                self.tally["right" if reply.timings else "ended early"] += 1

    async def _fault(self, fault, victim, start):
        network, lasts = self.cluster.network, self.random.choice([0.1, 1, 8])
        other = self.random.choice(self.names.replace(victim.name, ""))
        await anyio.sleep(start)
        if fault == "kill":
            await victim.kill()
            await anyio.sleep(lasts / 4)
            await victim.start()
        elif fault == "cut":
            network.cut(victim.name, other)
            await anyio.sleep(lasts)
            network.heal(victim.name, other)
        elif fault == "freeze":
            network.freeze(victim.name)
            await anyio.sleep(lasts)
            network.thaw(victim.name)
        else:
            for model in loaded(victim):
                with suppress(MeshError):
                    await victim.node.unload(model)
