"""A GPU is used only once it has given the CPU's results, in a process that it may crash.

It is tested for each type of weights when a model first has that. Only passes are remembered, so
one that has failed has another chance at the next start.
"""

import hashlib
import math
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import anyio
import structlog
from anyio import to_thread
from msgspec.structs import replace

from stagemesh import DeviceError, Hardware, Machine, Model, Progress, UsageError, Verdict
from stagemesh_llama.binding import NativeError, gpu_backend, gpu_library
from stagemesh_llama.calls import Call, ListDevices, ListTypes, ReadMemory, TimeDevice, TryDevice
from stagemesh_llama.crashes import is_for_memory, stage_error
from stagemesh_llama.process import open_child
from stagemesh_llama.stage.devices import Found, choose, wanted
from stagemesh_llama.stage.driver import why_no_gpu

T = TypeVar("T")

PATIENCE = 300.0
"""Seconds for one call. A driver may first have to compile its kernels."""
FIRST_TYPE = "f16"
MOST_ERROR = 0.2
"""Each side may round its activations to 8 bits in its own way, which costs up to 8%."""
_COARSE = {"mxfp4": 0.5, "nvfp4": 0.5, "f8_e4m3": 0.3}
"""For these, the newest cards round activations to as few bits as the weights have."""
_VERSION = 1
"""Of the test. Passes of another do not count."""
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "GGML_VK_VISIBLE_DEVICES": ""}
_REPORT = "If that does not help, send us the file that `mesh doctor --report FILE` writes."

log = structlog.get_logger()


class Vetting:
    def __init__(self) -> None:
        self._found: dict[str, Found] = {}
        self._passed: set[Path] = set()
        self._hidden: list[Verdict] = []

    async def probe(self, hardware: Hardware) -> Machine:
        found, left_out = await self._list(), {each.device: each for each in self._hidden}
        if left_out:
            hardware = replace(hardware, devices=None)
        cpu = next(each for each in found.values() if not each.device.gpu)
        try:
            lean = await _ask(TimeDevice(cpu.device.name, hardware.threads, lean=True), float)
            cpu = await _with_memory(replace(cpu, lean_speed=lean))
            found[cpu.device.name] = await _timed(cpu, hardware)
        except NativeError as error:
            raise UsageError(f"Cannot use this machine: {error}") from None
        while untried := [g for g in wanted([*found.values()], hardware, left_out) if not g.speed]:
            gpu = untried[0]
            try:
                gpu = await _with_memory(gpu)
                await self._require(gpu, [FIRST_TYPE], hardware)
                found[gpu.device.name] = await _timed(gpu, hardware)
            except NativeError as error:
                left_out[gpu.device.name] = _failed(gpu, str(error))
        for verdict in left_out.values():
            log.warning(verdict.text)
        asked = hardware.devices is None and hardware.gpu_layers != 0
        if asked and len(found) == 1 and not left_out:
            await to_thread.run_sync(_say_why_there_is_no_gpu)
        machine = choose([*found.values()], hardware, left_out)
        return replace(machine, left_out=tuple(left_out.values()))

    async def approve(
        self, gpus: Collection[str], model: Model, hardware: Hardware, progress: Progress
    ) -> None:
        """Raises a `StageError` unless they are right for the types of this model's weights."""

        async def keep_telling() -> None:
            while True:
                await anyio.sleep(10)
                progress("Testing a GPU on the types", 0, 1)

        failure = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_telling)
            for name in gpus:
                try:
                    types = await _ask(ListTypes(model), list[str])
                    await self._require(self._found[name], types, hardware)
                except NativeError as error:
                    failure = name, str(error)
                    break
            tasks.cancel_scope.cancel()
        if failure:
            name, cause = failure
            if is_for_memory(cause):
                raise stage_error(cause, [name])
            raise DeviceError(_failed(self._found[name], cause).text, [name])

    async def self_test(self, hardware: Hardware) -> Sequence[Verdict]:
        """The CPU's is of the window kernels, against llama.cpp's."""
        found = list((await self._list()).values())
        verdicts = list(self._hidden)
        named = {name.lower() for name in hardware.devices or (f.device.name for f in found)}
        for each in found:
            if not each.device.gpu or each.device.name.lower() in named:
                verdicts.append(await self._test_in_full(each, hardware))
        return verdicts

    async def _test_in_full(self, found: Found, hardware: Hardware) -> Verdict:
        errors, failures = {}, {}
        types = await _ask(ListTypes(None), list[str])
        for weights in sorted(types, key=lambda name: name != FIRST_TYPE):
            try:
                errors[weights] = await self._test(found, weights, hardware)
            except NativeError as error:
                if weights == FIRST_TYPE:
                    return _failed(found, str(error))
                failures[weights] = str(error)
        if failures:
            when = f" for a model with {' or '.join(failures)} weights"
            return _failed(found, next(iter(failures.values())), when)
        text = f"is right for {len(errors)} types of weights, to within {max(errors.values()):.1%}"
        return Verdict(found.device.name, True, f"{_title(found)} {text}")

    async def _list(self) -> dict[str, Found]:
        try:
            found = await _ask(ListDevices(), list[Found])
        except NativeError as error:
            if _NO_GPUS.items() <= os.environ.items():
                raise UsageError(f"Cannot use this machine: {error}") from None
            os.environ.update(_NO_GPUS)  # or no process could load the library
            text = f"Every GPU is left out, since they cannot be listed: {error}."
            self._hidden = [Verdict("GPU", False, f"{text} Check the driver. {_REPORT}")]
            return await self._list()
        self._found = {each.device.name: each for each in found}
        return dict(self._found)

    async def _require(self, gpu: Found, types: Iterable[str], hardware: Hardware) -> None:
        for weights in types:
            mark = _mark(gpu, weights, hardware)
            kept = bool(hardware.folder) and await to_thread.run_sync(os.path.exists, mark)
            if not (kept or mark in self._passed):
                log.info("testing a GPU", device=gpu.device.name, weights=weights)
                await self._test(gpu, weights, hardware)

    async def _test(self, found: Found, weights: str, hardware: Hardware) -> float:
        """Gives its relative error, or raises `NativeError`."""
        mark = _mark(found, weights, hardware)
        await _keep(mark, hardware, passed=False)
        if found.obstacle:
            raise NativeError(found.obstacle)
        error = await _ask(TryDevice(found.device.name, weights), float)
        if error > _COARSE.get(weights, MOST_ERROR):
            wrong = f"off by {error:.0%}" if error < math.inf else "not finite"
            raise NativeError(f"with {weights} weights, its logits are {wrong}")
        self._passed.add(mark)
        await _keep(mark, hardware, passed=found.device.gpu)
        return error


