"""Whatever the drafts, depth, timing, stop rule and hang-ups, the answer is plain decoding's."""

import random

import anyio
import pytest

from fake_ring import Learner, Oracle, fake_ring, job
from stagemesh import Draft, Sampling
from stagemesh.decoding.controller import Bounds
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.testing import FakeBackend
from stagemesh.testing.language import END

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]


class Liar:
    """Sure of nonsense, and now and then out of contract."""

    def __init__(self, rng):
        self.rng = rng

    def open(self, caller):
        return self

    def extend(self, tokens):
        pass

    def propose(self, guessed, limit):
        tokens = self.rng.choices(b"abc ", k=self.rng.randrange(2 * limit))
        faults = [
            lambda: Draft([*tokens, -1]),
            lambda: Draft([10**6, *tokens]),
            lambda: Draft(tokens, [0.5]),
            lambda: Draft(["a"]),
            lambda: None,
            lambda: 1 / 0,
        ]
        if self.rng.random() < 0.03:
            return self.rng.choice(faults)()
        return Draft(tokens, [self.rng.choice([1.0, 7.0, -1.0, float("nan")])] * len(tokens))


def some_jobs(rng, backend):
    """Prompts that start alike, or that carry on from earlier answers, to use the prefix cache."""
    texts, jobs = [[*rng.choices(b"abcde ", k=90)]], []
    for _ in range(6):
        earlier = rng.choice(texts)
        prompt = earlier[: rng.choice([len(earlier), rng.randrange(1, len(earlier) + 1)])][:150]
        prompt += rng.choices(b"abcde ", k=rng.choice([0, 1, 20]))
        prompt += [END, *b"ab"] * (rng.random() < 0.5)
        sampling = Sampling(
            temperature=rng.choice([0, 1]),
            seed=rng.randrange(3),
            presence_penalty=rng.choice([0, 1]),
            ignore_eos=rng.random() < 0.3,
        )
        length = rng.choice([1, 2, rng.randrange(1, 60), 200 - len(prompt)])
        jobs.append(job(prompt, min(length, 200 - len(prompt)), sampling, caller=rng.choice("xxy")))
        texts.append(prompt + backend.plain(prompt, sampling, jobs[-1].max_tokens))
    return jobs


@pytest.mark.parametrize("seed", range(80))
async def test_the_answer_is_that_of_plain_decoding(seed, tmp_path):
    rng = random.Random(seed)
    rewind, pipelined = rng.choice(
        [(None, True)] * 3 + [(5, True), (7, False), (64, False), (0, False)]
    )
    backend = FakeBackend(
        tmp_path, layers=4, mean_length=60, rewind=rewind, pipelined=pipelined, mtp=seed % 5 == 0
    )
    backend.drafts_only = rewind == 5 and seed % 3 > 0
    jobs = some_jobs(rng, backend)
    error_rate, rtt = rng.choice([0, 0.05, 0.5]), rng.choice([0, 0.002, 0.05])
    oracle = Oracle(backend, jobs, lambda _: rng.random() < error_rate, rng.choice([None, 0.99]))
    learner = Learner(backend, jobs, lambda _: (rng.random() < 0.8, rng.random()), 0.0005)
    parallel = rng.randint(1, 3)

    async def client(ring, job):
        await anyio.sleep(rng.choice([0, rng.uniform(0, 3)]))
        expected = backend.plain(job.prompt, job.sampling, job.max_tokens)
        if rng.random() < 0.3:
            with anyio.move_on_after(rng.uniform(0, 0.3)):
                answer = await ring.ask(job, hang_up_after=rng.randrange(1, 20))
                assert answer.tokens == expected[: len(answer.tokens)]
        assert (await ring.ask(job)).tokens == expected

    async with fake_ring(
        backend,
        rng.choice([oracle, oracle, oracle, Liar(rng)]),
        stages=rng.randint(1, 4),
        delay=lambda: rng.uniform(0, rtt),
        bounds=Bounds(
            least=rng.choice([1, 3]), most=rng.choice([3, 64]), depth=rng.choice([1, 2, 64])
        ),
        batched=rng.choice([None, learner]),
        parallel=parallel,
        slots=parallel + rng.randint(0, 2),
        width=rng.choice([8, 64]),
        context=200,
        stores=[PrefixStore(lambda _: rng.choice([0, 4000, *[1 << 20] * 6])) for _ in range(4)],
    ) as ring:
        async with anyio.create_task_group() as tasks:
            for each in jobs:
                tasks.start_soon(client, ring, each)
        await anyio.sleep(5)
        assert not backend.misuses
        assert not ring.pipeline.scheduler.flights
        assert backend.stages[-1].open_sequences == 0
