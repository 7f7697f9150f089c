"""LoRA adapters in stages, against llama.cpp's own way of loading and applying them."""

import anyio
import numpy as np
import pytest
from msgspec.structs import replace

from harness import strict, tiny_models
from harness.tiny_adapters import MATRICES, adapted, adapter, upstream_logits
from plugins.llama.chains import ONE_THREAD, TOKENS, Chain, resolve, window
from stagemesh import Ahead, Share, StageOptions, UsageError
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.binding import NativeError
from stagemesh_llama.stage.adapters import read_adapter
from stagemesh_llama.stage.measuring import measure
from stagemesh_llama.stage.survey import assess

EVERYTHING = f"{MATRICES}|token_embd.weight|output.weight"
Q = "blk.0.attn_q.weight"


class Tuned:
    """A model with two adapters: one of every matrix, and one of a few with another rank."""

    def __init__(self, folder, make):
        self.path = make(folder / "model.gguf")
        self.bare = resolve(self.path, folder / "store")
        few = {"targets": r".*attn_[qv]\.weight", "keys": {"adapter.lora.alpha": None}}
        self.files = [
            adapter(folder / "all.gguf", self.path, 1, EVERYTHING),
            adapter(folder / "few.gguf", self.path, 2, rank=32, kind=np.float32, **few),
        ]
        self.model, self.keys = adapted(self.bare, *self.files)

    def mix(self, *scales):
        return tuple((key, scale) for key, scale in zip(self.keys, scales, strict=True) if scale)

    def upstream(self, length, *scales):
        return upstream_logits(self.path, zip(self.files, scales, strict=True), TOKENS[:length])


@pytest.fixture(scope="module", params=["dense", "quantised"])
def tuned(request, tmp_path_factory):
    """The second has experts. `harness.architectures.adapting` tries other architectures."""
    return Tuned(tmp_path_factory.mktemp("tuned"), getattr(tiny_models, request.param))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return Tuned(tmp_path_factory.mktemp("dense"), tiny_models.dense)


def logits(chain, mix, slot=0):
    """After a prompt, and then after one token."""
    frames = [window(0, 20, slot, adapters=mix)], [window(20, 21, slot, adapters=mix)]
    return [chain.logits(*frame)[0] for frame in frames]


def test_a_split_models_logits_are_upstreams(tuned):
    chain, plain = Chain(tuned.model, cuts=(1, 3)), tuned.upstream(21, 0, 0)
    for scales in (1, 0), (0, -0.5), (0.7, 2), (0, 0):
        own = np.frombuffer(logits(chain, tuned.mix(*scales))[1], np.float32)
        upstream = tuned.upstream(21, *scales)
        np.testing.assert_allclose(own, upstream, atol=0.002 * upstream.std())
        assert not any(scales) or np.abs(upstream - plain).max() > 0.05 * plain.std()


def test_layers_and_shares_give_the_bits_of_one_machine(tuned):
    chains = [
        Chain(tuned.model, exact=True, **split)
        for split in (
            {},
            {"cuts": (1, 2, 3)},
            {"shares": (5, 2, 3), "cuts": (2,)},
        )
    ]
    for scales in (1, 0), (0.7, 2), (0, 0):
        whole, *split = (logits(chain, tuned.mix(*scales)) for chain in chains)
        assert split == [whole] * 2
    assert whole == logits(Chain(tuned.bare, exact=True), ())


def test_sequences_that_take_turns_with_other_adapters_get_the_bits_of_each_alone(tuned):
    mixes = [tuned.mix(1, 0), tuned.mix(0.5, 0), tuned.mix(0, 1), ()]

    def run(chain, slots):
        for slot in slots:
            chain.run(window(0, 20, slot, adapters=mixes[slot]))
        steps = [window(n, n + 1, s, adapters=mixes[s]) for n in range(20, 24) for s in slots]
        return [chain.logits(step) for step in steps][-len(slots) :]

    together, alone = (Chain(tuned.model, cuts=(2,), slots=4, exact=True) for _ in range(2))
    found = run(together, range(4))
    assert found == [run(alone, [slot])[0] for slot in range(4)]
    assert len({each for (each,) in found}) == 4
    assert together.stages[0].report().graphs_reused >= 4 * 2  # each has kept its own


def test_a_stage_that_goes_ahead_keeps_the_adapter(dense):
    chain, mix = Chain(dense.model), dense.mix(3, 3)
    (ahead,) = chain.run(window(0, 20, adapters=mix, ahead=Ahead(8)))
    text = [*TOKENS[:20], *ahead.tokens[:-1]]
    checking = replace(window(0, 20, adapters=mix), tokens=text, outputs=8)
    assert chain.run(checking)[0].tokens == ahead.tokens
    assert chain.run(replace(checking, adapters=()))[0].tokens != ahead.tokens


def test_each_stage_holds_only_its_layers_part_and_the_plan_counts_it(dense):
    def held(model):
        return [sum(each.report().weight_bytes.values()) for each in Chain(model, (1,)).stages]

    def planned(model):
        needed = map(model.manifest.needed, (range(1), range(1, 4)))
        return [sum(blob.size for blob in blobs if blob.layers) for blobs in needed]

    assert held(dense.model) == planned(dense.model)
    assert all(np.greater(held(dense.model), held(dense.bare)))
    options = StageOptions(context=256, slots=1, width=64)
    assert assess(dense.model, options).scratch_bytes > assess(dense.bare, options).scratch_bytes
    assert dense.model.manifest.sha256 == dense.bare.manifest.sha256


