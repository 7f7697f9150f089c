"""The backend contract, over GGUF files and a child process."""

import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
from anyio import to_thread

from stagemesh import (
    Hardware,
    Machine,
    Model,
    Progress,
    Stage,
    StageError,
    StageOptions,
    StageOutput,
    Store,
    Tokenizer,
    Traits,
    UsageError,
    Window,
)
from stagemesh_llama import refs
from stagemesh_llama.binding import NativeError, gpu_backend, library, text
from stagemesh_llama.child import Assess, Call, Open, Probe, ReadIndex
from stagemesh_llama.manifest import BACKEND, Index, describe
from stagemesh_llama.process import Child, open_child
from stagemesh_llama.stage import Report
from stagemesh_llama.survey import header_file
from stagemesh_llama.tokenizer import load_tokenizer

T = TypeVar("T")
log = structlog.get_logger()

_MANIFEST_VERSION = 2
"""Raise it when a survey would find something else. Stored manifests are then made again."""


class LlamaBackend:
    name = BACKEND

    def __init__(self) -> None:
        self._machines: dict[Hardware, Machine] = {}

    @property
    def version(self) -> str:
        gpu = gpu_backend()
        return f"llama.cpp {text(library().sm_commit())}" + (f" with {gpu}" if gpu else "")

    def identify(self, ref: str) -> str | None:
        return refs.identify(ref)

    async def resolve(self, ref: str, store: Store, progress: Progress) -> Model:
        found = await to_thread.run_sync(refs.fetch, ref, store, progress, abandon_on_cancel=True)
        paths = [str(path.absolute()) for path in found]
        key = _key(paths)
        if (stored := store.find(f"{key}.json")) and (header := store.find(f"{key}.header")):
            model = msgspec.json.decode(stored.read_bytes(), type=Model)
            if {extent.path for extent in model.extents.values()} <= {*paths, str(header)}:
                return model
        with store.make(f"{key}.header") as path:
            index = await _once(ReadIndex(paths, str(path)), Index, f"Cannot use {ref}")
        header = store.find(f"{key}.header")
        assert header is not None
        model = await to_thread.run_sync(describe, index, header, progress, abandon_on_cancel=True)
        with store.make(f"{key}.json") as path:
            path.write_bytes(msgspec.json.encode(model))
        return model

    async def probe(self, hardware: Hardware) -> Machine:
        if hardware not in self._machines:
            found = await _once(Probe(hardware), Machine, "Cannot use this machine")
            self._machines[hardware] = found
            wanted = hardware.devices is None and hardware.gpu_layers != 0 and gpu_backend()
            if wanted and not any(device.gpu for device in found.devices):
                log.warning(
                    f"This build is for {wanted}, but found no GPU, so it computes on the CPU. "
                    f"Check that the driver and {wanted}'s libraries are installed."
                )
        return self._machines[hardware]

    async def assess(self, model: Model, options: StageOptions) -> Traits:
        return await _once(Assess(model, options), Traits, "Cannot run the model")

    async def tokenizer(self, model: Model, chat_template: str | None = None) -> Tokenizer:
        with header_file(model) as header:
            return await to_thread.run_sync(load_tokenizer, header, chat_template)

    @asynccontextmanager
    async def stage(
        self, model: Model, layers: range, options: StageOptions, hardware: Hardware
    ) -> AsyncIterator[Stage]:
        gpus = [device for device in (await self.probe(hardware)).devices if device.gpu]
        async with open_child() as child:
            call = Open(model, layers.start, layers.stop, options, hardware, gpus)
            try:
                row_bytes, report = await child.call(call, tuple[int, Report])
            except NativeError as error:
                raise StageError(str(error)) from None
            log.info(
                "stage loaded",
                layers=f"{layers.start}-{layers.stop}",
                weight_bytes=report.weight_bytes,
                cache_bytes=report.cache_bytes,
            )
            yield _ChildStage(child, row_bytes)


class _ChildStage:
    def __init__(self, child: Child, row_bytes: int) -> None:
        self._child = child
        self.row_bytes = row_bytes

    async def run(self, windows: Sequence[Window], activations: bytes) -> StageOutput:
        try:
            return await self._child.run(windows, activations)
        except NativeError as error:
            raise StageError(str(error)) from None


async def _once(call: Call, returns: type[T], failure: str) -> T:
    async with open_child() as child:
        try:
            return await child.call(call, returns)
        except NativeError as error:
            raise UsageError(f"{failure}: {error}") from None


def _key(paths: Sequence[str]) -> str:
    stats = [(path, (stat := Path(path).stat()).st_size, stat.st_mtime_ns) for path in paths]
    digest = hashlib.sha256(msgspec.json.encode([_MANIFEST_VERSION, stats])).hexdigest()
    return f"manifest-{digest[:32]}"
