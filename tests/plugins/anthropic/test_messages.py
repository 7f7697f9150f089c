import anthropic
import pytest

from parrot import READ, qwen, serving

pytestmark = pytest.mark.anyio

ASK = {"model": "parrot", "messages": [{"role": "user", "content": "Hello"}]}
AGENT = {
    **ASK,
    "tools": [{"name": "read", "input_schema": READ}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}


@pytest.fixture
def parrot(smol):
    return qwen(smol)


@pytest.fixture
async def client(parrot, tmp_path):
    (tmp_path / "keys").write_text("secret")
    async with (
        serving(parrot, api_key_file=tmp_path / "keys") as http,
        anthropic.AsyncAnthropic(
            base_url=str(http.base_url),
            api_key="secret",
            max_retries=0,
            _strict_response_validation=True,
        ) as client,
    ):
        yield client


async def test_the_blocks_are_the_same_streamed_and_whole(client, parrot):
    whole = await client.messages.create(**AGENT, max_tokens=200)
    async with client.messages.stream(**AGENT, max_tokens=200) as stream:
        streamed = await stream.get_final_message()
    counted = await client.messages.count_tokens(**AGENT)
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking.strip(), text.text.strip()) == ("Hm.", "Sure.")
        assert [call.input for call in calls] == [{"path": "a.py"}, {"path": "b.py"}]
        assert message.stop_reason == "tool_use"
        assert message.usage.input_tokens == counted.input_tokens == len(parrot.jobs[0].prompt)


async def test_an_answer_goes_back_as_history(client, parrot):
    answer = await client.messages.create(**AGENT, max_tokens=200)
    first, second = ({"type": "tool_result", "tool_use_id": each.id} for each in answer.content[2:])
    found = {"type": "tool_reference", "tool_name": "read"}
    results = [
        first | {"content": [{"type": "text", "text": "print(1)"}, found]},
        second | {"content": "no such file", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    history = [
        *ASK["messages"],
        {"role": "assistant", "content": answer.content},
        {"role": "user", "content": results},
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    await client.messages.create(**AGENT | {"messages": history}, system=system, max_tokens=1)
    parts = ["system\nBe brief.", '{"path": "b.py"}', "print(1)", "Error: no such", "user\nGo on."]
    places = [parrot.prompt().index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("One, two.", "end_turn", None)),
        ({"max_tokens": 1}, ("One", "max_tokens", None)),
        ({"stop_sequences": ["One"]}, ("", "stop_sequence", "One")),
        ({"stop_sequences": [","]}, ("One", "stop_sequence", ",")),
    ],
)
async def test_the_stop_reason_says_why(client, parrot, fields, ending):
    parrot.says = "One, two."
    message = await client.messages.create(**{**ASK, "max_tokens": 200} | fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, r"content\[0\].*image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\]"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"system": "a " * 5000}, "prompt is too long"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400_that_names_it(client, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refused:
        await client.messages.create(**ASK | fields, max_tokens=1, stream=True)
    assert refused.value.body["error"]["type"] == "invalid_request_error"


async def test_the_runtimes_own_refusals_have_this_apis_shape(client):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        await client.with_options(api_key="wrong").messages.count_tokens(**ASK)
    assert refused.value.body["type"] == "error"
    assert refused.value.body["error"]["type"] == "authentication_error"


async def test_a_failure_in_mid_stream_is_raised_by_the_sdk(client, parrot):
    parrot.fails_after = 3
    with pytest.raises(anthropic.APIStatusError, match="A stage was lost"):
        async for _ in await client.messages.create(**ASK, max_tokens=200, stream=True):
            pass
