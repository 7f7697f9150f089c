import json
import math
from contextlib import asynccontextmanager

import openai
import pytest
from msgspec.structs import replace

from harness.parrot import READ
from stagemesh import Finished, Sampling

pytestmark = pytest.mark.anyio

ASK = {"model": "parrot", "messages": [{"role": "user", "content": "Hello"}]}
UNIQUE = {"schema": {"type": "array", "uniqueItems": True}}
TOOLS = [
    {"type": "function", "function": {"name": "read", "parameters": READ}},
    {"type": "function", "function": {"name": "other"}},
]


async def test_reasoning_text_and_calls_are_the_same_streamed_and_whole(client):
    whole = await client.chat.completions.create(**ASK, tools=TOOLS)
    chunks = await client.chat.completions.create(**ASK, tools=TOOLS, stream=True)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    async for chunk in chunks:
        state.handle_chunk(chunk)
    for (choice,) in (whole.choices, state.get_final_completion().choices):
        message = choice.message
        assert (message.reasoning_content.strip(), message.content.strip()) == ("Hm.", "Sure.")
        paths = [json.loads(call.function.arguments)["path"] for call in message.tool_calls]
        assert (paths, choice.finish_reason) == (["a.py", "b.py"], "tool_calls")


async def test_an_answer_goes_back_as_history(client, parrot):
    message = (await client.chat.completions.create(**ASK, tools=TOOLS)).choices[0].message
    parts = [{"type": "text", "text": "print(1)"}]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts}
    history = [*ASK["messages"], message.model_dump(), result]
    await client.chat.completions.create(model="parrot", messages=history, tools=TOOLS)
    assert '"arguments": {"path": "b.py"}' in parrot.prompt()
    assert "<tool_response>\nprint(1)\n" in parrot.prompt()


async def test_a_call_cut_off_by_the_limit_ends_with_length(client):
    (choice,) = (await client.chat.completions.create(**ASK, tools=TOOLS, max_tokens=32)).choices
    assert choice.finish_reason == "length"
    assert '{"path": "a.py"}'.startswith(choice.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "read"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}},
    ],
)
async def test_tool_choice_narrows_the_grammar(client, parrot, choice):
    await client.chat.completions.create(**ASK, tools=TOOLS, tool_choice=choice)
    constraint = json.loads(parrot.jobs[0].constraint)
    assert not constraint["words"]
    assert '"r" "e" "a" "d"' in constraint["grammars"][0]
    assert '"o" "t" "h" "e" "r"' not in constraint["grammars"][0]


async def test_the_deprecated_functions_get_a_function_call(client, parrot):
    parrot.says = parrot.says.rpartition("\n<tool_call>")[0]
    answer = await client.chat.completions.create(**ASK, functions=[TOOLS[0]["function"]])
    (choice,) = answer.choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "read")


async def test_sampling_settings_reach_the_job_and_each_choice_has_its_own_seed(client, parrot):
    usual = {"temperature": 0.5, "top_p": 0.9, "frequency_penalty": 1, "presence_penalty": -1}
    extra = {"top_k": 5, "min_p": 0.1, "repeat_penalty": 1.1}
    answer = await client.chat.completions.create(
        **ASK,
        **usual,
        n=2,
        seed=7,
        max_completion_tokens=4,
        logit_bias={"5": -100, "6": False},
        extra_body=extra,
    )
    assert {job.sampling for job in parrot.jobs} == {
        Sampling(**usual, **extra, seed=seed, logit_bias=((5, -100), (6, -math.inf)))
        for seed in (7, 8)
    }
    assert [choice.index for choice in answer.choices] == [0, 1]
    assert answer.usage.prompt_tokens == len(parrot.jobs[0].prompt)
    assert answer.usage.completion_tokens == 8


async def test_nulls_empty_lists_and_unknown_fields_change_nothing(http, parrot):
    nulls = dict.fromkeys(
        openai.types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    )
    empties = {
        "tools": [],
        "stop": [],
        "functions": [],
        "logit_bias": {},
        "modalities": [],
        "new": 1,
    }
    message = {**ASK["messages"][0], "name": None, "tool_calls": [], "cache_control": {}}
    for more in ({}, nulls, empties):
        body = more | {"messages": [message], "seed": 1}
        (await http.post("/v1/chat/completions", json=body)).raise_for_status()
    assert len({(tuple(job.prompt), job.sampling, job.constraint) for job in parrot.jobs}) == 1


