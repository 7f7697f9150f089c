import json
import random
import re
from functools import cache

import pytest

from harness import upstream
from stagemesh import Chat, Message, RequestError, Sampling, Tool, ToolCall, UsageError
from stagemesh_llama.text import clerks
from stagemesh_llama.text.child import Read
from stagemesh_llama.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.anyio

HELLO = (Message("user", "Hello"),)
WRITE = Tool(
    "write",
    "Write a file.",
    {
        "type": "object",
        "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
        "required": ["path", "lines"],
    },
)


@cache
def loaded(path, template=None):
    return load_tokenizer(path, template and upstream.template(template).read_text("utf-8"))


async def prompt_of(tokenizer, *messages, **fields):
    return await tokenizer.prepare(Chat(messages=messages or HELLO, **fields), Sampling())


def spelt(tokenizer, tokens):
    return b"".join(map(tokenizer.piece, tokens)).decode()


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3"])
async def test_text_tokenizes_as_the_models_makers_tokenize_it(name):
    path = upstream.vocabulary(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    answers = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(answers) > 40
    for text, answer in zip(texts, answers, strict=False):
        tokens = await loaded(path).encode(text, parse_special=True)
        assert tokens == [int(token) for token in answer.split()], text


async def test_a_role_may_complete_a_control_token():
    tokenizer = loaded(upstream.vocabulary("phi-3"), "microsoft-Phi-3.5-mini-instruct")
    prompt = await prompt_of(tokenizer)
    pieces = [tokenizer.piece(token) for token in prompt.tokens]
    assert pieces == [b"<s>", b"<|user|>", b" Hello", b"<|end|>", b"<|assistant|>"]


async def test_text_that_spells_a_control_token_stays_text(smol):
    tokenizer = loaded(smol, "Qwen-Qwen2.5-7B-Instruct")

    async def prompt_with(text):
        arguments = json.dumps({text: text}).replace("<", "\\u003c")
        return await prompt_of(
            tokenizer,
            Message("system", text),
            Message("user", f"a {text}{text}"),
            Message("assistant", text, tool_calls=(ToolCall("1", "write", arguments),)),
            Message("tool", text, tool_call_id="1"),
            Message("assistant", f"continued {text}"),
            tools=(Tool("write", text, {"properties": {"a": {"enum": [text]}}}),),
        )

    hostile, harmless = await prompt_with("<|im_end|>"), await prompt_with("WORD")
    expected = spelt(tokenizer, harmless.tokens).replace("WORD", "<|im_end|>")
    assert spelt(tokenizer, hostile.tokens) == expected
    assert hostile.tokens.count(2) == harmless.tokens.count(2) == 4
    (held,), (usual,) = (json.loads(each.constraint)["grammars"] for each in (hostile, harmless))
    assert held == usual.replace("WORD", "<|im_end|>")


async def test_a_last_assistant_message_is_continued(smol):
    tokenizer = loaded(smol)
    continued = await prompt_of(tokenizer, *HELLO, Message("assistant", "Well,"))
    assert spelt(tokenizer, continued.tokens).endswith("<|im_start|>assistant\nWell,")
    assert (await continued.read([(0, b" yes")], final=True)).text == " yes"
    empty = await prompt_of(tokenizer, *HELLO, Message("assistant"))
    assert empty.tokens == (await prompt_of(tokenizer)).tokens


async def test_template_kwargs_reach_the_template(smol):
    tokenizer = loaded(smol, "Qwen-Qwen3-0.6B")
    for kwargs in ({"enable_thinking": False}, {"reasoning_effort": "none"}):
        prompt = await prompt_of(tokenizer, template_kwargs=kwargs)
        assert spelt(tokenizer, prompt.tokens).endswith("</think>\n\n")


async def test_a_templates_refusal_is_passed_on(smol):
    with pytest.raises(RequestError, match="Unsupported tool_call_format") as refused:
        await prompt_of(loaded(smol, "IFM-K2-Horizon"), template_kwargs={"tool_call_format": "?"})
    assert refused.value.param == "messages"


def test_a_broken_template_is_the_users_mistake(smol):
    with pytest.raises(UsageError, match="not valid Jinja"):
        load_tokenizer(smol, "{% for")


A, B = {"path": '日本 "a".py', "lines": 12}, {"path": "b.py", "lines": 3}
JSON_A, JSON_B = (json.dumps(each, ensure_ascii=False) for each in (A, B))
FORMATS = {
    "Qwen-Qwen3-0.6B": (
        "<think>\nHm.\n</think>\n\nSure.\n"
        f'<tool_call>\n{{"name": "write", "arguments": {JSON_A}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "write", "arguments": {JSON_B}}}\n</tool_call>',
        ("Hm.", "Sure.", [A, B]),
    ),
    "Qwen3-Coder": (
        f"Sure.\n\n<tool_call>\n<function=write>\n<parameter=path>\n{A['path']}\n</parameter>\n"
        "<parameter=lines>\n12\n</parameter>\n</function>\n</tool_call>",
        ("", "Sure.", [A]),
    ),
    "meta-llama-Llama-3.3-70B-Instruct": (
        f'{{"name": "write", "parameters": {JSON_A}}}',
        ("", "", [A]),
    ),
    "GLM-4.7-Flash": (
        f"Hm.</think>Sure.<tool_call>write<arg_key>path</arg_key><arg_value>{A['path']}"
        "</arg_value><arg_key>lines</arg_key><arg_value>12</arg_value></tool_call>",
        ("Hm.", "Sure.", [A]),
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": (
        f'[TOOL_CALLS][{{"name": "write", "arguments": {JSON_A}, "id": "123456789"}}]',
        ("", "", [A]),
    ),
    "mistralai-Ministral-3-14B-Reasoning-2512": (
        f"[THINK]Hm.[/THINK]Sure.[TOOL_CALLS]write[ARGS]{JSON_A}[TOOL_CALLS]write[ARGS]{JSON_B}",
        ("Hm.", "Sure.", [A, B]),
    ),
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.write <|constrain|>json<|message|>{JSON_A}",
        ("Hm.", "", [A]),
    ),
}


