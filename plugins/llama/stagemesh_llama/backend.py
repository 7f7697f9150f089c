"""The backend contract, over GGUF files and a child process."""

import platform
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
)
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import anyio
import msgspec
from anyio import from_thread, to_thread
from msgspec.structs import replace

from stagemesh import (
    Backend,
    Crew,
    Footprint,
    Found,
    Hardware,
    Machine,
    Model,
    Progress,
    ProjectorNeeds,
    Share,
    SharedStage,
    Stage,
    StageOptions,
    Store,
    Tokenizer,
    Traits,
    UsageError,
    Verdict,
)
from stagemesh_llama.adapters import read_adapter
from stagemesh_llama.binding import NativeError, gpu_backend, library, text
from stagemesh_llama.calls import (
    Assess,
    Call,
    Measure,
    Open,
    ReadIndex,
    ReadSideFile,
    TryProjector,
)
from stagemesh_llama.fetch import files, refs
from stagemesh_llama.fetch.naming import label, presumes
from stagemesh_llama.process import open_child, start_ahead
from stagemesh_llama.running import open_stage
from stagemesh_llama.stage.attaching import SideFile, attach, attach_projector
from stagemesh_llama.stage.devices import gpus_of
from stagemesh_llama.stage.disks import disk_speed
from stagemesh_llama.stage.manifest import (
    BACKEND,
    Index,
    describe,
    keep_model,
    recall_model,
    versions,
)
from stagemesh_llama.stage.survey import header_file, scratch_file
from stagemesh_llama.text.tokenizer import load_tokenizer
from stagemesh_llama.vetting import Vetting, free_on

T = TypeVar("T")
_OUTLINE = "stagemesh_llama.fetch.outline"
"""It is imported late, since the hub's client is slow to import."""


