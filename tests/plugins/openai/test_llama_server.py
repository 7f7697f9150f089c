"""/completion, /props and /apply-template, as SillyTavern and scripts call them."""

import json

import pytest
from msgspec.structs import replace

from harness import upstream
from harness.parrot import READ
from stagemesh import Sampling

pytestmark = pytest.mark.anyio

SAID = "One, two and three."
ORDER = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature"
TAVERN = {
    "prompt": "Count:",
    **dict.fromkeys(("max_new_tokens", "max_tokens", "n_predict", "num_predict"), 50),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "rep_pen"), 1.1),
    **dict.fromkeys(("min_tokens", "min_keep", "mirostat", "top_n_sigma", "repeat_last_n"), 0),
    **dict.fromkeys(("typical_p", "typical", "tfs", "n"), 1),
    **dict.fromkeys(("stop", "stopping_strings"), (" three", "\nUser:")),
    "temperature": 0.7,
    "top_k": -1,
    "seed": 7,
    "logprobs": 10,
    "n_probs": 10,
    "dry_multiplier": 0.8,
    "dry_base": 1.75,
    "dry_penalty_last_n": 512,
    "samplers": [*ORDER.split(), "adaptive_p"],
    "adaptive_target": -0.01,
    "logit_bias": [[5, False]],
    "grammar": "",
    "cache_prompt": True,
    "ignore_eos": False,
    "api_type": "llamacpp",
    "banned_strings": [],
    "custom_token_bans": "5",
}


@pytest.fixture(autouse=True)
def counting(parrot):
    parrot.says = SAID


async def streamed(http, body):
    stream = (await http.post("/completion", json=body | {"stream": True})).raise_for_status().text
    return [json.loads(event.removeprefix("data: ")) for event in stream.split("\n\n")[:-1]]


async def test_sillytavern_gets_a_chunk_for_each_token_with_its_probabilities(http, parrot):
    *chunks, last = await streamed(http, TAVERN)
    scores = [each["completion_probabilities"] for each in chunks]
    assert [each["content"] for each in chunks] == ["One", ",", " two", " and"]
    assert [own["token"] for (own,) in scores] == ["One", ",", " two", " and"]
    assert {len(own["top_logprobs"]) for (own,) in scores} == {10}
    assert (last["stop"], last["content"], last["stopping_word"]) == (True, "", " three")
    assert replace(parrot.jobs[0].sampling, logit_bias=()) == Sampling(
        temperature=0.7,
        repeat_penalty=1.1,
        repeat_last_n=0,
        order="edskypmxt",
        dry_multiplier=0.8,
        dry_penalty_last_n=512,
        seed=7,
        logprobs=10,
    )
    whole = (await http.post("/completion", json=TAVERN)).json()
    assert whole["completion_probabilities"] == [own for (own,) in scores]
    assert (whole["content"], whole["stop_type"]) == ("One, two and", "word")
    assert whole["generation_settings"]["samplers"] == ORDER.split()


async def test_several_prompts_and_choices_come_back_as_a_list(http, parrot):
    body = {"prompt": ["a", [7, 8]], "n_cmpl": 2, "return_tokens": True}
    results = (await http.post("/completions", json=body)).json()
    assert [(each["index"], each["tokens_evaluated"]) for each in results] == [
        *enumerate((1, 1, 2, 2))
    ]
    assert results[3]["tokens"] == await parrot.tokenizer.encode(SAID)
    assert "completion_probabilities" not in results[3]
    assert sorted(each["index"] for each in await streamed(http, body) if each["stop"]) == [
        0,
        1,
        2,
        3,
    ]
    refused = await http.post("/completion", json={"prompt": ["a", [10**6]], "stream": True})
    assert refused.status_code == 400


async def test_a_limit_of_no_tokens_only_reads_the_prompt(http, parrot):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 0}
    ours = (await http.post("/completion", json={"prompt": "a", "n_predict": 0})).json()
    assert (ours["content"], ours["tokens_predicted"], ours["stop_type"]) == ("", 0, "limit")
    (choice,) = (await http.post("/chat/completions", json=chat)).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
    message = (await http.post("/v1/messages", json=chat)).json()
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")
    assert message["usage"]["output_tokens"] == 0
    assert [job.max_tokens for job in parrot.jobs] == [1, 1, 1]


async def test_props_has_the_template_the_context_and_the_defaults(http, parrot):
    parrot.settings = replace(parrot.settings, dry_multiplier=0.8)
    props = (await http.get("/props", params={"model": "parrot"})).json()
    # SillyTavern knows a template by its hash.
    assert props["chat_template"] == upstream.template("Qwen-Qwen3-0.6B").read_text("utf-8")
    assert (props["eos_token"], props["model_path"]) == ("<|im_end|>", "parrot")
    usual = props["default_generation_settings"]
    assert (usual["n_ctx"], usual["params"]["dry_multiplier"]) == (parrot.context, 0.8)
    (await http.post("/completion", json=usual["params"] | {"prompt": "a"})).raise_for_status()
    assert (await http.get("/props", params={"model": "other"})).status_code == 404


async def test_an_applied_template_is_the_prompt_of_that_chat(http, parrot):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
    tools = [{"type": "function", "function": {"name": "read", "parameters": READ}}]
    chat = {"messages": messages, "tools": tools, "reasoning_effort": "none"}
    prompt = (await http.post("/apply-template", json=chat)).json()["prompt"]
    await http.post("/completion", json={"prompt": prompt})
    await http.post("/v1/chat/completions", json=chat)
    assert parrot.jobs[0].prompt == parrot.jobs[1].prompt
    shown = [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]
    assert "no place" in (await http.post("/apply-template", json={"messages": shown})).text
