"""Good requests with parts replaced at random, against a real model in two stages."""

import copy
import json
import os

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

EXAMPLES = int(os.environ.get("STAGEMESH_TEST_EXAMPLES", 40))
SHORT = {"max_tokens": 2, "max_output_tokens": 2}
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^a+$", "maxLength": 3},
        "b": {"type": "array", "items": {"type": "integer", "minimum": 0}},
    },
    "required": ["a"],
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
SAMPLING = {"model": "smol", "stream": True, "temperature": 1, "top_p": 0.9, "top_k": 5}
TEXT = [{"type": "text", "text": "a"}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
GOOD = [
    (
        "/v1/chat/completions",
        {
            **SAMPLING,
            "messages": [
                {"role": "system", "content": TEXT},
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "1", "content": "a"},
            ],
            "tools": [{"type": "function", "function": FUNCTION}],
            "tool_choice": "required",
            "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"},
        },
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [{"role": "system", "content": "a"}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "logprobs": True,
            "top_logprobs": 2,
        },
    ),
    (
        "/v1/completions",
        {**SAMPLING, "prompt": [[1, 2]], "stop": ["a"], "seed": 1, "logit_bias": {"1": 1}, "n": 1}
        | {"min_p": 0.1, "repeat_penalty": 1.1, "frequency_penalty": 1, "logprobs": 1},
    ),
    (
        "/v1/responses",
        {
            "instructions": "a",
            "input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}],
            "tools": [{"type": "function", **FUNCTION}],
            "text": {"format": {"type": "text"}},
        },
    ),
    (
        "/v1/messages",
        {
            **SAMPLING,
            "system": TEXT,
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "content": TEXT}]},
            ],
            "tools": [{"name": "f", "input_schema": SCHEMA}],
        },
    ),
    (
        "/v1/embeddings",
        {"model": "smol", "input": ["a", [1]], "encoding_format": "float", "model_token_ids": True},
    ),
    ("/tokenize", {"content": "a", "with_pieces": True}),
    ("/detokenize", {"tokens": [1, 2]}),
]
AWKWARD = [
    -1,
    0,
    2**31,
    2**63,
    -(2**64),
    1e-45,
    1e308,
    "\0",
    "\ud83d",
    "<|im_end|>",
    "#",
    "^(",
    "\x06",
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=4) | st.sampled_from(AWKWARD),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "$ref", "enum", "text", ""]), inner, max_size=2)
    ),
    max_leaves=3,
)


def places_in(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize(("path", "good"), GOOD, ids=[path for path, _ in GOOD])
def test_no_bad_request_gives_a_500_or_harms_the_next(split, path, good):
    before = split.chat("Hello", max_tokens=4)["choices"]
    generation = split.status()["models"][0]["generation"]

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=EXAMPLES,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def send_one(data):
        body = copy.deepcopy(good)
        for _ in range(data.draw(st.integers(1, 2))):
            places = list(places_in(body))
            holder, key = places[data.draw(st.integers(0, len(places) - 1))]
            holder[key] = data.draw(VALUES)
        response = client.post(path, content=json.dumps(body | SHORT))
        assert response.status_code < 500, response.text
        assert ('"error":{' in response.text) == response.is_error, response.text

    with httpx.Client(base_url=split.url, trust_env=False, timeout=300) as client:
        client.post(path, json=good | SHORT).raise_for_status()
        send_one()
    assert split.chat("Hello", max_tokens=4)["choices"] == before
    assert split.status()["models"][0]["generation"] == generation
