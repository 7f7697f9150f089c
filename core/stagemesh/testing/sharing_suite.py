"""What the core relies on in a backend whose stages can be shared, as tests for pytest."""

import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from itertools import combinations
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from stagemesh.backend import Backend, Extent, Hardware, Model, SharedStage, Stage, StageOptions
from stagemesh.errors import LinkError
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.sharing import Crew, Division, Share, Wire
from stagemesh.testing import backend_suite
from stagemesh.testing.backend_suite import SAMPLING, TEXT
from stagemesh.windows import Ahead, Fork, Load, Move, Opening, Outcome, Save, Window

Connect = Callable[[], Awaitable[tuple[socket.socket, socket.socket]]]
OPENING = Opening(replace(SAMPLING, logprobs=3), b"", ())


class Bench:
    """Opens a model's stages, each node with only the slices of its share."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        options: StageOptions,
        division: Division,
        connect: Connect,
        folder: Path,
    ) -> None:
        self.model, self.options, self.layers = model, options, range(model.manifest.layers)
        self.wires: list[dict[int, Wire]] = []
        """Of the latest shared stage, by rank."""
        self._backend, self._division = backend, division
        self._connect, self._folder = connect, folder

    def plain(self, layers: range) -> AbstractAsyncContextManager[Stage]:
        return self._backend.stage(self.model, layers, self.options, Hardware(threads=1))

    @asynccontextmanager
    async def shared(self, layers: range, *weights: int) -> AsyncIterator[list[SharedStage]]:
        """By rank. None is following yet."""
        wires: list[dict[int, Wire]] = [{} for _ in weights]
        self.wires = wires
        async with AsyncExitStack() as stack:
            for low, high in combinations(range(len(weights)), 2):
                near, far = map(stack.enter_context, await self._connect())
                up, down = secrets.token_bytes(32), secrets.token_bytes(32)
                wires[low][high], wires[high][low] = Wire(near, up, down), Wire(far, down, up)
            stages = []
            for rank, own in enumerate(wires):
                crew, hardware = Crew(Share(weights, rank), own), Hardware(threads=1)
                model = self._holding(layers, crew.share)
                opening = self._backend.shared_stage(
                    model, layers, self.options, hardware, crew, lambda *_: None
                )
                stages.append(await stack.enter_async_context(opening))
            yield stages

    @asynccontextmanager
    async def following(self, layers: range, *weights: int) -> AsyncIterator[list[SharedStage]]:
        async with self.shared(layers, *weights) as stages, anyio.create_task_group() as tasks:
            for follower in stages[1:]:
                tasks.start_soon(follower.follow)
            yield stages
            tasks.cancel_scope.cancel()

    def _holding(self, layers: range, share: Share) -> Model:
        extents, slices = {}, {}
        path = self._folder / f"slices-{secrets.token_hex(4)}"
        with path.open("wb") as file:
            for blob in self.model.manifest.needed(layers):
                extent, slicing = (
                    self.model.extents[blob.sha256],
                    self._division.sliced.get(blob.name),
                )
                if self._division.needs_whole(blob.name, share):
                    extents[blob.sha256] = extent
                elif slicing and slicing.size(share):
                    slices[blob.name] = Extent(str(path), file.seek(-file.tell() % 4096, 1))
                    with Path(extent.path).open("rb") as whole:
                        for part in slicing.ranges(share):
                            whole.seek(extent.offset + part.start)
                            file.write(whole.read(len(part)))
        return Model(self.model.manifest, extents, slices=slices)


class SharingSuite:
    """Subclass it, with the fixtures `backend` and `ref`: a small model that divides, is exact,
    rewinds and makes copies."""

    pytestmark = pytest.mark.anyio

    @pytest.fixture
    def connect(self) -> Connect:
        """Makes both ends of a wire's connection."""

        async def over_loopback() -> tuple[socket.socket, socket.socket]:
            with socket.create_server(("127.0.0.1", 0)) as server:
                ends = socket.create_connection(server.getsockname()), server.accept()[0]
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return ends

        return over_loopback

    @pytest.fixture
    async def bench(self, backend: Backend, ref: str, connect: Connect, tmp_path: Path) -> Bench:
        model = await backend.resolve(ref, ModelStore(tmp_path / "store"), lambda *_: None)
        traits = await backend.assess(model, backend_suite.OPTIONS)
        assert traits.division
        assert len(traits.division.layers) == model.manifest.layers
        options = replace(backend_suite.OPTIONS, notes=traits.notes)
        return Bench(backend, model, options, traits.division, connect, tmp_path)

    @pytest.fixture
    async def prompt(self, backend: Backend, bench: Bench) -> list[int]:
        return list(await (await backend.tokenizer(bench.model)).encode(TEXT))

    async def test_shares_change_no_outcome_of_prompts_drafts_or_going_ahead(
        self, bench: Bench, prompt: list[int]
    ) -> None:
        async with bench.plain(bench.layers) as stage:
            expected = await _exercise(stage, prompt)
        async with bench.following(bench.layers, 3, 1, 2) as (leader, *_):
            assert await _exercise(leader, prompt) == expected
            computing = (await leader.run([Window(0, 0, 0, prompt)], b"")).computing
        assert len(computing) == 3
        assert min(computing) > 0

    async def test_a_shared_stage_can_stand_anywhere_in_a_ring(
        self, bench: Bench, prompt: list[int]
    ) -> None:
        windows, cut = [Window(0, 0, 0, prompt, 1, OPENING)], bench.model.manifest.cuts[0]
        rows = b""
        for layers in (bench.layers[:cut], bench.layers[cut:]):
            async with bench.plain(layers) as stage:
                expected = await stage.run(windows, rows)
            async with bench.following(layers, 1, 2) as (leader, _):
                output = await leader.run(windows, rows)
            assert output.activations == expected.activations
            assert output.outcomes == expected.outcomes
            rows = expected.activations

    async def test_each_node_forks_saves_and_loads_its_own_share(
        self, bench: Bench, prompt: list[int], tmp_path: Path
    ) -> None:
        files = [tmp_path / f"saved-{rank}" for rank in range(2)]
        rest = Window(1, 0, 8, prompt[8:], 1, OPENING)
        async with bench.following(bench.layers, 2, 1) as stages:
            run = stages[0].run
            expected = (await run([Window(1, 0, 0, prompt, 1, OPENING)], b"")).outcomes
            await run([Window(0, 0, 0, prompt[:8], checkpoint=0)], b"")
            for stage, file in zip(stages, files, strict=True):
                file.write_bytes(bytes(4 << 20))
                assert not await stage.move(Save(0, 0, 8, str(file)))
            forks: list[Move] = [Fork(1, 0, 8, 0)] * 2
            loads: list[Move] = [Load(1, 0, 8, str(file)) for file in files]
            for moves in (forks, loads):
                await run([Window(1, 0, 0, prompt[3:])], b"")
                for stage, move in zip(stages, moves, strict=True):
                    assert not await stage.move(move)
                assert (await run([rest], b"")).outcomes == expected

    @pytest.mark.parametrize("lost", [0, 1])
    async def test_a_lost_node_is_a_link_error_for_the_other(
        self, bench: Bench, prompt: list[int], lost: int
    ) -> None:
        async with bench.shared(bench.layers, 1, 1) as (leader, follower):
            bench.wires[lost][1 - lost].socket.shutdown(socket.SHUT_RDWR)
            with pytest.raises(LinkError):
                await (leader.run([Window(0, 0, 0, prompt)], b"") if lost else follower.follow())


async def _exercise(stage: Stage, prompt: list[int]) -> list[object]:
    """Two prompts in one frame, a wrong draft, its rollback, and tokens ahead."""

    async def run(*windows: Window) -> Sequence[Outcome]:
        return (await stage.run(windows, b"")).outcomes

    end = len(prompt)
    first = await run(Window(0, 0, 0, prompt, 1, OPENING), Window(1, 0, 0, prompt[3:8], 1, OPENING))
    (drafted,) = await run(Window(0, 0, end, [*first[0].tokens, *prompt[:2]], 3))
    tokens, logprobs = list(drafted.tokens), list(drafted.logprobs)
    while (left := 8 - len(tokens)) > 0:  # a stage need not go as far as it may
        (more,) = await run(Window(0, 0, end + len(tokens), tokens[-1:], 1, ahead=Ahead(left)))
        tokens += more.tokens
        logprobs += more.logprobs
    return [first, tokens, logprobs]
