"""Slower trials of bad devices and short memory. Not part of ./test: `.ci/long devices` has it."""

import json
import resource

import psutil
import pytest
from gguf import GGMLQuantizationType as Type

from harness import real_shapes, strict, tiny_models
from plugins.llama.chains import ONE_THREAD
from stagemesh import Hardware
from stagemesh_llama import vetting
from stagemesh_llama.backend import LlamaBackend

KINDS = tiny_models.dense, tiny_models.experts, tiny_models.sliding, tiny_models.hybrid_with_mtp
NARROW = "--speculative-verify-window-max-tokens", 4
"""Or an answer that is given again would take only a few frames."""


def answer(node, tokens=150):
    body = {"prompt": "w1 w2 w3", "max_tokens": tokens, "seed": 1, "ignore_eos": True}
    response = node.http("POST", "/v1/completions", json=body | {"temperature": 1.5})
    assert response.is_success, response.text
    return response.json()["choices"][0]["text"]


@pytest.mark.parametrize("write", KINDS)
def test_a_card_loses_all_that_is_free_and_a_fifth_of_the_rest(lab, tmp_path, write):
    card = strict.Card(tmp_path / "card", 1 << 30)
    node = lab.serve(write(tmp_path / "tiny.gguf"), *NARROW, env=strict.environment(card))
    right = answer(node)
    card.shrink(card.used * 4 // 5, after=10)
    assert answer(node) == right
    assert "has run out" in node.log()
    assert card.used <= card.capacity


def test_a_full_card_loses_a_fifth_and_keeps_some_layers(lab, tmp_path, mesh):
    """A tiny model's buffers are most of its memory, so that one leaves the card altogether."""
    model = real_shapes.reciter(tmp_path / "long.gguf", real_shapes.Shape(6, 512, 512, 8, 64, 1000))
    card = strict.Card(tmp_path / "card", 3000 << 20, context=50 << 20)
    node = lab.serve(model, *NARROW, "--max-memory", "4G", env=strict.environment(card))
    right = answer(node, 60)
    card.shrink(card.capacity * 4 // 5, after=5)
    assert answer(node, 60) == right
    assert "has run out" in node.log()
    assert card.capacity / 2 < card.used <= card.capacity

    flags = "--state-dir", node.state_dir, "--join", node.token(), "--port", 0, "--bind-port", 0
    ended = mesh("doctor", "--report", tmp_path / "report", "--bind-ip", "127.0.0.1", *flags)
    assert ended.code == 0, ended
    report = json.loads(text := (tmp_path / "report").read_text())
    assert report["machines"]["llama"]["cpu_speed"] > 0
    assert 0 < report["models"][0]["plan"]["stages"][0]["nodes"][0]["offload"]["layers"][0] < 6
    assert "has run out" in text
    assert not any(each in text for each in (node.token(), "w1 w2", "127.0.0.1"))


@pytest.mark.parametrize("short", [0, 1], ids=["leader", "follower"])
def test_a_shared_stage_goes_on_when_one_card_runs_out(lab, tmp_path, short):
    cards = [strict.Card(tmp_path / name, 1 << 30) for name in "ab"]
    flags = "--model", tiny_models.experts(tmp_path / "tiny.gguf"), "--split-mode", "tensor"
    nodes = [head := lab.node("a", *flags, *NARROW, env=strict.environment(cards[0]))]
    nodes.append(lab.node("b", "--join", head.token(), env=strict.environment(cards[1])))
    right = answer(head.wait())
    assert head.status()["models"][0]["stages"][0]["nodes"] == ["a", "b"]
    cards[short].shrink(cards[short].used * 4 // 5, after=100)
    assert answer(head) == right
    assert ["has run out" in node.log() for node in nodes] == [n == short for n in range(2)]


def test_a_card_that_was_taken_before_a_load_overrules_gpu_layers(lab, tmp_path):
    card = strict.Card(tmp_path / "card", 1 << 30)
    node = lab.node("a", "--no-default-model", "--gpu-layers", 99, env=strict.environment(card))
    card.shrink(100_000)
    body = {"model": str(tiny_models.dense(tmp_path / "tiny.gguf"))}
    node.http("POST", "/api/models", json=body).raise_for_status()
    assert answer(node.wait())
    assert "--gpu-layers is only an upper limit" in node.log()


def test_under_a_limit_that_the_plan_did_not_know_the_context_is_smaller(lab, tmp_path):
    model = real_shapes.reciter(tmp_path / "long.gguf", real_shapes.Shape(6, 512, 512, 8, 64, 1000))
    node = lab.node("a", "--no-default-model", "--max-memory", "4G")
    for process in (own := psutil.Process(node.process.pid), *own.children()):
        process.rlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    node.http("POST", "/api/models", json={"model": str(model)}).raise_for_status()
    assert answer(node.wait(), 8)
    assert "RAM has run out" in node.log()

    node.kill()
    node.start("--no-default-model", "--max-memory", "4G").wait()
    assert "RAM ran out before this start" in node.log()
    assert node.status()["models"][0]["stages"][0]["memory"] < 1 << 30


def test_a_card_that_is_wrong_for_one_type_is_left_out_for_a_model_that_has_it(lab, tmp_path):
    card = strict.Card(tmp_path / "card", 1 << 30, fault="wrong", only=Type.Q4_0)
    model = tiny_models.quantised(tmp_path / "tiny.gguf")
    node = lab.serve(model, env=strict.environment(card))
    assert "Strict0 (Strict device) is left out: with q4_0 weights" in node.log()
    assert answer(node)
    assert card.used == 0

    flags = "--cache-dir", node.cache_dir, "--port", 0, "--bind-port", 0, "--bind-ip", "127.0.0.1"
    ended = lab.run("doctor", "--report", tmp_path / "report", *flags, env=strict.environment(card))
    report = json.loads((tmp_path / "report").read_text())
    gpu, cpu = sorted((f for f in report["findings"] if f["topic"] == "self-test"), key=str)[::-1]
    assert (ended.returncode, gpu["state"], cpu["state"]) == (1, "problem", "ok")
    assert "left out for a model with q4_0 weights:" in gpu["text"]
    assert report["models"][0]["plan"]["tokens_per_second"] > 0


def test_a_backend_that_aborts_as_it_starts_leaves_the_cpu(lab, tmp_path):
    card = strict.Card(tmp_path / "card", fault="unlisted")
    node = lab.serve(tiny_models.dense(tmp_path / "tiny.gguf"), env=strict.environment(card))
    assert "Every GPU is left out" in node.log()
    assert answer(node)


@pytest.mark.anyio
async def test_a_pass_is_remembered_until_a_self_test_fails(tmp_path):
    card, hardware = strict.Card(tmp_path / "card"), Hardware(threads=1, folder=str(tmp_path))
    with strict.plugged(card):
        assert not (await LlamaBackend().probe(hardware)).left_out
        card.spoil("wrong")
        assert not (await LlamaBackend().probe(hardware)).left_out
        assert (await LlamaBackend().probe(ONE_THREAD)).left_out
        verdicts = await LlamaBackend().self_test(hardware)
        assert {each.device: each.passed for each in verdicts} == {"Strict0": False, "CPU": True}
        assert (await LlamaBackend().probe(hardware)).left_out


@pytest.mark.anyio
async def test_a_card_that_hangs_is_left_out_and_one_that_is_not_named_is_not_touched(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(vetting, "PATIENCE", 15)
    cards = [strict.Card(tmp_path / name, context=1, fault="hang") for name in "ab"]
    with strict.plugged(*cards):
        machine = await LlamaBackend().probe(Hardware(threads=1, devices=("Strict1",)))
    assert "Strict1 (Strict device) is left out: it has not answered" in machine.left_out[0].text
    assert cards[0].peak == 0
