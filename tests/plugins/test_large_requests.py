"""A frontend counts a request before it translates it, and writes a large reply in parts."""

from itertools import pairwise

import anyio
import pytest

from harness.parrot import Parrot, serving
from work import lines_run

pytestmark = pytest.mark.anyio

MANY = 60_000
HELLO = {"role": "user", "content": "a"}
TEXT = {"type": "text", "text": "a"}
TOOL = {"type": "function", "name": "f"}
SPACE = {"type": "namespace", "name": "n", "tools": [TOOL]}


def own_lines(lines):
    frontends = "stagemesh_openai", "stagemesh_anthropic", "stagemesh_ollama"
    return sum(count for module, count in lines.items() if module.startswith(frontends))


async def test_what_is_past_a_limit_is_refused_before_any_work_on_it():
    chats = "/v1/chat/completions", "/v1/messages", "/api/chat"
    chat, messages, _ = chats
    result = {"type": "tool_result", "content": [TEXT] * MANY}
    allowed = {"type": "allowed_tools", "tools": [TOOL] * MANY}
    grammar = {"type": "grammar", "syntax": "regex", "definition": "/" * 300_000}
    cases = [
        *((route, {"messages": [HELLO] * MANY}) for route in chats),
        *((route, {"tools": [{"name": "f", "function": {}}] * MANY}) for route in chats),
        (chat, {"messages": [HELLO | {"content": [TEXT] * MANY}]}),
        (chat, {"prediction": {"content": [TEXT] * MANY}}),
        (messages, {"messages": [HELLO | {"content": [result]}]}),
        ("/api/chat", {"messages": [HELLO | {"images": [""] * MANY}]}),
        ("/v1/responses", {"input": [HELLO] * MANY}),
        ("/v1/responses", {"tools": [SPACE | {"tools": [TOOL] * MANY}]}),
        ("/v1/responses", {"tools": [SPACE | {"name": "n" * MANY}]}),
        ("/v1/responses", {"tools": [TOOL], "tool_choice": allowed}),
        ("/v1/responses", {"tools": [{"type": "custom", "name": "f", "format": grammar}]}),
        *((route, {"input": ["a"] * MANY}) for route in ("/v1/embeddings", "/api/embed")),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * MANY}),
    ]
    async with serving(Parrot()) as http:
        for route, fields in cases:
            request = http.build_request(
                "POST", route, json={"messages": [HELLO], "input": "a"} | fields
            )
            with lines_run() as lines:
                refused = await http.send(request)
            assert (refused.status_code, "limit" in refused.text) == (400, True), refused.text
            assert own_lines(lines) < 2000, (route, [*fields])


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/embeddings", {"input": ["a"] * 100}),
        ("/api/embed", {"input": ["a"] * 100}),
        ("/v1/chat/completions", {"messages": [HELLO], "logprobs": True, "top_logprobs": 9}),
        ("/v1/completions", {"prompt": "a", "logprobs": 9, "max_tokens": 999}),
        ("/v1/responses", {"input": "a", "top_logprobs": 9}),
        ("/api/chat", {"messages": [HELLO], "logprobs": True, "top_logprobs": 9, "stream": False}),
    ],
)
async def test_a_large_reply_is_made_with_turns_for_others_between(route, body):
    turns = []

    async def count_turns():
        while True:
            turns.append(own_lines(lines))
            await anyio.lowlevel.checkpoint()

    async with serving(Parrot("word " * 30)) as http, anyio.create_task_group() as tasks:
        with lines_run() as lines:
            tasks.start_soon(count_turns)
            (await http.post(route, json=body)).raise_for_status().json()
        tasks.cancel_scope.cancel()
    assert max(later - earlier for earlier, later in pairwise(turns)) < turns[-1] / 3
