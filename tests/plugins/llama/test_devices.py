"""Where layers would go. No GPU is needed to decide that."""

import pytest
from msgspec.structs import replace

from architectures import HEADERS, write_model
from stagemesh import Device, Hardware, StageOptions
from stagemesh_llama.devices import Offload, offload
from stagemesh_llama.manifest import describe, read_index
from stagemesh_llama.survey import header_file, survey

LAYERS = range(1, 5)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    path = write_model(HEADERS["gpt-oss"], tmp_path_factory.mktemp("moe") / "model.gguf")
    header = path.with_name("header")
    model = describe(read_index([str(path)], str(header)), header)
    with header_file(model) as file:
        return model, survey(file, StageOptions(context=256, slots=1, width=16))


def room_for(moe, layers):
    model, found = moe
    weights = sum(blob.size for blob in model.manifest.needed(layers))
    return weights + sum(found.cache_bytes[layer] for layer in layers) + found.scratch_bytes


def on_gpus(model, found, *sizes, **choices):
    """Each own layer's GPU, by llama.cpp's rule: they share the model's last `gpu_layers`."""
    gpus = [Device(f"GPU{n}", "", True, size, size) for n, size in enumerate(sizes)]
    plan = offload(model, found, LAYERS, Hardware(threads=1, **choices), gpus)
    if plan == Offload():
        return {}
    owners = [gpu for gpu, n in zip(plan.gpus, plan.gpu_shares, strict=True) for _ in range(n)]
    first = found.layers + found.mtp_layers + 1 - plan.gpu_layers
    return {layer: gpu for layer, gpu in enumerate(owners, first) if layer < LAYERS.stop}


def test_what_does_not_fit_overflows_to_the_cpu(moe):
    room = room_for(moe, range(3, 5))
    assert list(on_gpus(*moe, room)) == [3, 4]
    assert list(on_gpus(*moe, room - 1)) == [4]
    assert list(on_gpus(*moe, 1 << 40)) == [1, 2, 3, 4]


def test_the_users_limits_hold(moe):
    assert list(on_gpus(*moe, 1 << 40, gpu_layers=1)) == [4]
    assert list(on_gpus(*moe, 1 << 40, max_vram=room_for(moe, range(3, 5)))) == [3, 4]
    assert on_gpus(*moe, 1 << 40, max_vram=0) == {}


def test_experts_in_ram_leave_room_for_more_layers(moe):
    assert len(on_gpus(*moe, room_for(moe, range(3, 5)), cpu_moe=True)) > 2


def test_gpus_share_the_layers_by_their_free_memory(moe):
    assert on_gpus(*moe, 3 << 40, 1 << 40) == {1: "GPU0", 2: "GPU0", 3: "GPU0", 4: "GPU1"}


def test_an_mtp_head_does_not_push_a_layer_off_the_gpu(moe):
    model, found = moe
    assert list(on_gpus(model, replace(found, mtp_layers=1), 1 << 40)) == [1, 2, 3, 4]
