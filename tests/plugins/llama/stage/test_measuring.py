"""What a stage is measured to take, against what it then takes of the strict device."""

import random
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from harness import strict, tiny_models
from plugins.llama.chains import GREEDY, ONE_THREAD, TOKENS, Chain, resolve, window
from plugins.llama.stage.test_moves import move, right, save
from stagemesh import Share, StageOptions, Window
from stagemesh_llama.stage.measuring import measure
from stagemesh_llama.stage.survey import assess

SIZES = {"context": 2048, "slots": 6, "width": 512, "drafts": True}
"""A head's defaults for these models."""
WRITERS = {
    "dense": tiny_models.dense,
    "experts": lambda path: tiny_models.experts(path, count=8),
    "sliding": tiny_models.sliding,
    "hybrid": tiny_models.hybrid_with_mtp,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        name: resolve(write(folder / f"{name}.gguf"), folder) for name, write in WRITERS.items()
    }


@pytest.fixture
def plug(tmp_path):
    """Gives the cards, and then their devices."""
    with ExitStack() as stack:

        def plug(count=1, **kind):
            cards = [strict.Card(tmp_path / f"card{n}", 1 << 30, **kind) for n in range(count)]
            return *cards, stack.enter_context(strict.plugged(*cards))

        yield plug


def run_mixed_frames(chain):
    """Prompts, lone tokens, and drafts that are partly taken back, in more shapes than are kept."""
    rng, positions = random.Random(0), [0] * SIZES["slots"]
    for widths in [(512,), *(rng.choices([1, 2, 5, 12, 32, 40], k=1 + n % 3) for n in range(24))]:
        frame = []
        for slot, width in zip(rng.sample(range(len(positions)), len(widths)), widths, strict=True):
            outputs = width if width < 512 else 1
            frame.append(Window(slot, 0, positions[slot], TOKENS[:width], outputs, GREEDY))
            positions[slot] += rng.randint(width + 1 - outputs, width)
        assert not any(outcome.error for outcome in chain.run(*frame))


@pytest.mark.parametrize(
    ("name", "hardware", "more"),
    [
        ("dense", {}, {}),
        ("dense", {"gpu_shares": (2,)}, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}),
        ("experts", {"gpu_shares": (4,), "cpu_expert_layers": 3}, {}),
        ("sliding", {}, {}),
        ("hybrid", {}, {"attached_tokens": 3}),
    ],
)
def test_a_stage_takes_no_more_than_was_measured_and_little_less(
    models, plug, name, hardware, more
):
    card, gpus = plug()
    model, hardware = models[name], replace(ONE_THREAD, **hardware)
    options = StageOptions(**SIZES | more)
    (planned,) = measure(model, range(4), options, hardware, gpus, Share()).vram
    assert card.peak == 0

    run_mixed_frames(Chain(model, gpus=gpus, hardware=hardware, **SIZES | more))
    assert card.peak <= planned <= 1.1 * card.peak


def test_so_does_each_stage_of_a_split_on_each_of_its_cards(models, plug):
    *cards, gpus = plug(2)
    model, hardware = models["hybrid"], replace(ONE_THREAD, gpu_shares=(1, 1))
    first, second = (
        measure(model, layers, StageOptions(**SIZES), hardware, gpus, Share()).vram
        for layers in (range(2), range(2, 4))
    )
    run_mixed_frames(Chain(model, (2,), gpus, hardware, **SIZES))
    for card, *planned in zip(cards, first, second, strict=True):
        assert card.peak <= sum(planned) <= 1.1 * card.peak


def test_so_does_each_node_of_a_shared_stage(models, plug):
    *cards, gpus = plug(2)
    model, options = models["experts"], StageOptions(**SIZES)
    planned = [
        measure(model, range(4), options, ONE_THREAD, [gpu], Share((1, 1), rank, False)).vram[0]
        for rank, gpu in enumerate(gpus)
    ]
    devices = [(ONE_THREAD, [gpu]) for gpu in gpus]
    run_mixed_frames(Chain(model, shares=(1, 1), devices=devices, **SIZES))
    for card, size in zip(cards, planned, strict=True):
        assert card.peak <= size <= 1.1 * card.peak


@pytest.mark.parametrize("name", ["sliding", "hybrid"])
@pytest.mark.parametrize("metal", [False, True])
def test_prefixes_on_a_card_give_the_cpus_logits_and_take_no_more(
    models, plug, tmp_path, name, metal
):
    card, gpus = plug(metal=metal)
    chain, cpu = Chain(models[name], gpus=gpus, slots=3), Chain(models[name])
    loaded = card.peak
    for each in (chain, cpu):
        each.run(right(0, 0, 40, checkpoint=0))
    assert move(chain, 1, 40, source=0) == save(chain, 0, 40, tmp_path / "saved") == []
    assert move(chain, 2, 40, source=tmp_path / "saved") == []
    assert chain.logits(right(1, 40, 48), right(2, 40, 48)) == cpu.logits(right(0, 40, 48)) * 2
    assert card.peak == loaded


def test_checkpoints_are_charged_to_ram(models, plug):
    _, gpus = plug()
    model, options = models["sliding"], StageOptions(**SIZES)
    kept = sum(assess(model, options).ram_bytes)
    ram = measure(model, range(4), options, ONE_THREAD, gpus, Share()).ram
    assert ram > kept > 0
    assert not any(assess(models["dense"], options).ram_bytes)


@pytest.mark.parametrize(
    ("kind", "options", "pooled"),
    [
        ({}, {}, True),
        ({}, {"slots": 1}, False),
        ({}, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, False),
        ({"metal": True}, {}, False),
    ],
)
def test_slots_share_a_pool_only_on_a_card_that_reads_it_in_place(
    models, plug, kind, options, pooled
):
    _, gpus = plug(**kind)
    assert Chain(models["dense"], gpus=gpus, **options).stages[0].report().pooled == pooled
    assert Chain(models["dense"], **options).stages[0].report().pooled


def test_a_pool_that_metal_would_copy_is_never_allocated(models, plug):
    card, gpus = plug(metal=True)
    (stage,) = Chain(models["dense"], gpus=gpus, **SIZES | {"context": 32768}).stages
    assert card.peak == card.used < 2 * sum(stage.report().cache_bytes.values())


@pytest.mark.parametrize("spill", [{}, {"cpu_moe": True}])
def test_metal_gets_a_few_buffers_and_not_one_for_each_tensor(models, plug, spill):
    card, gpus = plug(metal=True)
    model = models["experts"]
    chain = Chain(model, gpus=gpus, hardware=replace(ONE_THREAD, **spill))
    assert card.buffers <= (10 if spill else 5) < len(model.manifest.blobs) / 4
    assert chain.logits(window(0, 40)) == Chain(model).logits(window(0, 40))