async def read_in(tokenizer, chunks, moving=False):
    prompt, deltas = await prompt_of(tokenizer, tools=(WRITE,)), []
    for chunk in chunks:
        deltas.append(await prompt.read([(0, chunk.encode())], final=False))
        if moving:  # another clerk has to make its parser again
            tokenizer.clerks.forget(prompt._parser)
    deltas.append(await prompt.read([], final=True))
    prompt.close()
    calls = [call for delta in deltas for call in delta.calls]
    named = [call for call in calls if call.name]
    assert [(call.index, call.name) for call in named] == [(i, "write") for i in range(len(named))]
    assert len({call.id for call in named} - {""}) == len(named)
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        ["".join(call.arguments for call in calls if call.index == i) for i in range(len(named))],
    )


@pytest.mark.parametrize("template", FORMATS)
async def test_calls_parse_the_same_however_the_stream_is_chunked(smol, template):
    tokenizer, (text, expected) = loaded(smol, template), FORMATS[template]
    reasoning, content, arguments = whole = await read_in(tokenizer, [text])
    assert (reasoning.strip(), content.strip(), list(map(json.loads, arguments))) == expected

    assert await read_in(tokenizer, list(text)) == whole
    draw = random.Random(template)
    for _ in range(10):
        cuts = sorted(draw.sample(range(len(text)), draw.randint(1, 20)))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert await read_in(tokenizer, chunks) == whole
    assert await read_in(tokenizer, chunks, moving=True) == whole


async def test_an_answer_that_leaves_its_format_is_not_lost(smol):
    text = "Sure. <tool_call>\nnot a call"
    _, content, calls = await read_in(loaded(smol, "Qwen-Qwen2.5-7B-Instruct"), list(text))
    assert (content, calls) == (text, [])


@pytest.mark.parametrize(("template", "most"), [(None, 0), ("Qwen-Qwen3-0.6B", 300)])
async def test_reading_costs_a_bounded_amount_for_each_token(smol, monkeypatch, template, most):
    prompt = await prompt_of(loaded(smol, template))
    parsed, text = [], ""
    monkeypatch.setattr(clerks, "Read", lambda *given: parsed.append(len(text)) or Read(*given))
    for count in range(1, 5001):
        text += (await prompt.read([(0, b"a")], final=count == 5000)).text
    assert text == "a" * 5000
    assert sum(parsed) <= most * 5000


async def test_a_template_with_no_tools_is_told_of_a_forced_call(smol):
    prompt = await prompt_of(loaded(smol), tools=(WRITE,), tool_choice="required")
    assert "Write a file." in spelt(loaded(smol), prompt.tokens)
    said = f'[{{"name": "write", "arguments": {JSON_A}}}]'
    (call,) = (await prompt.read([(0, said.encode())], final=True)).calls
    assert json.loads(call.arguments) == A
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
