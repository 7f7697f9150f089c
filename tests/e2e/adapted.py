"""Adapters through the API, on two real nodes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import tiny_models
from harness.tiny_adapters import adapter, upstream_logits
from harness.tiny_models import FIRST_WORD, WORDS

PROMPT = [1, *(FIRST_WORD + n * n % WORDS for n in range(30))]


def test_a_models_adapters_and_a_later_presets_answer_at_once_as_llama_cpp_would(
    lab, tmp_path, mesh
):
    model = tiny_models.experts(tmp_path / "tiny.gguf")
    one, two, three = (adapter(tmp_path / f"{n}.gguf", model, n) for n in (1, 2, 3))
    head, worker = lab.split(model, "--lora", one, "--lora-scaled", f"{two}:0", "--parallel", 4)

    def complete(fields):
        body = {"prompt": PROMPT, "seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 1}
        reply = worker.http("POST", "/v1/completions", json=body | fields)
        assert reply.is_success, reply.text
        return reply.json()["choices"][0]["logprobs"]

    before = complete({})
    create = "models", "create", "tuned", "--from", "tiny", "--url", head.url, "--lora"
    refused = mesh(*create, model)
    assert refused.code == 2
    assert "a whole model, and no adapter" in refused.err
    assert mesh(*create, f"{three}:2").code == 0
    listed = worker.http("GET", "/lora-adapters", params={"model": "tuned"}).json()
    expected = [(0, "1.gguf", 1), (1, "2.gguf", 0), (2, "3.gguf", 2)]
    assert [(each["id"], each["path"], each["scale"]) for each in listed] == expected

    cases = [
        ({"lora": []}, [(one, 1)]),
        ({"lora": [{"id": 1, "scale": 1.5}]}, [(two, 1.5)]),
        ({"lora": [{"id": 0, "scale": 0}]}, []),
        ({"model": "tuned"}, [(one, 1), (three, 2)]),
    ]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(complete, (fields for fields, _ in cases)))
    assert together[0] == before
    for (fields, files), answer in zip(cases, together, strict=True):
        assert answer == complete(fields | {"cache_prompt": False})
        logits = upstream_logits(model, files, PROMPT)
        best = logits.max() - np.logaddexp.reduce(logits)
        assert max(answer["top_logprobs"][0].values()) == pytest.approx(best, rel=0.01)

    for lora in [{"id": 2, "scale": 1}], [{"path": str(three), "scale": 1}]:
        error = head.http("POST", "/completion", json={"prompt": PROMPT, "lora": lora})
        assert (error.status_code, error.json()["error"]["param"]) == (400, "lora")
    assert head.http("POST", "/lora-adapters", json=[]).status_code == 400
    (status,) = head.status()["models"]
    assert (len(status["stages"]), status["counters"]["failovers"]) == (2, 0)
