"""This node's devices, and which of a stage's layers go on them."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from stagemesh import Device, Hardware, Machine, Model, UsageError
from stagemesh_llama.binding import checked, library, text
from stagemesh_llama.survey import Survey


class _Found(Device, frozen=True):
    speed: float
    instructions: str


class Offload(Struct, frozen=True):
    """In llama.cpp's terms, where the GPUs take a number of layers from the model's end."""

    gpus: Sequence[str] = ()
    gpu_shares: Sequence[int] = ()
    gpu_layers: int = 0


def probe(hardware: Hardware) -> Machine:
    listed = text(checked(library().sm_devices(hardware.threads)))
    found = msgspec.json.decode(listed, type=list[_Found])
    cpu = next(device for device in found if not device.gpu)
    gpus = [device for device in found if device.gpu]
    if hardware.devices is not None:
        names = {device.name.lower(): device for device in found}
        for name in hardware.devices:
            if name.lower() not in {*names, "none"}:
                known = ", ".join(device.name for device in found)
                raise UsageError(f"--device {name} is not on this machine, which has {known}.")
        gpus = [gpu for gpu in gpus if gpu.name.lower() in map(str.lower, hardware.devices)]
    if hardware.gpu_layers and not gpus:
        raise UsageError("--gpu-layers is set, but this build finds no GPU. Run `mesh doctor`.")
    if hardware.gpu_layers == 0:
        gpus = []
    return Machine(
        devices=tuple(Device(d.name, d.description, d.gpu, d.free, d.total) for d in (*gpus, cpu)),
        arithmetic="" if gpus else cpu.instructions,
        speed=min(device.speed for device in gpus or [cpu]),
        cpu_speed=cpu.speed,
    )


def offload(
    model: Model, found: Survey, layers: range, hardware: Hardware, gpus: Sequence[Device]
) -> Offload:
    """Fill the GPUs from the stage's last layer backwards. The rest stays on the CPU."""
    room = sum(gpu.free for gpu in gpus)
    if hardware.max_vram is not None:
        room = min(room, hardware.max_vram)
    room -= found.scratch_bytes * len(gpus)

    def fits(own: range) -> bool:
        blobs = model.manifest.needed(own)
        weights = sum(b.size for b in blobs if not (hardware.cpu_moe and "_exps." in b.name))
        return weights + sum(found.cache_bytes[layer] for layer in own) <= room

    count = hardware.gpu_layers
    if count is None:
        count = next((n for n in range(len(layers), 0, -1) if fits(layers[-n:])), 0)
    count = min(count, len(layers))
    if not gpus or not count:
        return Offload()
    shares = [count * gpu.free // sum(each.free for each in gpus) for gpu in gpus]
    # Every later layer counts too, up to the output layer, though it may hold nothing here.
    total = count + found.layers + found.mtp_layers - layers.stop + 1
    shares[-1] += total - sum(shares)
    return Offload([gpu.name for gpu in gpus], shares, total)
