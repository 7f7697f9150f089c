import math

import pytest
from structlog.testing import capture_logs

from harness.parrot import Parrot
from stagemesh import (
    Chat,
    Embed,
    Generate,
    Message,
    RequestError,
    Sampling,
    Tokenize,
    Tool,
    ToolCall,
    counts,
)
from stagemesh.runtime.answering import limits, shape

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

HELLO = (Message("user", "Hello"),)


async def events_of(parrot, request):
    async with parrot.call(request) as events:
        return [event async for event in events]


async def test_timings_follow_the_clock():
    parrot = Parrot("abcdefg", window=2)
    parrot.pause = 0.5
    started, *_, finished = await events_of(parrot, Generate(prompt="12345", id="r"))
    timings = finished.timings
    assert (started.prompt_tokens, timings.prompt_ms, timings.prompt_per_second) == (5, 500, 10)
    assert (timings.predicted_n, timings.predicted_ms, timings.draft_n_accepted) == (8, 1500, 4)
    assert timings.predicted_per_second == 2 / 0.5
    (ended,) = parrot.measured
    assert (ended.request, ended.outcome, ended.seconds) == ("r", "stop", 2)
    assert ended.first_token_seconds == 0.5


async def test_a_request_is_logged_once_with_its_id_and_no_text():
    with capture_logs() as lines:
        await events_of(Parrot("private answer"), Generate(prompt="private question", id="r7"))
    assert [line["request"] for line in lines] == ["r7"]
    assert "private" not in str(lines)


async def test_leaving_cancels_the_job():
    parrot = Parrot()
    async with parrot.call(Generate(prompt="a")) as events:
        await anext(events)
        assert parrot.running == 1
    assert (parrot.running, parrot.measured[0].outcome) == (0, "cancelled")


async def test_a_seed_is_picked_unless_one_is_given():
    parrot = Parrot()
    for seed in (None, None, 7, 2**32, -1):
        await events_of(parrot, Generate(prompt="a", sampling=Sampling(seed=seed)))
    first, second, *given = (job.sampling.seed for job in parrot.jobs)
    assert first != second
    assert given == [7, 2**32, 2**64 - 1]


async def test_the_answer_is_clipped_at_the_end_of_the_context():
    *_, finished = await events_of(Parrot(), Generate(prompt="a" * 4094, max_tokens=100))
    assert (finished.reason, finished.timings.predicted_n) == ("length", 2)


async def test_a_prompt_that_fills_the_context_is_refused_with_both_numbers():
    parrot = Parrot()
    with pytest.raises(RequestError, match=r"4096 .* 5000") as refused:
        await events_of(parrot, Generate(prompt="a" * 5000))
    assert refused.value.code == parrot.measured[0].outcome == "context_length_exceeded"


async def test_a_huge_prompt_is_refused_without_reading_all_of_it():
    parrot = Parrot()
    parrot.tokenizer.prepare = None
    with pytest.raises(RequestError, match="9000000 tokens > 4096 maximum, at an estimate"):
        await events_of(parrot, chat(messages=(Message("user", "a" * 3_000_000),) * 3))


async def test_embeddings_have_unit_length():
    first, second = await events_of(Parrot(), Embed(inputs=("a", (1, 2))))
    assert (first.vector, first.tokens, second.tokens) == ((0.6, 0.8), 1, 2)


def chat(**fields):
    return Generate(prompt=Chat(**{"messages": HELLO} | fields))


def sampled(**fields):
    return Generate(prompt="a", sampling=Sampling(**fields))


def called(arguments):
    return chat(
        messages=(*HELLO, Message("assistant", tool_calls=(ToolCall("1", "f", arguments),)))
    )


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (Generate(prompt=""), "prompt"),
        (Generate(prompt=(1, 257)), "prompt"),
        (Tokenize(prompt=(-1,)), "prompt"),
        (Embed(inputs=("a", "")), "input"),
        (Embed(inputs=("a",) * (counts.MAX_INPUTS + 1)), "input"),
        (Generate(prompt="a", max_tokens=-1), "max_tokens"),
        (Generate(prompt="a", stop=("a",) * (counts.MAX_STOPS + 1)), "stop"),
        (Generate(prompt="a", stop=("a" * (counts.MAX_STOP_CHARACTERS + 1),)), "stop"),
        (sampled(temperature=math.nan), "temperature"),
        (sampled(top_p=1.5), "top_p"),
        (sampled(repeat_penalty=0), "repeat_penalty"),
        (sampled(logprobs=limits.MAX_LOGPROBS + 1), "logprobs"),
        (sampled(logit_bias=((257, 1),)), "logit_bias"),
        (sampled(logit_bias=((1, math.inf),)), "logit_bias"),
        (chat(messages=()), "messages"),
        (chat(messages=HELLO * (counts.MAX_MESSAGES + 1)), "messages"),
        (chat(tool_choice="required"), "tool_choice"),
        (chat(tools=(Tool("f", "", {}),) * 2), "tools[1]"),
        (chat(tools=(Tool("f", "", {}),) * (counts.MAX_TOOLS + 1)), "tools"),
        (chat(schema={"title": "a" * limits.MAX_SCHEMA_BYTES}), "response_format"),
        (called('{"a":' * 100_000), "messages[1]"),
    ],
)
async def test_a_bad_request_is_refused_by_name_before_any_job(request_, param):
    parrot = Parrot()
    with pytest.raises(RequestError) as refused:
        await events_of(parrot, request_)
    assert (refused.value.status, refused.value.param, parrot.jobs) == (400, param, [])


async def test_brackets_in_strings_are_not_nesting():
    deepest = '{"a":' * shape.MAX_NESTING + r'"\\\"' + "[" * 200 + '"' + "}" * shape.MAX_NESTING
    assert await events_of(Parrot(), called(deepest))
    with pytest.raises(RequestError, match="nested"):
        await events_of(Parrot(), called('{"a":' + deepest + "}"))
