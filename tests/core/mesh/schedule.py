"""One seeded schedule of requests and faults, and what must hold at its end."""

import random
from collections import Counter
from contextlib import nullcontext, suppress

import anyio

from core.mesh.cluster import HALF, MEMORY, PROMPT, THIRD, Cluster, chat, model, shared, until
from core.mesh.sabotage import IN_A_LOAD, IN_AN_ANSWER, IN_SHARES, InjectedError, sabotaged
from stagemesh import MeshError, Sampling
from stagemesh.runtime.models.preview import Question
from stagemesh.testing.network import Network

FAULTS = ["kill", "kill", "kill", "freeze", "cut", "delay", "hang", "drain"]
TRAITS = [{}, {}, {"mtp": True}, {"rewind": 6, "pipelined": False}, {"rewind": 24}]
TRAITS += [{"rewind": 24, "drafts_only": True}]
COMMANDS = ["load", "load", "plan", "unload", "unload"]


class Schedule:
    def __init__(self, folder, seed):
        self.seed = seed
        self.random = pick = random.Random(seed)
        self.names = "abcd"[: pick.choice([2, 3, 3, 3, 3, 4])]
        self.memory = pick.choice([MEMORY, HALF, HALF, THIRD if self.names[2:] else HALF])
        self.impatient = pick.random() < 0.15
        self.appliances = pick.random() < 0.3
        self.delay = pick.choice([0.0005, 0.01, 0.04])
        network = Network(self.delay, jitter=self.delay * pick.random(), seed=seed)
        self.cluster = Cluster(folder, network, mean_length=100, **pick.choice(TRAITS))
        self.sees = pick.random() < 0.25
        self.mode, self.lock = "auto", {}
        if pick.random() < 0.4:
            self._share(folder)
        self.replies = []
        self.prompts = []
        self.faults = []
        self.injected = []
        self.tally = Counter(schedules=1)

    def _share(self, folder):
        """The planner shares stages as it sees fit, or must, or a lock pins any mixture."""
        pick = self.random
        self.cluster.backend["divides"] = True
        self.mode = pick.choice(["auto", "tensor", "tensor"])
        if pick.random() < 0.5:
            stages = [{"a": pick.randint(1, 4)}]
            for name in self.names[1:]:
                stages += [{}] * (pick.random() < 0.4)
                stages[-1] = stages[-1] | {name: pick.randint(1, 4)}
            folder.mkdir(exist_ok=True)
            self.mode, self.memory, self.lock = "auto", MEMORY, shared(folder, *stages)

    def run(self):
        self.cluster.run(self._play, self.seed)
        return self.tally

    async def _play(self):
        pick, cluster = self.random, self.cluster
        eyes = {"mmproj": "eyes"} if self.sees else {}
        served = model(split=True, drafts=pick.random() < 0.85, split_mode=self.mode, **eyes)
        for name in pick.sample(self.names, len(self.names)):
            await cluster.add(
                name,
                *([served] if name == "a" or self.appliances else []),
                max_memory=self.memory,
                prefix_cache_ram=pick.choice([0, 10_000, MEMORY, MEMORY, MEMORY]),
                failover_seconds=2 if self.impatient else 120,
                peer=tuple(f"{other}:1" for other in self.names),
                defaults=model("", **eyes),
                **self.lock,
            )
        await cluster["a"].ready()
        self.head = cluster["a"].model().head
        widths = [len(stage.nodes) for stage in cluster["a"].model().stages]
        self.shares = max(widths) > 1
        self.tally["shares and layers"] += self.shares and len(widths) > 1
        with self._sabotage() as self.injected:
            await self._storm()
        self.tally["exceptions"] += len(self.injected)
        for asked, reply, hung_up in self.replies:
            self._judge(asked, reply, hung_up)
        await self._calm()

    def _sabotage(self):
        pick = self.random
        if pick.random() < 0.6:
            return nullcontext([])
        if self.shares and pick.random() < 0.4:
            return sabotaged(*pick.choice(IN_SHARES), after=pick.choice([0, 1, 3]))
        if pick.random() < 0.4:
            return sabotaged(*pick.choice(IN_A_LOAD), times=pick.choice([1, 2]))
        return sabotaged(*pick.choice(IN_AN_ANSWER), after=pick.choice([0, 1, 3, 9]))

    async def _storm(self):
        pick = self.random
        async with anyio.create_task_group() as tasks:
            for _ in range(pick.randint(1, 3)):
                tasks.start_soon(self._client, pick.uniform(0, 0.3))
            for victim in pick.sample(self.names, pick.choice([1, 1, 2])):
                tasks.start_soon(self._fault, victim, pick.choice(FAULTS), pick.uniform(0, 0.5))
            for _ in range(pick.randint(2, 5) if pick.random() < 0.2 else 0):
                tasks.start_soon(self._operator, pick.choice(COMMANDS), pick.uniform(0, 0.6))

    async def _calm(self):
        """Every node still runs, the model is served again, and nothing else is held."""
        pick, cluster = self.random, self.cluster
        if any(fault in COMMANDS for fault, _ in self.faults):
            for member in cluster.members.values():
                with suppress(MeshError):
                    await member.node.unload("two")
            heads = "a" if self.lock else self.names
            if not any("fake" in cluster[name].node.advert().served for name in heads):
                await cluster["a"].node.load("fake")
        await until(lambda: all(cluster[name].serving() for name in self.names), 200, every=0.25)
        for attempt in range(20):  # two heads may still be becoming one
            asked = cluster[pick.choice(self.names)]
            last = await asked.ask(PROMPT[:20], tokens=4, caller=f"new {attempt}").end()
            await anyio.sleep(0.5)
            if not (problems := last.error or cluster.leaks()):
                break
        assert not problems, problems
        assert last.text == last.right
        assert not last.timings.cache_n, "another caller's prefix served it"
        for prompt, caller in self.prompts:  # from slots, or saved before the faults, or lost
            again = await asked.ask(prompt, tokens=3, caller=caller).end()
            if not again.error:
                assert again.text == again.right
                self.tally["prefixes reused" if again.timings.cache_n else "prefixes lost"] += 1
                self.tally["prefixes reused by shares"] += self.shares and again.timings.cache_n > 0

    async def _client(self, start):
        pick = self.random
        await anyio.sleep(start)
        asked = self.cluster[self.head if pick.random() < 0.4 else pick.choice(self.names)]
        if not asked.running:
            return
        prompt = PROMPT[: pick.randint(1, 80)] + pick.choice(["", "x", "yz"])
        if self.sees and pick.random() < 0.6:
            prompt = chat(prompt, pick.choice([b"a cat", b"a dog on a log"]))
        sampling = Sampling(
            temperature=pick.choice([0, 1]), seed=pick.randrange(99), presence_penalty=0.1
        )
        self.prompts.append((prompt, caller := pick.choice("xxy")))
        reply = asked.ask(prompt, pick.randint(1, 40), sampling, caller=caller)
        if hung_up := pick.random() < 0.15:
            await anyio.sleep(pick.uniform(0, 0.5))
            reply.scope.cancel()
        self.tally["images on shares"] += self.shares and not isinstance(prompt, str)
        self.replies.append((asked.name, await reply.end(), hung_up))

    async def _operator(self, command, start):
        """A command may be refused, or end with its node. It may not hang."""
        pick = self.random
        member = self.cluster[pick.choice([self.head, *self.names])]
        name = pick.choice(["fake", "two", "two"])
        await anyio.sleep(start)
        if not member.running:
            return
        self.faults.append((command, {name}))
        self.tally[command] += 1

        async def run(node):
            with suppress(MeshError, InjectedError):  # either is the HTTP request's error
                if command == "plan":
                    await node.plan(Question(f"fake:{name}"))
                else:
                    await (node.load(f"fake:{name}") if command == "load" else node.unload(name))

        with anyio.fail_after(200):
            await member.start_soon(run, member.node).wait()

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
                self.tally["heads stopped"] += name == self.head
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
        kinds = [fault for fault, _ in self.faults]
        stopped = {n for fault, names in self.faults if fault in ("kill", "drain") for n in names}
        if not reply.error and reply.timings:
            assert reply.text == reply.right
            assert (reply.prompt_tokens, reply.timings.predicted_n) == reply.usage
            self.tally["right"] += 1
            self.tally["right after a pause"] += reply.pause > 1
            self.tally["right after a pause of shares"] += reply.pause > 1 and self.shares
            self.tally["right after its head stopped"] += reply.pause > 1 and self.head in stopped
            return
        if not reply.error:
            assert hung_up or asked in stopped
            self.tally["hung up"] += 1
            return
        if reply.error.code == "stage_crashed":
            assert kinds.count("hang") + len(self.injected) > 1
        elif reply.error.code == "internal_error":
            assert self.injected
        else:
            crowded = "load" in kinds and "memory" in str(reply.error)
            unloaded = ("unload", {"fake"}) in self.faults
            assert self.impatient or asked in stopped or unloaded or crowded, reply.error
            assert reply.error.status == 503 or (reply.error.status == 404 and unloaded)
        self.tally["clear error"] += 1
