"""The decode path on fake stages, joined by links with a delay. There is no node around it."""

import math
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise

import anyio
import msgspec

from stagemesh import Brief, Draft, Hardware, Sampling, StageOptions
from stagemesh.decoding.controller import Bounds
from stagemesh.decoding.frames import Frame
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.steps import Job
from stagemesh.runtime.serving.drafter import Batched, Inline, Threaded
from stagemesh.runtime.serving.drafting import Drafting
from stagemesh.runtime.serving.moves import Mover
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.ring import LocalStage, Ring
from stagemesh.runtime.serving.warm_up import warm_up
from stagemesh.runtime.serving.watchdog import Watchdog
from stagemesh.testing.language import END

GREEDY = Sampling(temperature=0, seed=0, ignore_eos=True)


def job(prompt, max_tokens, sampling=GREEDY, caller="", prediction=()):
    prompt = list(prompt.encode() if isinstance(prompt, str) else prompt)
    brief = Brief(prompt_length=len(prompt), sampling=sampling, prediction=prediction)
    return Job(
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=sampling,
        ends={END},
        caller=caller,
        brief=brief,
    )


class Oracle:
    """A proposer that knows the answers, and gets the tokens that `wrong` picks wrong."""

    def __init__(self, backend, jobs, wrong=lambda position: False, claim=0.99):
        self.texts = [[*j.prompt, *backend.plain(j.prompt, j.sampling, j.max_tokens)] for j in jobs]
        self.wrong, self.claim = wrong, claim

    def open(self, caller):
        return _OracleDrafter(self)


class _OracleDrafter:
    def __init__(self, oracle):
        self.oracle, self.committed = oracle, []

    def extend(self, tokens):
        self.committed += tokens

    def propose(self, guessed, limit):
        oracle, start = self.oracle, len(self.committed) + len(guessed)
        known = (t for t in oracle.texts if t[: len(self.committed)] == self.committed)
        right = next(known, [])[start : start + limit]
        tokens = [(token + oracle.wrong(at)) % END for at, token in enumerate(right, start)]
        return Draft(tokens, None if oracle.claim is None else [oracle.claim] * len(tokens))


class Learner(Oracle):
    """As a draft model, it takes time. `skill` gives a position's (is it right, its claim)."""

    def __init__(self, backend, jobs, skill, step_seconds):
        super().__init__(backend, jobs, lambda at: not self.skill(at)[0])
        self.skill, self.step_seconds = skill, step_seconds
        self.passes = self.steps = self.read = 0

    def open(self, caller):
        drafter = _OracleDrafter(self)
        drafter.held = 0
        return drafter

    def unread(self, drafter, guessed):
        return max(len(drafter.committed) + len(guessed) - drafter.held, 1)

    async def propose_all(self, asks):
        drafts, read = [], 0
        for ask in asks:
            drafter, chances = ask.drafter, []
            start, unread = (
                len(drafter.committed) + len(ask.guessed),
                self.unread(drafter, ask.guessed),
            )
            tokens = drafter.propose(ask.guessed, ask.limit).tokens
            while len(chances) < len(tokens) and math.prod(chances) >= ask.floor:
                chances.append(self.skill(start + len(chances))[1])
            drafts.append(Draft(tokens[: len(chances)], chances))
            read += unread if ask.limit else min(unread, 128)
            drafter.held = (
                start + len(chances) - 1 if ask.limit else drafter.held + min(unread, 128)
            )
        lengths = [len(draft.tokens) for draft in drafts]
        self.passes += max(lengths)
        self.steps += sum(lengths)
        self.read += read
        await anyio.sleep(self.step_seconds * (max(*lengths, 1) + (read + sum(lengths)) / 14))
        return drafts


@dataclass
class Answer:
    tokens: list
    cached: int
    first_seconds: float
    seconds: float
    longest_gap: float


@dataclass
class FakeRing:
    pipeline: Pipeline
    traces: list

    @property
    def counters(self):
        return self.pipeline.scheduler.counters

    async def ask(self, job, hang_up_after=math.inf):
        tokens, times, cached = [], [anyio.current_time()], 0
        async with self.pipeline.run(job) as steps:
            async for step in steps:
                tokens += step.tokens
                times.append(anyio.current_time())
                cached = step.cached
                if len(tokens) >= hang_up_after:
                    break
        gaps = [b - a for a, b in pairwise(times[1:])]
        return Answer(
            tokens, cached, times[1] - times[0], times[-1] - times[0], max(gaps, default=0)
        )

    async def ask_all(self, jobs):
        answers = {}

        async def ask(index, job):
            answers[index] = await self.ask(job)

        async with anyio.create_task_group() as tasks:
            for entry in enumerate(jobs):
                tasks.start_soon(ask, *entry)
        return [answers[index] for index in range(len(jobs))]


def _link(tasks, delay, deliver):
    send, receive = anyio.create_memory_object_stream(math.inf)

    async def carry():
        with send, receive:
            async for due, message in receive:
                await anyio.sleep_until(due)
                deliver(msgspec.msgpack.decode(message, type=Frame))

    async def put(frame):
        await anyio.lowlevel.checkpoint_if_cancelled()
        send.send_nowait((anyio.current_time() + delay(), msgspec.msgpack.encode(frame)))

    tasks.start_soon(carry)
    return put


async def _work(local, send):
    while True:
        await send(await local.compute())


@asynccontextmanager
async def fake_ring(
    backend,
    proposer=None,
    *,
    stages=2,
    delay=lambda: 0.01,
    bounds=Bounds(),  # noqa: B008
    parallel=1,
    slots=None,
    width=64,
    context=4096,
    reuse=True,
    stores=None,
    inline=True,
    batched=None,
):
    model = backend.model()
    options = StageOptions(
        context=context, slots=slots or parallel, width=width, attached_tokens=3 * backend.mtp
    )
    cuts = [backend.layers * n // stages for n in range(stages + 1)]
    async with AsyncExitStack() as stack:
        chain = []
        for layers in (range(*ends) for ends in pairwise(cuts)):
            opening = backend.stage(model, layers, options, Hardware(threads=1))
            stage = await stack.enter_async_context(opening)
            store = stores[len(chain)] if stores else PrefixStore(lambda _: 0)
            mover = Mover(stage, store, str(layers.start), "")
            chain.append(LocalStage(stage, model.manifest, layers, options, Watchdog(), mover))
        back, returned = map(stack.enter_context, anyio.create_memory_object_stream(math.inf))
        tasks = await stack.enter_async_context(anyio.create_task_group())
        inlets = [*(local.put for local in chain[1:]), back.send_nowait]
        sends = [_link(tasks, delay, inlet) for inlet in inlets]
        for local, send in zip(chain[1:], sends[1:], strict=True):
            tasks.start_soon(_work, local, send)

        names = tuple("abcd"[:stages])
        ring = Ring(names, chain[0], sends[0] if stages > 1 else None, returned.receive, 0.01)
        scheduler = Scheduler(
            options, await backend.assess(model, options), bounds, parallel, reuse
        )
        hired = [(Inline if inline else Threaded)("test", proposer)] * bool(proposer)
        hired += [Batched("model", batched)] * bool(batched)
        drafting = Drafting(scheduler, hired, END + 1) if hired else None
        traces = []
        pipeline = Pipeline("fake", scheduler, drafting, traces.append)
        tasks.start_soon(pipeline.drive, ring, await warm_up(ring, options))
        yield FakeRing(pipeline, traces)
        tasks.cancel_scope.cancel()