async def free_on(gpus: Iterable[str]) -> dict[str, int]:
    free = {}
    for name in gpus:
        with suppress(NativeError):
            free[name], _ = await _ask(ReadMemory(name), tuple[int, int])
    return free


async def _with_memory(found: Found) -> Found:
    free, total = await _ask(ReadMemory(found.device.name), tuple[int, int])
    return replace(found, device=replace(found.device, free=free, total=total))


async def _timed(found: Found, hardware: Hardware) -> Found:
    return replace(found, speed=await _ask(TimeDevice(found.device.name, hardware.threads), float))


async def _ask(call: Call, returns: type[T]) -> T:
    async with open_child() as child:
        with anyio.move_on_after(PATIENCE):
            return await child.call(call, returns)
    raise NativeError(f"it has not answered in {PATIENCE:.0f} s")


def _mark(found: Found, weights: str, hardware: Hardware) -> Path:
    """An empty file, which is there if it has passed."""
    digest = hashlib.sha256(f"{found.setup} {_title(found)}".encode()).hexdigest()[:16]
    return Path(hardware.folder, f"passed-{_VERSION}-{digest}-{weights}")


async def _keep(mark: Path, hardware: Hardware, passed: bool) -> None:
    if not hardware.folder:
        return
    path = anyio.Path(mark)
    with suppress(OSError):  # which costs only another test
        if passed:
            await path.parent.mkdir(parents=True, exist_ok=True)
        await (path.touch() if passed else path.unlink())


def _failed(found: Found, cause: str, when: str = "") -> Verdict:
    advice = "Free some of its memory." if is_for_memory(cause) else found.advice
    verdict = f"is left out{when}"
    if not found.device.gpu:
        verdict, advice = f"is wrong{when}", "Set STAGEMESH_ISA=none to use llama.cpp's kernels."
    text = f"{_title(found)} {verdict}: {cause}. {advice} {_REPORT}"
    return Verdict(found.device.name, False, text)


def _title(found: Found) -> str:
    return f"{found.device.name} ({found.device.description.strip()})"


def _say_why_there_is_no_gpu() -> None:
    if built := gpu_library():
        log.warning(
            f"This build is for {gpu_backend()}, but found no GPU, so it computes on the CPU. "
            f"{why_no_gpu(built)}"
        )
