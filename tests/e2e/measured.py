"""Plans against the strict device's peak, through 200 turns. Run by `.ci/long measured`."""

import pytest
from gguf import GGMLQuantizationType as Type

from e2e.test_measured_plans import members, settle, take_turns
from harness import real_shapes, strict, tiny_models, tiny_projectors
from stagemesh.placement.offload import lendable

SIZES = {"layers": 4, "width": 256, "inner": 256, "heads": 4, "head_size": 64, "cached_heads": 1}
SIZES |= {"vocabulary": 4000}
SHAPES = {
    "dense": real_shapes.LLAMA_8B._replace(**SIZES),
    "experts": real_shapes.QWEN3_30B._replace(**SIZES, experts=64, forward=Type.Q8_0),
    "sliding": real_shapes.GPT_OSS_20B._replace(**SIZES, experts=16),
    "hybrid": real_shapes.QWEN35_35B._replace(**SIZES | {"head_size": 256}, experts=16),
}
CONTEXT = 1 << 20
SIX_SLOTS = "--ctx-size", 32768, "--parallel", 6, "--no-prefix-cache"


def check(what, card, planned):
    print(f"\n{what}: planned {planned / 2**20:.1f} MiB, peak {card.peak / 2**20:.1f} MiB")
    assert card.peak <= planned <= 1.1 * card.peak


def serve(lab, card, model, *flags, processes=1):
    node = lab.node("a", "--model", model, *flags, env=strict.environment(card))
    return settle(node, card, processes=processes)


@pytest.mark.parametrize("name", SHAPES)
def test_at_default_settings_on_a_large_card_and_on_one_that_is_too_small(lab, tmp_path, name):
    model = real_shapes.reciter(tmp_path / "model.gguf", SHAPES[name])
    flags, texts = (), []
    for whole in (True, False):
        card = strict.Card(tmp_path / f"card-{whole}", 4 << 30, CONTEXT)
        node = serve(lab, card, model, *flags)
        texts.append([answer["choices"][0]["text"] for answer in take_turns(node, 200)])
        (offload,) = (member["offload"] for member in members(node, model))
        check(f"{name}, {offload}", card, offload["memory"][0])
        assert (offload["layers"] == [4] and not offload["cpu_expert_layers"]) == whole
        assert "recovering" not in node.log()
        node.kill()
        # The same slots are asked for, or it would give up those first.
        flags = "--max-vram", offload["memory"][0] - (6 << 20), *SIX_SLOTS
    assert texts[0] == texts[1]


def test_with_a_projector_and_a_draft_model(lab, tmp_path):
    model, _ = tiny_projectors.two_way(tmp_path)
    small = tiny_models.dense(tmp_path / "small.gguf")
    card = strict.Card(tmp_path / "card", 1 << 30, CONTEXT)
    node = serve(lab, card, model, "--speculative-draft-model", small, processes=3)
    node.chat([tiny_projectors.part_of(tiny_projectors.noise())])
    take_turns(node, 40)
    own = node.status()["node"]
    check("with both", card, lendable(card.capacity - CONTEXT, gpu=True) - own["vram_free"])


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_on_two_nodes(lab, tmp_path, mode):
    model = real_shapes.reciter(tmp_path / "model.gguf", SHAPES["experts"]._replace(cached_heads=2))
    cards = [strict.Card(tmp_path / name, 4 << 30, CONTEXT) for name in "ab"]
    head = lab.node(
        "a", "--model", model, "--split", "--split-mode", mode, env=strict.environment(cards[0])
    )
    lab.node("b", "--join", head.token(), env=strict.environment(cards[1]))
    take_turns(settle(head, *cards), 40)
    for card, member in zip(cards, members(head, model), strict=True):
        check(f"{mode}, on {member['name']}", card, member["offload"]["memory"][0])
