"""What a stage would take of this node's devices. It is opened with no memory and no weights."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from stagemesh import Device, Extent, Footprint, Hardware, Model, Share, StageOptions
from stagemesh_llama.binding import checked, library, text
from stagemesh_llama.calls import Hands
from stagemesh_llama.stage.devices import first_layers_gpu
from stagemesh_llama.stage.native import stage_settings
from stagemesh_llama.stage.survey import checkpoint_bytes

_RAM = ""
_NO_WIRE = -1, bytes(32), bytes(32)


def measure(
    model: Model,
    layers: range,
    options: StageOptions,
    hardware: Hardware,
    gpus: Sequence[Device],
    share: Share,
) -> Footprint:
    hardware = replace(hardware, gpu_layers=None)  # which is meant to pass the plan
    headers = {blob.sha256: blob.size for blob in model.manifest.needed(range(0))}
    extents = {blob.sha256: Extent("") for blob in model.manifest.blobs}
    bare = Model(model.manifest, extents | {key: model.extents[key] for key in headers})
    hands = Hands(share, [_NO_WIRE] * len(share.weights)) if share.weights[1:] else None
    with stage_settings(bare, layers, options, hardware, gpus, hands) as (settings, found):
        encoded = msgspec.json.encode(settings | {"files": [], "repack": False})
        processes = [_decoded(library().sm_stage_measure(encoded))]
    if options.images and not (layers.start or share.rank):
        processes.append(_projector(model, first_layers_gpu(layers, hardware, gpus)))

    ram = sum(headers.values()) + sum(taken[_RAM] for taken in processes)
    for layer, size in zip(layers, checkpoint_bytes(found, options)[layers.start :], strict=False):
        units = (found.dividing and found.dividing.layers[layer].cache_units) or 0
        ram += size * len(share.of(units)) // units if units else size
    vram = (sum(p[gpu.name] + gpu.overhead for p in processes if p[gpu.name]) for gpu in gpus)
    return Footprint(ram, tuple(vram))


def _projector(model: Model, gpu: str) -> Counter[str]:
    """A head that has taken over may not have its file yet, and then goes by the CPU's measure."""
    manifest = model.manifest
    assert manifest.projector
    (blob,) = (blob for blob in manifest.blobs if blob.name == manifest.PROJECTOR)
    taken = Counter({gpu: manifest.projector.memory - manifest.projector.ram})
    if gpu and (extent := model.extents.get(blob.sha256)):
        taken = _decoded(library().sm_projector_measure(os.fsencode(extent.path), gpu.encode()))
    taken[_RAM] += manifest.projector.ram
    return taken


def _decoded(reply: Any) -> Counter[str]:
    return Counter(msgspec.json.decode(text(checked(reply)), type=dict[str, int]))
