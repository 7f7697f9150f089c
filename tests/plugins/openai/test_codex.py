"""Requests in the shapes that Codex sends."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

import stagemesh.exchange
from harness.parrot import READ
from stagemesh_openai import free_form, tools

pytestmark = pytest.mark.anyio

LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)*/'}
PATCH = '*** Begin\n+print("é😀\\n")\n'


def function(name, **more):
    return {"type": "function", "name": name, "parameters": READ, "strict": False, **more}


def namespace(name, *members):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": members}


TOOLS = [
    namespace("notes", function("read"), function("append")),
    function("read"),
    {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": LARK},
    {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": READ},
    {"type": "web_search", "external_web_access": False},
]
OPENING = [
    {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
    for role, text in [("developer", "A"), ("developer", "B"), ("user", "C"), ("user", "D")]
]
ASK = {"model": "parrot", "input": OPENING, "tools": TOOLS, "store": False}


def calling(**calls):
    return "\n".join(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}"
        "\n</tool_call>"
        for name, arguments in calls.items()
    )


async def streamed(client, **fields):
    async with client.responses.stream(**ASK | fields) as stream:
        return [event async for event in stream], (await stream.get_final_response()).output


async def test_calls_come_back_under_their_namespace_and_go_back_as_history(client, parrot):
    parrot.says = calling(read={"path": "a"}, notes__read={"path": "b"}, append={"path": "c"})
    _, output = await streamed(client)
    named = [(call.namespace, call.name) for call in output]
    assert named == [(None, "read"), ("notes", "read"), ("notes", "append")]
    assert parrot.prompt().count("About notes.") == 1

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": ""} for c in output]
    await client.responses.create(**ASK | {"input": [*OPENING, *output, *results]})
    assert parrot.says in parrot.prompt()


async def test_a_hosted_tool_is_left_out_with_one_warning(client, parrot):
    tools._warn_once.cache_clear()
    with capture_logs() as logs:
        for _ in range(2):
            await client.responses.create(**ASK)
    assert [entry["type"] for entry in logs if entry["log_level"] == "warning"] == ["web_search"]
    assert "web_search" not in parrot.prompt()


async def test_a_custom_tools_text_is_streamed_and_goes_back_as_history(client, parrot):
    parrot.says = calling(apply_patch={"input": PATCH})
    events, (call,) = await streamed(client, tool_choice={"type": "custom", "name": "apply_patch"})
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    deltas = [event.delta for event in events if event.type.endswith("tool_call_input.delta")]
    assert len(deltas) > 1
    assert "".join(deltas) == PATCH
    assert "It must match this lark grammar" in parrot.prompt()

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    await client.responses.create(**ASK | {"input": [*OPENING, call, result]})
    assert parrot.says in parrot.prompt()
    assert "<tool_response>\nDone." in parrot.prompt()


@settings(derandomize=True, deadline=None)
@given(st.text(st.sampled_from('a"\\/\nu😀é\ud83d')), st.integers(1, 8))
def test_free_text_is_the_same_wherever_its_json_is_cut(text, size):
    written, reader = json.dumps({"input": text}), free_form.InputReader()
    read = "".join(reader.read(written[at : at + size]) for at in range(0, len(written), size))
    assert read == text.replace("\ud83d", "\ufffd")


def test_a_regex_becomes_a_lark_grammar():
    form = free_form.Format(type="grammar", syntax="regex", definition=r"\d+/\w\/")
    assert free_form.tool("a", "", form).grammar == r"start: /\d+\/\w\//"


async def test_a_tool_that_a_search_found_can_be_called(client, parrot):
    parrot.says = calling(tool_search={"path": "mail"})
    _, (search,) = await streamed(client)
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert search.arguments == {"path": "mail"}

    found = [namespace("mail", function("send", defer_loading=True))]
    result = {"type": "tool_search_output", "call_id": search.call_id, "tools": found}
    parrot.says = calling(send={"path": "a"})
    _, (call,) = await streamed(client, input=[*OPENING, search, result])
    assert (call.namespace, call.name) == ("mail", "send")
    assert "can now be called: send." in parrot.prompt()


async def test_what_the_model_cannot_read_in_a_history_is_said_to_be_left_out(client, parrot):
    image = {"type": "input_image", "image_url": "data:,"}
    history = [
        {"role": "user", "content": [image]},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "a"}},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        {"type": "function_call", "call_id": "1", "name": "read", "arguments": '{"path": "a"}'},
        {"type": "function_call_output", "call_id": "1", "output": [image]},
    ]
    await client.responses.create(**ASK | {"input": history})
    assert parrot.prompt().count("[The image here was left out") == 2
    assert "[The web_search_call here was left out" in parrot.prompt()


@pytest.mark.parametrize("item", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
async def test_a_reference_is_told_to_send_the_item_itself(client, item):
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].*send the item itself"):
        await client.responses.create(**ASK | {"input": [item, *OPENING]})


async def test_a_long_wait_is_filled_with_real_events(client, parrot, monkeypatch):
    monkeypatch.setattr(stagemesh.exchange, "KEEP_ALIVE_SECONDS", 0.02)
    parrot.says, parrot.pause = "Hi", 0.2
    events, _ = await streamed(client)
    assert [event.type for event in events[1:3]] == ["response.in_progress"] * 2
    assert [event.sequence_number for event in events] == list(range(len(events)))
