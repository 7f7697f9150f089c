"""This node's devices, and a stage's share of them in llama.cpp's terms."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from stagemesh import Device, Hardware, Machine, UsageError
from stagemesh_llama.stage.survey import Survey

_IN_PRODUCTS = 0.8
"""A CPU's pace through a whole model, with its small ops, over that in one long product."""


class Found(Struct, frozen=True):
    device: Device
    speed: float = 0.0
    features: Mapping[str, str] = {}
    lean_speed: float = 0.0
    setup: str = ""
    """Names all else on which a GPU's results depend."""
    obstacle: str = ""
    """Why no kernel can run on it, where that is known beforehand."""
    advice: str = "Update its driver."
    """For when it fails."""


class Offload(Struct, frozen=True):
    """The GPUs take a number of layers from the model's end, and share them out in order."""

    gpus: Sequence[str] = ()
    gpu_shares: Sequence[int] = ()
    gpu_layers: int = 0
    cpu_expert_layers: Sequence[int] = ()


def wanted(found: Sequence[Found], hardware: Hardware, unfit: Collection[str] = ()) -> list[Found]:
    """The GPUs to use."""
    gpus = [each for each in found if each.device.gpu and each.device.name not in unfit]
    if hardware.devices is None:
        # An integrated GPU is hardly faster than the CPU, and would set a card's pace.
        gpus = [each for each in gpus if not each.device.shared] or gpus
    else:
        known = [each.device.name for each in found]
        for name in hardware.devices:
            if name.lower() not in {*map(str.lower, known), "none"}:
                raise UsageError(
                    f"--device {name} is not on this machine, which has {', '.join(known)}."
                )
        gpus = [gpu for gpu in gpus if gpu.device.name.lower() in map(str.lower, hardware.devices)]
    if hardware.gpu_layers and not (gpus or unfit):
        raise UsageError("--gpu-layers is set, but this build finds no GPU. Run `mesh doctor`.")
    return [] if hardware.gpu_layers == 0 else gpus


def choose(found: Sequence[Found], hardware: Hardware, unfit: Collection[str] = ()) -> Machine:
    cpu = next(each for each in found if not each.device.gpu)
    gpus = wanted(found, hardware, unfit)
    gpus.sort(key=lambda each: -each.speed)
    return Machine(
        devices=tuple(each.device for each in (*gpus, cpu)),
        arithmetic="" if gpus else " ".join(cpu.features),
        speed=min((each.speed for each in gpus), default=cpu.speed * _IN_PRODUCTS),
        cpu_speed=cpu.speed * _IN_PRODUCTS,
        lean_speed=cpu.lean_speed * _IN_PRODUCTS,
    )


def _used(layers: range, hardware: Hardware, gpus: Sequence[Device]) -> list[tuple[str, int]]:
    """Follow the plan, but give the GPUs as many layers as the user has asked for."""
    planned = hardware.gpu_shares
    shares = [len(layers)] if planned is None else list(planned) or [0]
    if hardware.gpu_layers is not None:
        roomiest = shares.index(max(shares))
        shares[roomiest] += min(hardware.gpu_layers, len(layers)) - sum(shares)
    return [(gpu.name, share) for gpu, share in zip(gpus, shares, strict=False) if share]


def gpus_of(layers: range, hardware: Hardware, gpus: Sequence[Device]) -> list[str]:
    """Those that a stage uses."""
    return [name for name, _ in _used(layers, hardware, gpus)]


def first_layers_gpu(layers: range, hardware: Hardware, gpus: Sequence[Device]) -> str:
    """Empty if the stage's first layer is on the CPU."""
    used = _used(layers, hardware, gpus)
    return used[-1][0] if sum(share for _, share in used) >= len(layers) else ""


def offload(found: Survey, layers: range, hardware: Hardware, gpus: Sequence[Device]) -> Offload:
    if not (used := _used(layers, hardware, gpus)):
        return Offload()
    names, shares = [name for name, _ in reversed(used)], [share for _, share in reversed(used)]
    first = layers.stop - sum(shares)
    # Every later layer counts too, up to the output layer, though it may hold nothing here.
    after = found.layers + found.mtp_layers + 1
    shares[-1] += after - layers.stop
    experts_from = layers.stop - sum(hardware.gpu_shares or ()) + hardware.cpu_expert_layers
    in_ram = range(first, after if hardware.cpu_moe else experts_from)
    spills = hardware.cpu_moe or hardware.cpu_expert_layers
    return Offload(names, shares, after - first, list(in_ram) if spills else [])
