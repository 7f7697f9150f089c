"""The official SDKs, against a real model in two stages with drafts on."""

import json
import math
from contextlib import ExitStack
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from harness.lab import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of /v1/completions

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
}
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
WORDS = "one two three four five six seven eight nine ten eleven twelve"


@pytest.fixture(scope="module")
def client(split):
    with openai.OpenAI(base_url=f"{split.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def chat(client):
    def create(*texts, **fields):
        """The texts are the user's and the assistant's, in turn."""
        messages = [
            {"role": ("user", "assistant")[index % 2], "content": text}
            for index, text in enumerate(texts or ["Hello"])
        ]
        usual = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 80}
        return client.chat.completions.create(**usual | fields)

    return create


def held_to(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


def texts_of(chunks):
    return [text for chunk in chunks if (text := chunk.choices[0].delta.content)]


def tokens_of(node, text):
    return node.http("POST", "/tokenize", json={"content": text}).json()["tokens"]


def test_two_calls_in_one_streamed_answer(chat):
    both = json.dumps([{"name": "weather", "arguments": {"city": c}} for c in ("Paris", "Rome")])
    question = "Weather in Paris and Rome?"
    chunks = list(
        chat(question, both, question, tools=WEATHER, tool_choice="required", stream=True)
    )
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert {part.index for part in parts} == {0, 1}
    for index, city in enumerate(("Paris", "Rome")):
        first, *rest = (part for part in parts if part.index == index)
        assert (first.type, first.function.name) == ("function", "weather")
        assert not any(part.id or part.type or part.function.name for part in rest)
        arguments = "".join(part.function.arguments for part in (first, *rest))
        assert json.loads(arguments) == {"city": city}
    assert len({part.id for part in parts} - {None}) == 2
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_a_forced_calls_arguments_are_a_string_of_json(chat):
    forced = {"type": "function", "function": {"name": "weather"}}
    (call,) = (
        chat("Weather in Rome?", tools=WEATHER, tool_choice=forced).choices[0].message.tool_calls
    )
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")


def test_broken_arguments_in_the_history_are_answered(chat):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"path": "a.py'}}
    history = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "?"},
    ]
    assert chat(messages=history, max_tokens=2).choices[0].message.content


def test_only_include_usage_brings_a_chunk_with_no_choices(chat):
    assert all(chunk.choices for chunk in chat(stream=True, max_tokens=3))
    *chunks, last = chat(stream=True, max_tokens=3, stream_options={"include_usage": True})
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens, last.timings["predicted_n"]) == ([], 3, 3)


def test_a_schema_that_cannot_be_compiled_is_a_400_before_any_token(chat):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(stream=True, **held_to({"$ref": "#/$defs/missing"}))
    assert refused.value.param == "response_format"


def test_an_answer_fits_its_schema(client):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        capital: bool

    messages = [{"role": "user", "content": "Describe Paris."}]
    answer = client.chat.completions.parse(
        model="smol", messages=messages, response_format=Place, seed=1, max_tokens=80
    )
    assert isinstance(answer.choices[0].message.parsed, Place)


def test_a_dead_end_fails_its_own_request_and_no_stage(chat, split):
    (seven,), formed = tokens_of(split, "7"), split.log().count("stage loaded")
    with pytest.raises(openai.InternalServerError, match="no token that is not banned"):
        chat(logit_bias={seven: False}, max_tokens=40, **held_to({"enum": [7]}))
    nul = chat(**held_to({"type": "string", "pattern": "^\\u0000$"})).choices[0].message.content
    assert json.loads(nul) == "\0"
    assert split.log().count("stage loaded") == formed > 0


