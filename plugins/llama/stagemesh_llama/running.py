"""A stage in a child process, as the core sees it."""

import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from typing import NoReturn

import structlog
from msgspec.structs import replace

from stagemesh import AnyWindow, Crew, Move, Progress, Projector, StageOutput
from stagemesh_llama.binding import NativeError
from stagemesh_llama.calls import Hands, Open, OpenProjector
from stagemesh_llama.channel import Channel
from stagemesh_llama.crashes import stage_error
from stagemesh_llama.process import Child, open_child
from stagemesh_llama.stage.devices import first_layers_gpu
from stagemesh_llama.stage.native import Report
from stagemesh_llama.vision.process import open_projector

log = structlog.get_logger()
_READING = "Reading the weights"


class ChildStage:
    def __init__(
        self,
        child: Child,
        call: Open,
        row_bytes: int,
        projector: Projector | None,
        alarm: Channel,
        progress: Progress,
    ) -> None:
        self._on_progress = lambda _: progress("Reading experts", 0, 0)
        self._call = call
        self._child = child
        self._alarm = alarm
        self.row_bytes = row_bytes
        self.projector = projector

    async def run(self, windows: Sequence[AnyWindow], activations: bytes) -> StageOutput:
        with _as_stage_error(self._call):
            return await self._child.run(windows, activations, self._on_progress)

    async def move(self, move: Move) -> str:
        with _as_stage_error(self._call):
            return await self._child.move(move)

    async def follow(self) -> NoReturn:
        with _as_stage_error(self._call):
            await self._child.follow(self._alarm, self._on_progress)


@contextmanager
def _as_stage_error(call: Open) -> Iterator[None]:
    try:
        yield
    except NativeError as error:
        raise stage_error(str(error), [gpu.name for gpu in call.gpus]) from None


@asynccontextmanager
async def open_stage(call: Open, crew: Crew, progress: Progress) -> AsyncIterator[ChildStage]:
    layers, leads = range(call.start, call.end), crew.share.rank == 0
    total = sum(blob.size for blob in call.model.manifest.needed(layers))
    total = total * crew.share.weights[crew.share.rank] // sum(crew.share.weights)
    async with AsyncExitStack() as stack:
        ours, theirs = socket.socketpair()
        alarm = stack.enter_context(closing(Channel(ours)))
        with theirs:
            files = [wire.socket.fileno() for wire in crew.wires.values()]
            if crew.wires:
                call = replace(call, hands=Hands.of(crew))
            if not leads:
                call = replace(call, alarm=theirs.fileno())
                files.append(call.alarm)
            child = await stack.enter_async_context(open_child(files))
        with _as_stage_error(call):
            row_bytes, report = await child.call(
                call,
                tuple[int, Report],
                lambda done: progress(_READING, done, max(done + 1, total)),
            )
            projector = None
            if call.options.images and leads and not call.start:
                projector = await stack.enter_async_context(open_projector(_projector_of(call)))
        progress(_READING, total, total)
        log.info(
            "stage loaded",
            layers=f"{call.start} to {call.end - 1}",
            weight_bytes=report.weight_bytes,
            cache_bytes=report.cache_bytes,
        )
        yield ChildStage(child, call, row_bytes, projector, alarm, progress)


def _projector_of(call: Open) -> OpenProjector:
    model, hardware = call.model, call.hardware
    (blob,) = (blob for blob in model.manifest.blobs if blob.name == model.manifest.PROJECTOR)
    gpu = first_layers_gpu(range(call.start, call.end), hardware, call.gpus)
    return OpenProjector(model, model.extents[blob.sha256].path, gpu, hardware.threads)