class LlamaBackend(Backend):
    name = BACKEND

    def __init__(self) -> None:
        self._machines: dict[Hardware, Machine] = {}
        self._vetting = Vetting()

    @cached_property
    def version(self) -> str:
        gpu = gpu_backend()
        return f"llama.cpp {text(library().sm_commit())}" + (f" with {gpu}" if gpu else "")

    def identify(self, ref: str) -> str | None:
        return refs.identify(ref)

    def presumes(self, ref: str) -> bool:
        return presumes(ref)

    def locate(self, ref: str) -> str:
        return refs.locate(ref)

    def label(self, ref: str) -> str:
        return label(ref)

    def files(self, ref: str, store: Store) -> list[Path]:
        return refs.held(ref, store)

    def find(self, folder: Path | None, store: Store) -> list[Found]:
        return refs.find(folder, store)

    def published(self, ref: str, store: Store) -> Found | None:
        return refs.published(ref, store)

    async def resolve(self, ref: str, store: Store, progress: Progress) -> Model:
        if await _in_thread(refs.is_unproven, ref, store):
            async with self.outline(ref, store, progress):
                pass
        found = await _fetch(ref, store, progress)
        paths = [str(path.absolute()) for path in found]
        if not (model := await _in_thread(recall_model, paths, store)):
            await _in_thread(files.check_model, found[0], label(ref))
            before = await _in_thread(versions, paths)
            async with _entered(scratch_file) as header:
                index = await _once(ReadIndex(paths, str(header)), Index, refs.refusal(ref))
                written = await _in_thread(header.read_bytes)
            model = await _in_thread(keep_model, paths, before, index, written, store)
        return replace(model, side_files=await _in_thread(refs.side_files, ref, found, store))

    async def attach(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model | None:
        paths = [str(path.absolute()) for path in await _fetch(ref, store, progress)]
        return await _with_drafter(model, ref, paths, store)

    async def attach_projector(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model:
        return await _with_projector(model, ref, (await _fetch(ref, store, progress))[0].absolute())

    async def read_adapter(self, model: Model, ref: str, store: Store, progress: Progress) -> Model:
        return await read_adapter(model, ref, store, progress)

    @asynccontextmanager
    async def outline(self, ref: str, store: Store, progress: Progress) -> AsyncIterator[Model]:
        fetch_starts = (await _in_thread(import_module, _OUTLINE)).fetch_starts
        async with _entered(TemporaryDirectory) as folder:
            paths, side_files = await _in_thread(fetch_starts, ref, store, Path(folder))
            if paths:
                call = ReadIndex(paths, f"{folder}/header", whole=False)
                index = await _once(call, Index, refs.refusal(ref))
                model = await _in_thread(describe, index, Path(call.header))
                yield replace(model, side_files=side_files)
            else:
                yield await self.resolve(ref, store, progress)

    async def outline_drafter(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model | None:
        fetch_starts = (await _in_thread(import_module, _OUTLINE)).fetch_starts
        async with _entered(TemporaryDirectory) as folder:
            if paths := (await _in_thread(fetch_starts, ref, store, Path(folder)))[0]:
                return await _with_drafter(model, ref, paths, store, whole=False)
        return await self.attach(model, ref, store, progress)

    async def outline_projector(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model:
        fetch_hollow = (await _in_thread(import_module, _OUTLINE)).fetch_hollow
        async with _entered(TemporaryDirectory) as folder:
            if await _in_thread(fetch_hollow, ref, store, path := Path(folder, "projector")):
                return await _with_projector(model, ref, path)
        return await self.attach_projector(model, ref, store, progress)

    async def probe(self, hardware: Hardware) -> Machine:
        # A stage's share is no part of the question, and a second probe would find less memory.
        hardware = replace(hardware, max_vram=None, gpu_shares=None, cpu_expert_layers=0)
        hardware = replace(hardware, on_disk=0)
        key = replace(hardware, gpu_layers=0 if hardware.gpu_layers == 0 else None)
        if key not in self._machines:
            self._machines[key] = await self._vetting.probe(hardware)
        return self._machines[key]

    async def free_on_gpus(self, hardware: Hardware) -> Mapping[str, int]:
        return await free_on(d.name for d in (await self.probe(hardware)).devices if d.gpu)

    async def self_test(self, hardware: Hardware) -> Sequence[Verdict]:
        return await self._vetting.self_test(hardware)

    async def probe_disk(self, store: Store, model: Model | None) -> float:
        return await _in_thread(disk_speed, store, model)

    async def assess(self, model: Model, options: StageOptions) -> Traits:
        traits = await _once(Assess(model, options), Traits, "Cannot run the model")
        return replace(traits, notes=self._processor() + traits.notes)

    async def measure(
        self, model: Model, layers: range, options: StageOptions, hardware: Hardware, share: Share
    ) -> Footprint:
        gpus = [device for device in (await self.probe(hardware)).devices if device.gpu]
        options = replace(options, notes=options.notes.partition(self._processor())[2])
        call = Measure(model, layers.start, layers.stop, options, hardware, gpus, share)
        return await _once(call, Footprint, "Cannot measure the stage")

    def _processor(self) -> bytes:
        """A survey holds only where the same kernels run."""
        instructions = sorted({machine.arithmetic for machine in self._machines.values()})
        return msgspec.json.encode([platform.machine(), instructions])

    async def tokenizer(self, model: Model, chat_template: str | None = None) -> Tokenizer:
        def load() -> Tokenizer:
            start_ahead()  # a survey and a stage come next
            with header_file(model) as header:
                return load_tokenizer(header, chat_template)

        return await _in_thread(load)

    def stage(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        progress: Progress = lambda what, done, total: None,
    ) -> AbstractAsyncContextManager[Stage]:
        return self.shared_stage(model, layers, options, hardware, Crew(Share(), {}), progress)

    @asynccontextmanager
    async def shared_stage(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        crew: Crew,
        progress: Progress,
    ) -> AsyncIterator[SharedStage]:
        gpus = [device for device in (await self.probe(hardware)).devices if device.gpu]
        options = replace(options, notes=options.notes.partition(self._processor())[2])
        await self._vetting.approve(gpus_of(layers, hardware, gpus), model, hardware, progress)
        call = Open(model, layers.start, layers.stop, options, hardware, gpus)
        async with open_stage(call, crew, progress) as stage:
            await _in_thread(lambda: self.version)  # the core reads it next, on its event loop
            yield stage


async def _with_drafter(
    model: Model, ref: str, paths: list[str], store: Store, whole: bool = True
) -> Model | None:
    async with _entered(scratch_file) as header:
        side = await _once(
            ReadSideFile(paths, str(header), whole), SideFile, f"Cannot use {label(ref)}"
        )
        written = await _in_thread(header.read_bytes)
    if not side.kind:
        return None
    model = await _in_thread(attach, model, side, written, store)
    trial = StageOptions(context=256, slots=1, width=16, drafts=True, attached_tokens=1)
    await _once(Assess(model, trial), Traits, f"Cannot draft with {label(ref)}")
    return model


async def _with_projector(model: Model, ref: str, path: Path) -> Model:
    failure = f"Cannot use {label(ref)} as a projector"
    needs = await _once(TryProjector(model, str(path)), ProjectorNeeds, failure)
    return await _in_thread(attach_projector, model, path, needs)


async def _once(call: Call, returns: type[T], failure: str) -> T:
    async with open_child() as child:
        try:
            return await child.call(call, returns)
        except NativeError as error:
            raise UsageError(f"{failure}: {error}") from None


async def _fetch(ref: str, store: Store, progress: Progress) -> list[Path]:
    def watched(what: str, done: int, total: int) -> None:
        from_thread.check_cancelled()  # or a download would outlive the wish for it
        progress(what, done, total)

    return await _in_thread(refs.fetch, ref, store, watched)


@asynccontextmanager
async def _entered(making: Callable[[], AbstractContextManager[T]]) -> AsyncIterator[T]:
    """For a temporary file or folder, which is made and deleted in a thread."""
    stack = ExitStack()
    try:
        yield await to_thread.run_sync(lambda: stack.enter_context(making()))
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(stack.close)


async def _in_thread(work: Callable[..., T], *arguments: object) -> T:
    """The store's locks are taken only here: on the event loop, a holder could never go on."""
    return await to_thread.run_sync(work, *arguments, abandon_on_cancel=True)