def test_on_a_card_they_take_no_more_than_was_measured(tuned, tmp_path):
    card, options = (
        strict.Card(tmp_path / "card", 1 << 30),
        StageOptions(context=256, slots=2, width=64),
    )
    hardware, mix = replace(ONE_THREAD, gpu_shares=(3,), cpu_expert_layers=1), tuned.mix(1, 1)
    with strict.plugged(card) as gpus:
        bare, planned = (
            measure(model, range(4), options, hardware, gpus, Share()).vram[0]
            for model in (tuned.bare, tuned.model)
        )
        chain = Chain(tuned.model, gpus=gpus, hardware=hardware)
        chain.run(replace(window(0, 64, 1, adapters=mix), outputs=64))
        own, upstream = np.frombuffer(logits(chain, mix)[1], np.float32), tuned.upstream(21, 1, 1)
    np.testing.assert_allclose(own, upstream, atol=0.002 * upstream.std())
    assert bare < card.peak <= planned


@pytest.mark.parametrize("tuned", ["quantised"], indirect=True)
def test_experts_on_disk_take_them_too_and_never_go_to_a_card(tuned, tmp_path):
    def answer(on_disk, gpus=()):
        placed = {"gpu_shares": (3,), "cpu_expert_layers": 3} if gpus else {}
        hardware = replace(ONE_THREAD, on_disk=on_disk, **placed)
        chain = Chain(tuned.model, gpus=gpus, hardware=hardware, exact=True)
        wide = chain.logits(window(0, 64, adapters=tuned.mix(1, 1)))  # a card would take it over
        assert bool(chain.stages[0].report().expert_bytes.get("missed")) == bool(on_disk)
        return wide

    right = answer(0)
    assert answer(1 << 30) == right
    with strict.plugged(card := strict.Card(tmp_path / "card", 1 << 30)) as gpus:
        assert answer(1 << 30, gpus) == right
    assert card.graphs


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"keys": {"general.architecture": "llama"}},
            "llama architecture, and the model's is qwen3",
        ),
        ({"keys": {"general.architecture": "clip"}}, "--mmproj"),
        ({"keys": {"general.architecture": "controlvector"}}, "a control vector"),
        ({"keys": {"adapter.type": "ia3"}}, "'ia3'"),
        ({"keys": {"adapter.alora.invocation_tokens": [1]}}, "activated LoRA"),
        ({"keys": {"adapter.lora.alpha": "8"}}, "not a float"),
        ({"more": {f"{Q}.lora_a": np.ones((4, 96))}}, f"its {Q} is 64 by 96, .* is 64 by 64"),
        ({"more": {f"{Q}.lora_a": np.ones((8, 64))}}, "do not fit each other"),
        ({"more": {f"{Q}.lora_b": None}}, "only one of the two"),
        ({"more": {f"blk.9.x.lora_{n}": np.ones((4, 4)) for n in "ab"}}, "it changes blk.9.x"),
        ({"more": {Q: np.ones((64, 64))}}, "no part of a LoRA"),
        ({"targets": "", "more": {"output_norm.weight": np.ones(64)}}, "changes no matrix"),
    ],
)
def test_a_wrong_adapter_is_told_for_what_it_is(dense, tmp_path, changes, words):
    path = adapter(tmp_path / "wrong.gguf", dense.path, **{"targets": Q} | changes)
    with pytest.raises((NativeError, UsageError), match=words):
        read_adapter(dense.bare, str(path))


def test_tied_embeddings_are_refused_where_llama_cpp_would_abort(tmp_path):
    path = tiny_models.dense(tmp_path / "tied.gguf", own={"output.weight": None})
    tuning = adapter(tmp_path / "adapter.gguf", path, targets="token_embd.weight")
    with pytest.raises(NativeError, match="Merge it"):
        read_adapter(resolve(path, tmp_path / "store"), str(tuning))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("peft", "PEFT adapter's folder. Convert it with llama.cpp's convert_lora_to_gguf.py"),
        ("peft/adapter_model.safetensors", "PEFT .* Convert it"),
        ("checkpoint", "a whole model"),
        (".", "Name the adapter in it: cut.gguf"),
        ("model.gguf", "a whole model, and no adapter. Serve it with --model.$"),
        ("cut.gguf", "truncated"),
        ("absent.gguf", "No such file"),
    ],
)
def test_what_is_no_adapter_is_told_for_what_it_is(dense, tmp_path, name, words):
    for file in [
        "peft/adapter_config.json",
        "peft/adapter_model.safetensors",
        "checkpoint/config.json",
    ]:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("{}")
    (tmp_path / "model.gguf").symlink_to(dense.path)
    (tmp_path / "cut.gguf").write_bytes(dense.files[0].read_bytes()[:-100])
    with pytest.raises(UsageError, match=words):
        anyio.run(LlamaBackend().read_adapter, dense.bare, str(tmp_path / name), None, None)
