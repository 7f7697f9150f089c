"""A GPU build on its GPU. Not part of ./test: benchmarks/gpu-check and .ci/long name this file."""

import json

import pytest

from lab import Lab

SMALL = ("--ctx-size", 40, "--parallel", 1)  # a software driver is slow to warm up a wide frame
PLAIN = (*SMALL, "--speculative-strategy", "disabled")
JSON_LOG = {"MESH_LOG_FORMAT": "json"}
# A GPU rounds differently at each width, so the prompt is one whose answer has no near ties.
PROMPT = "red green blue black white pink " * 3 + "red"
EXPECTED = " green blue black white pink red" * 2


def complete(node):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    return node.http("POST", "/v1/completions", json=body).raise_for_status().json()


def on_gpus(node, what):
    """The `weight_bytes` or `cache_bytes` that the node's stage holds on GPUs."""
    *_, line = (line for line in node.log().splitlines() if "stage loaded" in line)
    return sum(size for memory, size in json.loads(line)[what].items() if memory[-1].isdigit())


@pytest.fixture(scope="module")
def whole(smol, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("whole")) as lab:
        node = lab.serve(smol, *PLAIN, env=JSON_LOG)
        text = complete(node)["choices"][0]["text"]
    return node, text


def test_the_whole_model_answers_from_the_gpu(whole, smol):
    node, text = whole
    assert text == EXPECTED
    assert on_gpus(node, "weight_bytes") > 0.9 * smol.stat().st_size
    assert on_gpus(node, "cache_bytes") > 0


@pytest.mark.parametrize("gpu_stage", ["first", "last"])
def test_a_gpu_stage_beside_a_cpu_stage_answers_as_the_whole_does(whole, smol, lab, gpu_stage):
    lock = lab.folder.parent / "lock.json"
    lock.write_text(
        '{"version": 1, "model": "smol", "stages": ['
        '{"node": "a", "layer_start": 0, "layer_end": 15},'
        '{"node": "b", "layer_start": 15, "layer_end": 30}]}'
    )
    order = 1 if gpu_stage == "first" else -1
    head_flags, worker_flags = [(), ("--gpu-layers", 0)][::order]
    flags = ("--model", smol, "--split-topology-lock", lock, *PLAIN, *head_flags)
    head = lab.node("a", *flags, env=JSON_LOG)
    worker = lab.node("b", "--join", head.token(), *worker_flags, env=JSON_LOG)
    assert complete(head.wait())["choices"][0]["text"] == whole[1]

    gpu, cpu = [head, worker][::order]
    assert 0.3 < on_gpus(gpu, "weight_bytes") / on_gpus(whole[0], "weight_bytes") < 0.7
    assert on_gpus(gpu, "cache_bytes") == pytest.approx(
        on_gpus(whole[0], "cache_bytes") / 2, rel=0.01
    )
    assert on_gpus(cpu, "weight_bytes") == 0


def test_drafts_do_not_change_the_answer(whole, smol, lab):
    fixed = ("--speculative-verify-window-min-tokens", 3)
    answer = complete(lab.serve(smol, *SMALL, "--speculative-strategy", "suffix", *fixed))
    assert answer["choices"][0]["text"] == whole[1]
    assert answer["timings"]["draft_n_accepted"] > 0
