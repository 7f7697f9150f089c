import random

import pytest
from msgspec.structs import replace

from core.placement.shapes import MIB, mesh, model
from stagemesh import Blob, ProjectorNeeds
from stagemesh.placement.costs import Sizes
from stagemesh.placement.offload import Gpus, Offload
from stagemesh.placement.planner import plan


def with_cards(node, *mib, **choices):
    return replace(node, gpus=Gpus(tuple(n * MIB for n in mib), **choices), speed=1e11)


def cost(shape, *mib, **choices):
    return Sizes(*shape).cost(with_cards(*mesh(a=10_000), *mib, **choices), 0, 8)


def mixture():
    """Eight layers, each with 100 MiB of experts, of which a token reads 5."""
    manifest, traits = model(layers=8)
    experts = tuple(Blob(f"experts.{n}", f"{n:063}e", 100 * MIB, (n,)) for n in range(8))
    return replace(manifest, blobs=manifest.blobs + experts), replace(
        traits,
        work_bytes=tuple(work + 5 * MIB for work in traits.work_bytes),
        expert_blobs=tuple(blob.name for blob in experts),
    )


def test_each_card_holds_whole_layers_and_its_own_buffers():
    assert cost(model(8), 133).offload == Offload((8,), (133 * MIB,))
    assert cost(model(8), 70, 63).offload == Offload((2, 5), (67 * MIB, 60 * MIB))
    assert cost(model(8), 30, 70).offload == Offload((0, 2), (0, 67 * MIB))


def test_a_card_with_nothing_left_gets_nothing():
    assert cost(model(8), 0) == cost(model(8))


def test_experts_leave_the_card_before_any_attention_does():
    assert cost(mixture(), 933).offload == Offload((8,), (933 * MIB,))
    assert cost(mixture(), 400).offload == Offload((8,), (333 * MIB,), cpu_expert_layers=6)
    assert cost(mixture(), 122).offload == Offload((7,), (122 * MIB,), cpu_expert_layers=7)
    assert cost(mixture(), 400).seconds == pytest.approx(30 * MIB / 1e10 + 130 * MIB / 1e11)


def test_experts_that_the_user_keeps_in_ram_count_there():
    assert cost(mixture(), 5000, cpu_moe=True).ram == cost(mixture(), 5000).ram + 800 * MIB


def test_what_a_layer_keeps_in_ram_is_not_charged_to_its_card():
    manifest, traits = model(8)
    found = cost((manifest, replace(traits, ram_bytes=(MIB,) * 8)), 125)
    assert found.offload == Offload((8,), (125 * MIB,))
    assert found.ram == cost(model(8), 133).ram + 8 * MIB


def test_a_projectors_process_pays_for_the_driver_too():
    manifest, traits = model(8)
    seeing = replace(manifest, projector=ProjectorNeeds(0)), traits
    assert cost(model(8), 500, overhead=10 * MIB).offload.memory == (143 * MIB,)
    assert cost(seeing, 500, overhead=10 * MIB).offload.memory == (153 * MIB,)


def test_shared_memory_is_taken_from_the_ram_too():
    assert cost(model(8), 500, shared=True).ram == cost(model(8), 500).ram + 133 * MIB


@pytest.mark.parametrize("seed", range(40))
def test_no_card_is_given_more_than_it_has_and_no_byte_is_lost(seed):
    rng = random.Random(seed)
    shape, cards = rng.choice([model(8), mixture()]), rng.choices(range(500), k=rng.randint(1, 4))
    found = cost(shape, *cards, most_layers=rng.choice([None, 3]))
    on_cards = found.offload.memory
    assert all(held <= size * MIB for held, size in zip(on_cards, cards, strict=False))
    buffers = 5 * MIB * sum(map(bool, on_cards))
    assert found.ram + sum(on_cards) - buffers == Sizes(*shape).memory(0, 8)


@pytest.mark.parametrize(("rtt", "stages"), [(0.001, 2), (0.2, 1)])
def test_a_peers_card_comes_before_the_heads_ram_unless_the_link_costs_more(rtt, stages):
    a, b = (with_cards(node, 220) for node in mesh(a=1000, b=1000, rtts={"ab": rtt}))
    chosen = plan(*model(), a, [b], split=False, max_rtt=1)
    assert (len(chosen.stages), chosen.on_gpus) == (stages, stages == 2)
