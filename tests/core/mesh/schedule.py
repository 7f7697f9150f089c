"""One seeded schedule of requests and faults, and what must hold at its end."""

import random
from collections import Counter

import anyio

from core.mesh.cluster import HALF, MEMORY, PROMPT, THIRD, Cluster, model, until
from stagemesh import Sampling
from stagemesh.testing.network import Network

FAULTS = ["kill", "kill", "kill", "freeze", "cut", "delay", "hang", "drain"]
TRAITS = [{}, {}, {"mtp": True}, {"rewind": 6, "pipelined": False}, {"rewind": 24}]


class Schedule:
    def __init__(self, folder, seed):
        self.seed = seed
        self.random = pick = random.Random(seed)
        self.names = "abcd"[: pick.choice([2, 3, 3, 3, 4])]
        self.memory = pick.choice([MEMORY, HALF, HALF, THIRD if self.names[2:] else HALF])
        self.impatient = pick.random() < 0.15
        self.appliances = pick.random() < 0.2
        self.delay = pick.choice([0.0005, 0.01, 0.04])
        network = Network(self.delay, jitter=self.delay * pick.random(), seed=seed)
        self.cluster = Cluster(folder, network, mean_length=100, **pick.choice(TRAITS))
        self.replies = []
        self.faults = []
        self.tally = Counter(schedules=1)

    def run(self):
        self.cluster.run(self._play, self.seed)
        return self.tally

    async def _play(self):
        pick, cluster = self.random, self.cluster
        served = model(split=True, drafts=pick.random() < 0.85)
        for name in pick.sample(self.names, len(self.names)):
            await cluster.add(
                name,
                *([served] if name == "a" or self.appliances else []),
                max_memory=self.memory,
                failover_seconds=2 if self.impatient else 120,
                peer=tuple(f"{other}:1" for other in self.names),
            )
        await cluster["a"].ready()
        self.head = cluster["a"].model().head
        async with anyio.create_task_group() as tasks:
            for _ in range(pick.randint(1, 3)):
                tasks.start_soon(self._client, pick.uniform(0, 0.3))
            for victim in pick.sample(self.names, pick.choice([1, 1, 2])):
                if victim == self.head and pick.random() < 0.7:
                    continue
                tasks.start_soon(self._fault, victim, pick.choice(FAULTS), pick.uniform(0, 0.5))
        for asked, reply, hung_up in self.replies:
            self._judge(asked, reply, hung_up)

        await until(lambda: all(cluster[name].layout() for name in self.names), 200)
        for _ in range(20):  # two heads may still be becoming one
            last = await cluster[pick.choice(self.names)].ask(PROMPT[:20], tokens=4).end()
            await anyio.sleep(0.5)
            if not (problems := last.error or cluster.leaks()):
                break
        assert not problems, problems
        assert last.text == last.right

    async def _client(self, start):
        pick = self.random
        await anyio.sleep(start)
        asked = self.cluster[self.head if pick.random() < 0.8 else pick.choice(self.names)]
        if not asked.running:
            return
        prompt = PROMPT[: pick.randint(1, 80)] + pick.choice(["", "x", "yz"])
        sampling = Sampling(
            temperature=pick.choice([0, 1]), seed=pick.randrange(99), presence_penalty=0.1
        )
        reply = asked.ask(prompt, pick.randint(1, 40), sampling)
        if hung_up := pick.random() < 0.15:
            await anyio.sleep(pick.uniform(0, 0.5))
            reply.scope.cancel()
        self.replies.append((asked.name, await reply.end(), hung_up))

    async def _fault(self, name, fault, start):
        pick, network, victim = self.random, self.cluster.network, self.cluster[name]
        other = pick.choice(self.names.replace(name, ""))
        lasts = pick.choice([0.1, 1, 8])
        await anyio.sleep(start)
        self.faults.append((fault, {name, other} if fault == "cut" else {name}))
        self.tally[fault] += 1
        match fault:
            case "kill" | "drain":
                if fault == "drain":
                    await victim.node.drain()
                await victim.kill()
                await anyio.sleep(lasts / 4)
                await victim.start()
            case "freeze":
                network.freeze(name)
                await anyio.sleep(lasts)
                network.thaw(name)
            case "cut":
                network.cut(name, other)
                await anyio.sleep(lasts)
                network.heal(name, other)
            case "delay":
                network.delay(name, other, 0.5, jitter=0.5)
                await anyio.sleep(lasts)
                network.delay(name, other, self.delay)
            case "hang":
                victim.backend.hung = True
                await anyio.sleep(0.3)
                victim.backend.hung = False

    def _judge(self, asked, reply, hung_up):
        """Its text so far is right. An answer may end early only for a cause that excuses it."""
        if not reply.error and reply.timings:
            assert reply.text == reply.right
            self.tally["right"] += 1
            self.tally["right after a pause"] += reply.pause > 1
            return
        kinds = [fault for fault, _ in self.faults]
        stopped = {n for fault, names in self.faults if fault in ("kill", "drain") for n in names}
        disturbed = {name for _, names in self.faults for name in names}
        if not reply.error:
            assert hung_up or asked in stopped
            self.tally["hung up"] += 1
            return
        lost_head = self.head in stopped or (asked != self.head and {asked, self.head} & disturbed)
        outranked = self.appliances and {"cut", "freeze"} & set(kinds)
        if reply.error.code == "stage_crashed":
            assert kinds.count("hang") > 1
        else:
            assert self.impatient or lost_head or outranked, reply.error
            assert reply.error.status in (404, 503)
        self.tally["clear error"] += 1