def test_bounds_on_numbers_hold_against_a_model_that_wants_otherwise(chat):
    share = {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25}
    schema = {"type": "array", "items": share, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    answer = chat("Say [500, 700].", **held_to(schema)).choices[0].message.content
    assert [0 <= each <= 1 for each in json.loads(answer)] == [True, True]


def test_characters_split_across_tokens_come_whole(chat):
    text = "🙂日本語🦀"
    chunks = list(chat(stream=True, logprobs=True, **held_to({"const": text})))
    assert "".join(texts_of(chunks)) == f'"{text}"'
    scores = [each for chunk in chunks[1:-1] for each in chunk.choices[0].logprobs.content]
    assert any(each.token.startswith("\\x") for each in scores)


def test_a_stop_string_of_two_tokens_is_held_back(chat, split):
    (e,), (nd,) = tokens_of(split, "E"), tokens_of(split, "ND")
    (quote,) = tokens_of(split, '"')
    steered = {"logit_bias": {quote: 100, e: 100, nd: 100}, "stop": ["END"], "stream": True}

    def answer(value, **fields):
        *chunks, last = chat(**held_to({"const": value}), **steered, **fields)
        return "".join(texts_of(chunks)), last.choices[0].finish_reason, last.timings["predicted_n"]

    assert answer("END") == ('"', "stop", 3)
    assert answer("END", max_tokens=2) == ('"E', "length", 2)
    assert answer("E")[0] == '"E"'


@pytest.mark.parametrize("last", ["seven", "eight", "nine"])
def test_a_stop_string_or_the_limit_inside_a_draft_ends_text_and_usage_there(client, last):
    count = WORDS.split().index(last)
    ask = {"model": "smol", "prompt": f" {WORDS}" * 3 + " one", "temperature": 0}
    stopped = client.completions.create(**ask, stop=f" {last}")
    limited = client.completions.create(**ask, max_tokens=count)
    assert stopped.choices[0].text == WORDS[3 : WORDS.index(f" {last}")]
    assert limited.choices[0].text == f"{stopped.choices[0].text} {last}"
    for answer in (stopped, limited):
        assert answer.usage.completion_tokens == count
        assert 0 < answer.timings["draft_n_accepted"] <= count


def test_an_end_token_inside_a_draft_ends_text_and_usage_there(chat, split):
    answer = chat("Count.", WORDS, "Count.", WORDS, "Count.")
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (WORDS, "stop")
    assert answer.usage.completion_tokens == len(tokens_of(split, WORDS)) + 1
    assert answer.timings["draft_n_accepted"] > 0


def test_a_prompt_longer_than_the_context_is_a_400_with_both_numbers(chat):
    with pytest.raises(openai.BadRequestError, match=r"2048 .* 3030 ") as refused:
        chat(" a" * 3000, stream=True)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(("words", "chunks"), [(1800, 1), (1, 3)], ids=["prefill", "decode"])
def test_hanging_up_stops_the_work(chat, split, words, chunks):
    def idle():
        (model,) = split.status()["models"]
        return model["active_requests"] == 0 and model["counters"]

    before, stages = until(idle), split.lab.nodes[1].process.children()
    unending = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with ExitStack() as stopped:

        def stop_the_ring():
            """The answer cannot end by itself now, however long the hang-up takes to arrive."""
            for stage in stages:
                stage.suspend()
                stopped.callback(stage.resume)

        if words > 1:
            stop_the_ring()
        with chat(" b" * words, stream=True, **unending) as stream:
            for _ in range(chunks):
                next(stream)
            stop_the_ring()
        ended = until(idle)
    assert ended["generated_tokens"] - before["generated_tokens"] < (1 if words > 1 else 2000)
    assert chat(max_tokens=1).usage.completion_tokens == 1
    after = until(idle)
    assert after["generated_tokens"] == ended["generated_tokens"] + 1
    assert after["failovers"] == before["failovers"]


def test_choices_follow_their_seeds(chat):
    def texts(**fields):
        choices = chat("Name a colour.", temperature=2, max_tokens=6, **fields).choices
        return [choice.message.content for choice in choices]

    first, second, third = texts(n=3, seed=1)
    assert len({first, second, third}) == 3
    assert texts(seed=2) == [second]


def test_logprobs_spell_the_answer_and_rank_the_greedy_token_first(chat):
    (choice,) = chat(logprobs=True, top_logprobs=3, max_tokens=4).choices
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
    for each in choice.logprobs.content:
        assert (len(each.top_logprobs), each.top_logprobs[0].token) == (3, each.token)
        assert 0 < sum(math.exp(top.logprob) for top in each.top_logprobs) <= 1.001


def test_like_texts_have_the_nearest_embeddings(client):
    texts = ["The cat sat on the mat.", "A cat lay on the rug.", "def f(x): return x + 1"]
    cat, like, unlike = (
        e.embedding for e in client.embeddings.create(model="smol", input=texts).data
    )
    assert math.hypot(*cat) == pytest.approx(1, abs=1e-4)
    assert math.dist(cat, like) < math.dist(cat, unlike)


def test_a_response_streams_a_forced_call(client):
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    forced = {"type": "function", "name": "weather"}
    with client.responses.stream(
        model="smol", input="Weather in Rome?", tools=tools, tool_choice=forced, temperature=0
    ) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments)["city"] in ("Paris", "Rome")


def test_a_message_streams_a_forced_call(split):
    with (
        anthropic.Anthropic(base_url=split.url, api_key="none", max_retries=0) as client,
        client.messages.stream(
            model="smol",
            max_tokens=200,
            messages=[{"role": "user", "content": "Weather in Rome?"}],
            tools=[{"name": "weather", "input_schema": CITY}],
            tool_choice={"type": "tool", "name": "weather"},
        ) as stream,
    ):
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    assert message.content[0].input["city"] in ("Paris", "Rome")


def test_mesh_chat_prints_the_answer_alone_on_standard_output(mesh, split):
    ended = mesh("chat", "Hello", "--url", split.url, "--temperature", 0, "--max-tokens", 5)
    assert ended.out == split.chat("Hello", max_tokens=5)["choices"][0]["message"]["content"] + "\n"
    assert ended.err.startswith("5 tokens")
    refused = mesh("chat", "Hello", "--url", split.url, "--model", "absent")
    assert (refused.code, refused.out) == (2, "")
    assert "absent" in refused.err