@pytest.mark.parametrize("arguments", ['{"path": "a.p', "[]", '{"path": "\\ud83d"}'])
async def test_a_broken_call_in_the_history_is_shown_as_such(client, parrot, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": arguments}}
    broken = {"role": "assistant", "tool_calls": [call]}
    history = [*ASK["messages"], broken, *ASK["messages"]]
    await client.chat.completions.create(model="parrot", messages=history, tools=TOOLS)
    assert json.dumps({"invalid_arguments": arguments}) in parrot.prompt()


@pytest.mark.parametrize("window", [1, 3, 100])
async def test_a_stop_string_ends_only_the_content(client, parrot, window):
    parrot.window = window
    ask = {**ASK, "tools": TOOLS, "stop": ["Hm", "a.py", ". And"]}
    (choice,) = (await client.chat.completions.create(**ask)).choices
    paths = [json.loads(call.function.arguments)["path"] for call in choice.message.tool_calls]
    assert (choice.message.content.strip(), paths) == ("Sure.", ["a.py", "b.py"])

    parrot.says = "<think>\nSay Hm.\n</think>\n\nWell: Hm, and so on."
    answer = await client.chat.completions.create(**ask)
    message = answer.choices[0].message
    assert (message.reasoning_content.strip(), message.content) == ("Say Hm.", "Well: ")
    said = await parrot.tokenizer.encode(parrot.says.partition(",")[0])
    assert answer.usage.completion_tokens == len(said)


async def test_a_prediction_reaches_the_mesh_and_its_counts_come_back(client, parrot, monkeypatch):
    asked, call = [], parrot.call

    @asynccontextmanager
    async def counting(request, caller):
        asked.append(request.prediction)
        counts = {"accepted_prediction_tokens": 3, "rejected_prediction_tokens": 1}
        async with call(request, caller) as events:
            yield (replace(e, **counts) if isinstance(e, Finished) else e async for e in events)

    monkeypatch.setattr(parrot, "call", counting)
    parts = [{"type": "text", "text": "a = "}, {"type": "text", "text": "1"}]
    prediction = {"type": "content", "content": parts}
    answer = await client.chat.completions.create(**ASK, n=2, prediction=prediction)
    details = answer.usage.completion_tokens_details
    assert asked == ["a = 1"] * 2
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (6, 2)


async def test_a_custom_tool_is_called_with_free_text(client, http, parrot):
    parrot.says = (
        '<tool_call>\n{"name": "sh", "arguments": {"input": "ls \\"a b\\""}}\n</tool_call>'
    )
    tools = [{"type": "custom", "custom": {"name": "sh"}}]
    message = (await client.chat.completions.create(**ASK, tools=tools)).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "sh", 'ls "a b"')

    history = [*ASK["messages"], message.model_dump(), {"role": "tool", "content": "a b"}]
    body = {"messages": history, "tools": tools, "stream": True}
    *events, _, _ = (await http.post("/v1/chat/completions", json=body)).text.split("\n\n")
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    parts = [call["custom"]["input"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(parts) == 'ls "a b"'
    assert parrot.says in parrot.prompt()


@pytest.mark.parametrize("between", [[], [{"role": "assistant", "content": "I cannot see it."}]])
async def test_an_image_in_an_earlier_turn_is_said_to_be_left_out(client, parrot, between):
    image = saying([{"type": "image_url", "image_url": {"url": "data:,"}}])["messages"]
    await client.chat.completions.create(
        model="parrot", messages=[*image, *between, *ASK["messages"]]
    )
    assert "[The image here was left out" in parrot.prompt()


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDE00a", "\ufffda"),
        (r"\ud83d\ud83d\ude00\ude00", "\ufffd😀\ufffd"),
        (r"\\ud83d\ude00", "\\ud83d\ufffd"),
        (r"\\\ud83d\n", "\\\ufffd\n"),
    ],
)
async def test_half_an_emoji_is_a_replacement_character(http, parrot, written, read):
    body = f'{{"messages": [{{"role": "user", "content": "<{written}>"}}]}}'
    (await http.post("/v1/chat/completions", content=body)).raise_for_status()
    assert f"<{read}>" in parrot.prompt()


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (saying([{"type": "image_url", "image_url": {"url": ""}}]), "messages[0].content[0]"),
        (saying(None), "messages[0].content"),
        (saying(7), "messages[0].content"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"mirostat": 2}, "mirostat"),
        ({"tools": [TOOLS[0], {"type": "custom", "custom": {"name": "read"}}]}, "tools[1]"),
        ({"prediction": {"content": [{"type": "image_url"}]}}, "prediction.content[0]"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}}, "tool_choice"),
        (
            {"response_format": {"type": "json_schema", "json_schema": UNIQUE | {"strict": True}}},
            "response_format",
        ),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 1000}, "n"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400_that_names_it(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        await client.chat.completions.create(**ASK, stream=True, extra_body=fields)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")


async def test_a_failure_in_mid_stream_is_raised_by_the_sdk(client, parrot):
    parrot.fails_after = 3
    with pytest.raises(openai.APIError, match="A stage was lost"):
        async for _ in await client.chat.completions.create(**ASK, stream=True):
            pass
