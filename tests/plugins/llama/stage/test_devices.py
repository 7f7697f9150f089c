"""Which devices are used, and how llama.cpp is told of a plan. No GPU is needed to decide that."""

from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType as Type

from harness import real_shapes
from stagemesh import Device, Hardware, StageOptions
from stagemesh.runtime.plugins import load_plugins
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.stage.devices import Found, choose, offload

LAYERS = range(1, 5)
CPU = Found(Device("CPU", "", False, 0, 0), 1.0, {"AVX2": "1"})


def gpu(name, speed=10.0, shared=False):
    return Found(Device(name, "", True, 1 << 30, 1 << 30, shared), speed)


def used(*gpus, **choices):
    machine = choose([*gpus, CPU], Hardware(threads=1, **choices))
    return [device.name for device in machine.devices if device.gpu]


def test_an_integrated_gpu_is_left_out_beside_a_card_unless_it_is_named():
    integrated = gpu("Vulkan0", 2.0, shared=True)
    assert used(integrated, gpu("Vulkan1")) == ["Vulkan1"]
    assert used(integrated) == ["Vulkan0"]
    assert used(integrated, gpu("Vulkan1"), devices=("vulkan0",)) == ["Vulkan0"]


def test_an_integrated_gpu_takes_the_place_of_a_card_that_has_failed():
    found = [gpu("Vulkan0", 2.0, shared=True), gpu("Vulkan1"), CPU]
    assert choose(found, Hardware(threads=1), ["Vulkan1"]).devices[0].name == "Vulkan0"
    forced = Hardware(threads=1, devices=("Vulkan1",), gpu_layers=99)
    assert choose(found, forced, ["Vulkan1"]).devices == (CPU.device,)


def test_the_fastest_card_is_filled_first():
    assert used(gpu("CUDA0"), gpu("CUDA1", 20.0)) == ["CUDA1", "CUDA0"]


def placed(mtp_layers=0, **choices):
    """Each own layer's GPU, by llama.cpp's rule, and the layers whose experts stay in RAM."""
    found = SimpleNamespace(layers=6, mtp_layers=mtp_layers)
    plan = offload(found, LAYERS, Hardware(threads=1, **choices), [gpu(n).device for n in "ab"])
    owners = [name for name, n in zip(plan.gpus, plan.gpu_shares, strict=True) for _ in range(n)]
    assert len(owners) == plan.gpu_layers
    first = found.layers + mtp_layers + 1 - plan.gpu_layers
    layers = {layer: name for layer, name in enumerate(owners, first) if layer < LAYERS.stop}
    return layers, [layer for layer in plan.cpu_expert_layers if layer in LAYERS]


def test_each_card_gets_the_layers_of_the_plan():
    assert placed(gpu_shares=(2, 1)) == ({2: "b", 3: "a", 4: "a"}, [])
    assert placed(gpu_shares=(0, 1)) == ({4: "b"}, [])
    assert placed(gpu_shares=(2, 1), mtp_layers=1) == placed(gpu_shares=(2, 1))


def test_a_plan_with_nothing_on_the_gpus_is_not_taken_for_no_limit():
    assert placed(gpu_shares=()) == ({}, [])


def test_the_users_number_of_layers_holds():
    assert list(placed(gpu_shares=(1, 0), gpu_layers=3)[0]) == [2, 3, 4]
    assert list(placed(gpu_shares=(), gpu_layers=999)[0]) == [1, 2, 3, 4]
    assert list(placed(gpu_layers=1)[0]) == [4]


def test_the_first_layers_keep_their_experts_in_ram():
    assert placed(gpu_shares=(4, 0), cpu_expert_layers=2)[1] == [1, 2]
    assert placed(gpu_shares=(4, 0), cpu_moe=True)[1] == [1, 2, 3, 4]


@pytest.mark.anyio
async def test_weights_that_are_slow_to_unpack_are_counted_and_probed(tmp_path):
    shape = real_shapes.Shape(2, 256, 512, 2, 128, 512, cached_heads=2, forward=Type.Q3_K)
    path = real_shapes.outline(tmp_path / "lean.gguf", shape._replace(finer=Type.IQ3_XXS))
    (backend,) = load_plugins({}).backends
    model = await backend.resolve(str(path), ModelStore(tmp_path / "store"), lambda *_: None)
    traits = await backend.assess(model, StageOptions(context=64, slots=1, width=16))
    work, blocks = sum(traits.work_bytes), 512
    found = {effort: round(part * work) for part, effort in traits.lean_parts}
    assert found == {0.4: 5 * blocks * 110, 1: blocks * 98}
    assert (await backend.probe(Hardware(threads=1))).lean_speed > 0
