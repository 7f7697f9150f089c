"""A GPU build on its GPU. Not part of ./test: benchmarks/gpu-check and .ci/long name this file."""

import json
import random

import anyio
import numpy as np
import pytest

from harness import real_shapes, tiny_models
from plugins.llama.chains import ONE_THREAD, Chain, resolve, window
from stagemesh import Hardware, MeshError
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.stage import sharing

SIZES = {"layers": 6, "width": 512, "inner": 512, "heads": 8, "head_size": 64, "vocabulary": 1000}
WIDTHS = 1, 2, 8, 12  # past 8, a GPU multiplies with other kernels
SMALL = ("--ctx-size", 64, "--parallel", 1)  # a software driver is slow to warm up a wide frame
JSON_LOG = {"MESH_LOG_FORMAT": "json"}
PROMPT = real_shapes.words([*range(100, 120), 100])
EXPECTED = " " + real_shapes.words(range(101, 113))
RECITERS = {
    "dense": real_shapes.Shape(**SIZES),
    "experts": real_shapes.GPT_OSS_20B._replace(**SIZES, experts=8),
}
# A reciter's layers change its logits too little to show a fault in them.
ERROR_LIMITS = {
    tiny_models.dense: 0.02,
    tiny_models.experts: 0.02,
    tiny_models.sliding: 0.02,
    tiny_models.hybrid_with_mtp: 0.02,
    tiny_models.quantised: 0.04,  # each side may round its activations to 8 bits, which costs 1.6%
}
CREWS = "gpu+cpu", "cpu+gpu", "gpu+gpu"  # the first leads


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        name: real_shapes.reciter(folder / f"{name}.gguf", shape)
        for name, shape in RECITERS.items()
    }


@pytest.fixture(scope="module")
def gpus():
    machine = anyio.run(LlamaBackend().probe, ONE_THREAD)
    assert not machine.left_out
    found = [device for device in machine.devices if device.gpu]
    assert found, "This build finds no GPU."
    return found


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A software driver compiles its kernels in the middle of a frame, which can take a minute."""
    monkeypatch.setattr(sharing, "SILENT_SECONDS", 300)


def complete(node):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    return node.http("POST", "/v1/completions", json=body).raise_for_status().json()


def on_gpus(node, what):
    """The `weight_bytes` or `cache_bytes` that the node's stage holds on GPUs."""
    *_, line = (line for line in node.log().splitlines() if "stage loaded" in line)
    return on_gpus_of(json.loads(line)[what])


def on_gpus_of(sizes):
    return sum(size for memory, size in sizes.items() if any(map(str.isdigit, memory)))


def devices_of(crew, gpus):
    return [(ONE_THREAD, gpus if kind == "gpu" else ()) for kind in crew.split("+")]


def compare_windows_that_are_taken_back(chains, limit, widths=WIDTHS):
    rng, positions = random.Random(0), [0, 0]
    for _ in range(24):
        slots = rng.sample([0, 1], rng.randint(1, 2))
        frame = [window(positions[n], positions[n] + rng.choice(widths), n) for n in slots]
        for cpu, gpu in zip(*(chain.logits(*frame) for chain in chains), strict=True):
            cpu, gpu = np.frombuffer(cpu, np.float32), np.frombuffer(gpu, np.float32)
            assert np.linalg.norm(gpu - cpu) < limit * np.linalg.norm(cpu)
        for each in frame:
            positions[each.slot] += rng.randint(1, len(each.tokens))


@pytest.mark.parametrize("cuts", [(), (2,)])
@pytest.mark.parametrize("write", ERROR_LIMITS)
def test_windows_that_are_taken_back_give_the_cpus_logits(gpus, tmp_path, write, cuts):
    model = resolve(write(tmp_path / "model.gguf"), tmp_path / "store")
    chains = Chain(model, drafts=True), Chain(model, cuts, gpus=gpus, drafts=True)
    compare_windows_that_are_taken_back(chains, ERROR_LIMITS[write])


@pytest.mark.parametrize("crew", CREWS)
@pytest.mark.parametrize("write", ERROR_LIMITS)
def test_so_do_nodes_that_share_a_stage(gpus, tmp_path, write, crew):
    model = resolve(write(tmp_path / "model.gguf"), tmp_path / "store")
    shared = Chain(model, shares=(1, 1), devices=devices_of(crew, gpus), drafts=True)
    compare_windows_that_are_taken_back((Chain(model, drafts=True), shared), ERROR_LIMITS[write])


@pytest.mark.parametrize("crew", CREWS)
@pytest.mark.parametrize("name", RECITERS)
def test_each_of_them_has_its_share_on_its_own_device(files, gpus, tmp_path, name, crew):
    model, shares = resolve(files[name], tmp_path), (1, 3)
    whole = Chain(model, gpus=gpus).stages[0].report()
    shared = Chain(model, shares=shares, devices=devices_of(crew, gpus))
    for node, kind, share in zip(shared.stages[0].nodes, crew.split("+"), shares, strict=True):
        for what in "weight_bytes", "cache_bytes":
            part = on_gpus_of(getattr(node.report(), what)) / on_gpus_of(getattr(whole, what))
            assert part == (pytest.approx(share / sum(shares), abs=0.03) if kind == "gpu" else 0)


