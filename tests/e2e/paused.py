"""Real answers that are paused again and again say what they do alone: `.ci/long turns`."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from harness import tiny_models, tiny_projectors, upstream
from harness.tiny_models import FIRST_WORD, WORDS

WARM = {"temperature": 1, "seed": 1, "presence_penalty": 0.3, "repeat_penalty": 1.1}
WARM |= {"dry_multiplier": 0.8, "xtc_probability": 0.3, "typical_p": 0.95, "dynatemp_range": 0.2}
CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"


def serve(lab, model, split, *flags):
    (keys := lab.folder.with_name("keys")).write_text("first\n" + "\n".join(map(str, range(50))))
    (admin := lab.folder.with_name("admin")).write_text("operator")
    flags += "--parallel", 1, "--exact", "--api-key-file", keys, "--admin-key-file", admin
    return lab.split(model, *flags)[0] if split else lab.serve(model, *flags)


def send(node, key, method, path, body=None):
    headers = {"authorization": f"Bearer {key}"}
    return node.http(method, path, json=body, headers=headers).raise_for_status().json()


def counted(node, name):
    return send(node, "operator", "GET", "/api/status")["models"][0]["counters"][name]


def interrupted(node, path, body):
    """Its choice, once that is known to be the same with and without others cutting in."""
    (alone,) = send(node, "operator", "POST", path, body)["choices"]
    for _ in range(10):  # a tiny model may have ended its answer within one turn
        before = counted(node, "pauses")
        with ThreadPoolExecutor() as threads:
            asked, others = threads.submit(send, node, "first", "POST", path, body), count()
            while not asked.done():
                send(node, next(others) % 50, "POST", PLAIN, {"prompt": [1] * 20, "max_tokens": 1})
        assert (asked.result()["choices"], counted(node, "failovers")) == ([alone], 0)
        if counted(node, "pauses") - before >= 3:
            return alone
    pytest.fail("No answer was paused three times.")


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("make", [tiny_models.sliding, tiny_models.hybrid_with_mtp])
def test_caches_that_cannot_go_back(lab, tmp_path, make, split):
    node = serve(lab, make(tmp_path / "tiny.gguf"), split)
    prompt = [1, *(FIRST_WORD + n * n % WORDS for n in range(300))]
    body = WARM | {"prompt": prompt, "max_tokens": 600, "ignore_eos": True}
    assert len(set(interrupted(node, PLAIN, body)["text"].split())) > 10


@pytest.mark.parametrize("kind", tiny_projectors.KINDS)
def test_images(lab, tmp_path, kind):
    node = serve(lab, tiny_projectors.KINDS[kind](tmp_path)[0], False)
    body = {"messages": [{"role": "user", "content": tiny_projectors.ASKED}], "logprobs": True}
    interrupted(node, CHAT, WARM | body | {"max_tokens": 500, "ignore_eos": True})


@pytest.mark.parametrize("flags", [(), ("--no-prefix-cache",)])
def test_a_reasoning_budget_and_then_a_grammar(lab, smol, flags):
    template = "--chat-template-file", upstream.template("Qwen3.5-4B")
    node = serve(lab, smol, False, *template, "--ctx-size", 512, *flags)
    numbers = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 12, "maxItems": 12}
    schema = {"name": "numbers", "schema": numbers}
    body = {"messages": [{"role": "user", "content": "Tell a long story, and then list numbers."}]}
    body |= {"response_format": {"type": "json_schema", "json_schema": schema}, "logprobs": True}
    choice = interrupted(node, CHAT, WARM | body | {"thinking_budget_tokens": 30})
    assert choice["message"]["reasoning_content"]
    assert len(json.loads(choice["message"]["content"])) == 12
