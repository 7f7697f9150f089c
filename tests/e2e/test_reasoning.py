"""A real model whose template opens a block of reasoning, which it would never close."""

import json

import httpx

from e2e.test_rewinding import FIXED_COSTS
from harness import upstream
from harness.lab import install_plugin

ASKED = [{"role": "user", "content": "Repeat five times: one two three four five six seven."}]
USUAL = {"messages": ASKED, "temperature": 0.7, "seed": 3}


def parts(answer):
    message = answer["choices"][0]["message"]
    return message.get("reasoning_content", ""), message["content"]


def test_a_budget_gives_one_text_on_every_api_and_through_drafts_and_a_failover(
    lab, smol, tmp_path
):
    flags = "--chat-template-file", upstream.template("Qwen3.5-4B"), "--ctx-size", 256
    plain = lab.serve(smol, *flags, "--speculative-strategy", "disabled", "--reasoning-budget", 3)

    def post(path, node=plain, **fields):
        return node.http("POST", path, json=USUAL | fields).raise_for_status().json()

    def chat(node=plain, **fields):
        return post("/v1/chat/completions", node, **fields)

    answer = chat(max_tokens=16, thinking_budget_tokens=5, logprobs=True)
    thought, text = parts(answer)
    tokens = [each["token"] for each in answer["choices"][0]["logprobs"]["content"]]
    assert (thought, bool(text.strip())) == ("".join(tokens[:5]).lstrip(), True)
    assert parts(chat(max_tokens=16, reasoning_budget_tokens=0))[0] == ""
    the_nodes, _ = parts(chat(max_tokens=4, reasoning_budget_tokens=-1))
    assert the_nodes.strip() == "".join(tokens[:3]).strip()
    items = post("/v1/responses", input=ASKED, max_output_tokens=16, reasoning_budget_tokens=5)
    assert [item["content"][0]["text"] for item in items["output"]] == [thought, text]
    counted = items["usage"]["output_tokens_details"]["reasoning_tokens"]
    assert counted == len(post("/tokenize", content=thought)["tokens"])
    options = {"temperature": 0.7, "seed": 3, "num_predict": 16, "thinking_budget_tokens": 5}
    message = post("/api/chat", options=options, stream=False)["message"]
    assert (message["thinking"], message["content"]) == (thought, text)
    thinking = {"type": "enabled", "budget_tokens": 5}  # this API has no seed
    blocks = post("/v1/messages", max_tokens=16, thinking=thinking, temperature=0)["content"]
    greedy = parts(chat(max_tokens=16, thinking_budget_tokens=5, temperature=0))
    assert (blocks[0]["thinking"], blocks[1]["text"]) == greedy

    long = {"max_tokens": 56, "thinking_budget_tokens": 40, "ignore_eos": True}
    right = parts(chat(**long))
    assert all(right)
    install_plugin(tmp_path, "fixed_costs", FIXED_COSTS, "fixed_costs = fixed_costs")
    head, worker = lab.split(smol, *flags, env={"PYTHONPATH": str(tmp_path)})
    # A draft that reasons on past the budget.
    endless = parts(chat(**long | {"thinking_budget_tokens": 99}))[0]
    drafted = chat(head, **long, prediction={"content": endless})
    assert (parts(drafted), drafted["timings"]["draft_n_accepted"] > 0) == (right, True)

    body = USUAL | long | {"stream": True, "cache_prompt": False}
    url = f"{head.url}/v1/chat/completions"
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=300) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line[:7] == "data: {")
        deltas = (event["choices"][0]["delta"] for event in events)
        seen = [next(deltas), next(deltas)]
        worker.kill()
        worker.start("--join", head.token())
        seen += deltas
    fields = "reasoning_content", "content"
    assert tuple("".join(delta.get(field, "") for delta in seen) for field in fields) == right
    assert head.status()["models"][0]["counters"]["failovers"] == 1
