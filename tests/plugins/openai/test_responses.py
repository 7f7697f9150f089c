import openai
import pytest

from harness.parrot import READ

pytestmark = pytest.mark.anyio

ASK = {"model": "parrot", "input": "Hello"}
TOOLS = [{"type": "function", "name": "read", "parameters": READ, "strict": False}]


async def test_the_items_are_the_same_streamed_and_whole(client):
    whole = await client.responses.create(**ASK, tools=TOOLS)
    async with client.responses.stream(**ASK, tools=TOOLS) as stream:
        events = [event async for event in stream]
        streamed = await stream.get_final_response()
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text.strip(), response.output_text.strip()) == ("Hm.", "Sure.")
        assert [call.arguments for call in calls] == ['{"path": "a.py"}', '{"path": "b.py"}']
    assert [event.sequence_number for event in events] == list(range(len(events)))
    arguments = [event.delta for event in events if event.type.endswith("arguments.delta")]
    assert "".join(arguments) == '{"path": "a.py"}{"path": "b.py"}'


async def test_output_items_go_back_as_one_turn(client, parrot):
    output = (await client.responses.create(**ASK, tools=TOOLS)).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "print(1)"}
    opening = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Hello"}]
    await client.responses.create(
        model="parrot", instructions="Be brief.", input=[*opening, *output, result], tools=TOOLS
    )
    assert "system\nBe brief.\n\nBe kind." in parrot.prompt()
    assert "assistant\n<think>\nHm.\n</think>\n\nSure." in parrot.prompt()
    assert parrot.prompt().count("<|im_start|>assistant") == 2


async def test_the_token_limit_makes_a_response_incomplete(client):
    response = await client.responses.create(**ASK, max_output_tokens=5)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 5)
    assert response.incomplete_details.reason == "max_output_tokens"


async def test_a_failure_in_mid_stream_is_the_last_event(client, parrot):
    parrot.fails_after = 6
    *_, last = [event async for event in await client.responses.create(**ASK, stream=True)]
    assert (last.type, last.response.error.message) == ("response.failed", "A stage was lost.")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
    ],
)
async def test_what_cannot_be_honoured_is_a_400_that_names_it(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        await client.responses.create(**ASK | fields)
    assert refused.value.param == param
