"""Whatever a head sends, a worker's stage sees only well-formed frames, and the worker lives on."""

import tempfile
from contextlib import aclosing, suppress
from pathlib import Path

import anyio
import msgspec
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from core.mesh.cluster import Cluster, model, until
from stagemesh import Ahead, Close, Fork, LinkError, Opening, Pool, Sampling, StageOptions, Window
from stagemesh.decoding.frames import Frame, work_of
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.serving.messages import STAGE, Assign, Failed, Loaded
from stagemesh.runtime.serving.topology import Report

OPTIONS = StageOptions(context=32, slots=2, width=8)
ROW_BYTES = 8

fuzzed = settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def mostly(usual, odd):
    return st.integers(0, 9).flatmap(lambda n: odd if n == 9 else usual)


ODD = st.sampled_from([-(2**63), -1, 2, 3, 9, 31, 33, 257, 2**31, 2**32, 2**64 - 1])
TOKENS = st.lists(mostly(st.integers(0, 256), ODD), max_size=5)
OPENINGS = st.builds(
    Opening,
    st.builds(Sampling, seed=mostly(st.just(1), st.none()), temperature=st.floats()),
    st.binary(max_size=4),
    TOKENS,
)
SLOT, ZERO = mostly(st.integers(0, 1), ODD), mostly(st.just(0), ODD)
PLACE = {"slot": SLOT, "epoch": ZERO, "position": ZERO}
WINDOWS = st.builds(
    Window,
    **PLACE,
    tokens=TOKENS,
    outputs=SLOT,
    opening=st.none() | OPENINGS,
    checkpoint=mostly(st.none(), ODD),
    ahead=mostly(st.none(), st.builds(Ahead, ODD)),
)
POOLS = st.builds(Pool, **PLACE, tokens=TOKENS, outputs=SLOT)
MOVES = st.builds(Close, SLOT, ZERO) | st.builds(Fork, **PLACE, source=SLOT)


@st.composite
def messages(draw):
    windows = draw(st.lists(draw(st.sampled_from([WINDOWS, POOLS])), max_size=2))
    size = ROW_BYTES * sum(len(window.tokens) for window in windows)
    size += draw(mostly(st.just(0), st.integers(-8, 8)))
    frame = Frame(
        0, work_of(windows), draw(mostly(st.just(10.0), st.floats())), bytes(max(size, 0))
    )
    frame.moves = draw(mostly(st.just([]), st.lists(MOVES, max_size=1)))
    message = bytearray(msgspec.msgpack.encode(frame))
    for at, byte in draw(
        mostly(st.just([]), st.lists(st.tuples(st.integers(0), st.integers(0, 255))))
    ):
        message[at % len(message)] = byte
    return bytes(message)


CHANGES = st.dictionaries(st.sampled_from(["start", "end", "ram"]), ODD | st.integers(0, 8))
SIZES = st.dictionaries(st.sampled_from(["context", "slots", "width", "attached_tokens"]), ODD)


def lease_in_turn(attempts):
    """Lease a stage for each (changes to the assignment, messages). Returns the reports."""
    reports = []

    async def scenario():
        head = await cluster.serve("b", model())
        await head.ask(tokens=1).end()
        manifest = head.backend.model().manifest
        usual = Assign(
            model="fake",
            manifest=manifest,
            options=OPTIONS,
            generation="fuzz",
            start=4,
            end=8,
            ram=5000,
        )
        for changes, sent in attempts:
            link = await head.node.mesh.connect(cluster["b"].state.id, STAGE)
            with suppress(LinkError), anyio.fail_after(60):
                async with aclosing(link):
                    channel = Channel(link, Report)
                    await channel.send(replace(usual, **changes))
                    while not isinstance(await channel.receive(), Loaded):
                        pass
                    for message in sent:
                        await link.send(message)
                        reports.append(await channel.receive())
            await until(lambda: not cluster["b"].lent, 5)
        await anyio.sleep(0.01)  # for the last close to arrive
        assert not cluster.leaks()

    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        cluster.run(scenario)
    return reports


def test_no_malformed_frame_reaches_a_stage():
    reports = []

    @fuzzed
    @given(st.lists(st.lists(messages(), min_size=1, max_size=2), min_size=25, max_size=25))
    def send(batches):
        reports.extend(lease_in_turn([({}, batch) for batch in batches]))

    send()
    assert any(isinstance(report, Frame) and report.outcomes for report in reports)
    assert any(isinstance(report, Failed) and "malformed" in report.reason for report in reports)


@fuzzed
@given(st.lists(st.tuples(CHANGES, SIZES), min_size=10, max_size=10))
def test_an_absurd_assignment_costs_the_worker_nothing(assignments):
    lease_in_turn(
        [(changes | {"options": replace(OPTIONS, **sizes)}, []) for changes, sizes in assignments]
    )