@pytest.mark.parametrize(
    "spill", [{"gpu_shares": (2,)}, {"cpu_moe": True}], ids=["layers", "experts"]
)
def test_a_share_may_be_partly_in_ram_or_have_no_head(gpus, tmp_path, spill):
    """The model has two heads. From 32 tokens on, a GPU multiplies by weights that are in RAM."""
    model = resolve(tiny_models.experts(tmp_path / "model.gguf"), tmp_path / "store")
    devices = [(Hardware(threads=1, **spill), gpus), (ONE_THREAD, gpus), (ONE_THREAD, ())]
    options = {"context": 512, "drafts": True}
    chains = Chain(model, **options), Chain(model, shares=(2, 1, 2), devices=devices, **options)
    compare_windows_that_are_taken_back(chains, ERROR_LIMITS[tiny_models.experts], (1, 32))


def test_a_gpu_with_no_flash_attention_for_the_heads_refuses_a_share(gpus, tmp_path):
    shape = RECITERS["dense"]._replace(layers=1, heads=64, head_size=12)
    model = resolve(real_shapes.reciter(tmp_path / "model.gguf", shape), tmp_path)
    with pytest.raises(MeshError, match="no flash attention"):
        Chain(model, shares=(1, 1), devices=devices_of("gpu+cpu", gpus))


def test_the_whole_model_answers_from_the_gpu_with_drafts(files, lab):
    fixed = ("--speculative-verify-window-min-tokens", 3)
    node = lab.serve(files["dense"], *SMALL, *fixed, env=JSON_LOG)
    answer = complete(node)
    assert answer["choices"][0]["text"] == EXPECTED
    assert answer["timings"]["draft_n_accepted"] > 0
    assert on_gpus(node, "weight_bytes") > 0.85 * files["dense"].stat().st_size
    assert on_gpus(node, "cache_bytes") > 0


@pytest.mark.parametrize("gpu_stage", ["first", "last"])
def test_a_gpu_stage_works_beside_a_cpu_stage(files, lab, gpu_stage):
    lock = lab.folder.parent / "lock.json"
    lock.write_text(
        '{"version": 1, "model": "dense", "stages": ['
        '{"node": "a", "layer_start": 0, "layer_end": 3},'
        '{"node": "b", "layer_start": 3, "layer_end": 6}]}'
    )
    order = 1 if gpu_stage == "first" else -1
    head_flags, worker_flags = [(), ("--gpu-layers", 0)][::order]
    flags = ("--model", files["dense"], "--split-topology-lock", lock, *SMALL, *head_flags)
    head = lab.node("a", *flags, env=JSON_LOG)
    worker = lab.node("b", "--join", head.token(), *worker_flags, env=JSON_LOG)
    assert complete(head.wait())["choices"][0]["text"] == EXPECTED

    gpu, cpu = [head, worker][::order]
    assert 0.3 < on_gpus(gpu, "weight_bytes") / files["dense"].stat().st_size < 0.7
    assert on_gpus(cpu, "weight_bytes") == 0


@pytest.mark.parametrize("crew", CREWS[:2])
def test_a_gpu_node_shares_a_stage_with_a_cpu_node(files, lab, crew):
    lock = lab.folder.parent / "lock.json"  # or a software device would get next to nothing
    lock.write_text(
        '{"version": 2, "model": "experts", "stages": ['
        '{"node": "a", "layer_start": 0, "layer_end": 6, "shares": {"a": 1, "b": 1}}]}'
    )
    order = 1 if crew.startswith("gpu") else -1
    head_flags, worker_flags = [(), ("--gpu-layers", 0)][::order]
    flags = ("--model", files["experts"], "--split-mode", "tensor", "--split-topology-lock", lock)
    head = lab.node("a", *flags, *SMALL, *head_flags, env=JSON_LOG)
    worker = lab.node("b", "--join", head.token(), *worker_flags, env=JSON_LOG)
    assert complete(head.wait())["choices"][0]["text"] == EXPECTED

    assert "sent nothing" not in head.log()  # while the driver compiled its kernels
    (model,) = head.status()["models"]
    assert [stage["nodes"] for stage in model["stages"]] == [["a", "b"]]
    gpu, cpu = [head, worker][::order]
    assert 0.45 < on_gpus(gpu, "weight_bytes") / files["experts"].stat().st_size < 0.55
    assert on_gpus(gpu, "cache_bytes") > 0
    assert on_gpus(cpu, "weight_bytes") == 0


def test_a_card_that_is_too_small_keeps_attention_and_some_experts(files, gpus, tmp_path):
    model = resolve(files["experts"], tmp_path)
    experts = sum(b.size for b in model.manifest.blobs if "_exps" in b.name and b.layers < (4,))

    def load(**share):
        chain = Chain(model, gpus=gpus, hardware=Hardware(threads=1, gpu_shares=(6,), **share))
        held = chain.stages[0].report().weight_bytes
        return held["CPU_Mapped"], chain.run(window(0, 40))[0].tokens

    (in_ram, tokens), spilled = load(), load(cpu_expert_layers=4)
    assert spilled == (in_ram + experts, tokens)
