import anthropic
import msgspec
import pytest

from harness.parrot import READ, qwen, serving
from stagemesh_anthropic.body import Body

pytestmark = pytest.mark.anyio

ASK = {"model": "parrot", "messages": [{"role": "user", "content": "Hello"}]}
AGENT = {
    **ASK,
    "tools": [{"name": "read", "input_schema": READ}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Up 3%."}}


def asking(block):
    return {"messages": [{"role": "user", "content": [block]}]}


def editing(kind, **fields):
    return {"extra_body": {"context_management": {"edits": [{"type": kind, **fields}]}}}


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
        assert thought.signature == whole.content[0].signature != ""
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


async def test_what_the_model_cannot_read_in_a_history_is_said_to_be_left_out(client, parrot):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    fetched = {"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result"}}
    call = {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a.png"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    history = [
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": [fetched, call]},
        {"role": "user", "content": [result]},
    ]
    tools = [*AGENT["tools"], SEARCH]
    await client.messages.create(model="parrot", messages=history, tools=tools, max_tokens=1)
    assert parrot.prompt().count("[The image here was left out") == 2
    assert "web_search" not in parrot.prompt()


async def test_tools_are_added_and_removed_in_mid_conversation(client, parrot):
    write = {"name": "write", "description": "Saves a file.", "input_schema": READ}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": write}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}},
    ]
    history = [*ASK["messages"], {"role": "system", "content": changes}]
    await client.messages.create(**AGENT | {"messages": history}, max_tokens=1)
    assert "Saves a file." in parrot.prompt()
    assert '"name": "read"' not in parrot.prompt()
    assert "The tool read is no longer available." in parrot.prompt()


async def test_thinking_that_is_omitted_is_still_read_in_the_next_turn(client, parrot):
    ask = AGENT | {"thinking": {"type": "adaptive", "display": "omitted"}, "max_tokens": 200}
    whole = await client.messages.create(**ask)
    async with client.messages.stream(**ask) as stream:
        thought = (await stream.get_final_message()).content[0]
    assert (thought.thinking, thought.signature) == ("", whole.content[0].signature)
    assert whole.content[0].thinking == ""
    result = {"type": "tool_result", "tool_use_id": whole.content[2].id, "status": "failed"}
    turns = [{"role": "assistant", "content": whole.content}, *asking(result)["messages"]]
    await client.messages.create(**ask | {"messages": [*ASK["messages"], *turns]})
    assert "<think>\nHm." in parrot.prompt()
    assert "Error: " in parrot.prompt()


@pytest.mark.parametrize(
    ("fields", "kept"),
    [({"keep": "all"}, "ABC"), ({}, "C"), ({"keep": {"type": "thinking_turns", "value": 2}}, "BC")],
)
def test_old_thinking_is_cleared_as_asked(fields, kept):
    turns = []
    for thought in "ABC":
        said = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Yes."}]
        turns += [*ASK["messages"], {"role": "assistant", "content": said}]
    body = {"messages": turns} | editing("clear_thinking_20251015", **fields)["extra_body"]
    assert "".join(each.reasoning for each in msgspec.convert(body, Body).chat().messages) == kept


async def test_the_model_sees_examples_and_context_but_no_tool_for_code_alone(client, parrot):
    tools = [
        {"name": "read", "input_schema": READ, "input_examples": [{"path": "example.py"}]},
        {"name": "hidden", "input_schema": READ, "allowed_callers": ["code_execution_20250825"]},
    ]
    asked = asking(DOCUMENT | {"context": "From 1999."})
    await client.messages.create(**ASK | asked, tools=tools, max_tokens=1)
    shown = [word in parrot.prompt() for word in ("example.py", "From 1999.", "hidden")]
    assert shown == [True, True, False]


async def test_a_system_message_is_cleared_when_it_says_so(client, parrot):
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    history = [*ASK["messages"], passing, {"role": "assistant", "content": "Hi"}, *ASK["messages"]]
    for length, shown in ((2, True), (4, False)):
        await client.messages.create(model="parrot", messages=history[:length], max_tokens=1)
        assert ("Hurry." in parrot.prompt()) == shown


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
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "forces web_search"),
        ({"tools": [SEARCH]}, "has only web_search"),
        ({"tools": [{"name": "f", "input_schema": UNIQUE, "strict": True}]}, "strict tool 'f'"),
        (editing("clear_tool_uses_20250919"), r"context_management.edits\[0\]"),
        ({"extra_body": {"compaction": {"type": "summarize"}}}, "compaction"),
        ({"extra_body": {"thread": {"type": "create"}}}, "thread"),
        ({"extra_body": {"resumption": {"type": "enabled"}}}, "resumption"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "budget_tokens"),
        (asking(DOCUMENT | {"citations": {"enabled": True}}), "citations"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"system": "a " * 5000}, r"prompt is too long: 5\d{3} tokens > 4096 maximum"),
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
