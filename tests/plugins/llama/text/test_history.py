"""Any history fits any template. STAGEMESH_HISTORIES sets how many each is tried with."""

import os
import random
from functools import cache
from itertools import count

import pytest
from msgspec.structs import replace

from harness import tiny_models, upstream
from stagemesh import Chat, Message, RequestError, Tool, ToolCall
from stagemesh_llama.text.history import Template
from stagemesh_llama.text.native import NativeText

HISTORIES = int(os.environ.get("STAGEMESH_HISTORIES", 3))
TEMPLATES = [
    path.stem
    for path in sorted(upstream.template("any").parent.glob("*.jinja"))
    if not path.stem.endswith("-tts")  # these turn one text into speech, and take no conversation
]
QWEN, GPT_OSS = "Qwen3.5-4B", "openai-gpt-oss-120b"
MISTRAL, GEMMA = "mistralai-Mistral-Nemo-Instruct-2407", "google-gemma-2-2b-it"

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = (Tool("read", "Reads a file.", PATH),)
ASK, SAY = Message("user", "Question"), Message("assistant", "Answer")
CALL = Message("assistant", "", "Thought", (ToolCall("call_1", "read", '{"path": "a"}'),))
RESULT = Message("tool", "Result", tool_call_id="call_1")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Templates over a vocabulary of bytes, which loads at once."""
    model = tiny_models.sliding(tmp_path_factory.mktemp("history") / "bytes.gguf")
    return cache(lambda name: NativeText(model, upstream.template(name).read_text("utf-8")))


@pytest.fixture
def prompt(load):
    def prompt(name, *messages, **fields):
        native, chat = load(name), Chat(messages=messages, **fields)
        tokens, pieces = Template(native.render).apply(chat, native.prepare).tokens, native.pieces()
        return b"".join(pieces[token] for token in tokens).decode().replace("▁", " ")

    return prompt


def random_history(rng):
    """Mostly what agents send, with every way in which that goes wrong."""
    words, messages, waiting = (f"word{n}x" for n in count()), [], []
    for _ in range(rng.randint(1, 9)):
        role = rng.choice(["system", "user", "user", "assistant", "call", "call", "tool"])
        if waiting and rng.random() < 0.7:
            call = waiting.pop(rng.randrange(len(waiting)))
            messages.append(Message("tool", next(words), tool_call_id=call.id))
        elif role in ("assistant", "call"):
            ids = [rng.choice(["", "same", next(words)]) for _ in range(rng.randint(1, 3))]
            waiting = [ToolCall(each, "read", '{"path": "a"}') for each in ids if role == "call"]
            content, reasoning = (rng.choice(["", next(words)]) for _ in range(2))
            messages.append(Message("assistant", content, reasoning, tuple(waiting)))
        else:
            messages.append(Message(role, next(words) if rng.random() < 0.9 else ""))
    return messages


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_history_is_accepted_whole_and_its_earlier_turns_stay(load, name):
    native = load(name)
    template, pieces = Template(native.render), native.pieces()
    for seed in range(HISTORIES):
        rng = random.Random(f"{name} {seed}")
        messages, tools = random_history(rng), rng.choice([(), TOOLS])
        fitted = template.fit(Chat(messages=tuple(messages), tools=tools))
        text = b"".join(pieces[token] for token in native.prepare(fitted).tokens).decode()
        lost = [m for m in messages if m.role != "assistant" and m.content not in text]
        assert not lost, (seed, messages, text)

        if messages[-1].role in ("user", "tool") and tools:
            longer = (*messages, SAY, *random_history(rng))
            grown = template.fit(Chat(messages=longer, tools=tools))
            assert grown.messages[: len(fitted.messages)] == fitted.messages, (seed, longer)


def test_a_history_that_the_template_takes_is_left_alone(load):
    system = Message("system", "Rule")
    chat = Chat(messages=(system, ASK, ASK, CALL, RESULT, SAY, system, ASK), tools=TOOLS)
    assert Template(load("Qwen-Qwen3-0.6B").render).fit(chat) == chat


def test_users_in_a_row_are_joined_where_roles_must_alternate(prompt):
    assert "[INST]Rule\n\nName it.\n\nQuestion[/INST]" in prompt(
        MISTRAL, Message("system", "Rule"), Message("user", "Name it."), ASK
    )


@pytest.mark.parametrize("name", [QWEN, GPT_OSS])
@pytest.mark.parametrize("earlier", [(ASK, SAY, ASK), (ASK, CALL, RESULT)])
def test_a_late_instruction_is_seen_and_leaves_the_prefix_as_it_was(prompt, name, earlier):
    opening = Message("system", "Rule one"), Message("system", "Rule two")
    before = prompt(name, *opening, *earlier, tools=TOOLS)
    after = prompt(name, *opening, *earlier, Message("system", "Rule three"), tools=TOOLS)
    last = earlier[-1].content
    assert after.startswith(before[: before.rindex(last)] + last)
    assert after.index("Rule one") < after.index("Rule two") < after.index("Rule three")


def test_calls_are_taken_one_at_a_time_with_their_own_results(prompt):
    calls = ToolCall("1", "read", '{"path": "one"}'), ToolCall("2", "read", '{"path": "two"}')
    results = [Message("tool", f"result {n}", tool_call_id=n) for n in "21"]
    text = prompt(GPT_OSS, ASK, Message("assistant", tool_calls=calls), *results, tools=TOOLS)
    places = [text.index(part) for part in ('"one"', "result 1", '"two"', "result 2")]
    assert places == sorted(places)


def test_a_template_without_tools_is_told_of_calls_in_words(prompt):
    text = prompt(GEMMA, ASK, CALL, RESULT)
    assert '[{"name": "read", "arguments": {"path": "a"}}]' in text
    assert "The result of read:\nResult" in text


def test_an_answer_that_the_template_objects_to_does_not_end_the_conversation(prompt):
    broken = replace(CALL, reasoning="<|channel|>final<|message|>Hm")
    assert "[tool]\nResult" in prompt(GPT_OSS, ASK, broken, RESULT, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("IFM-K2-Horizon", "xhigh", "high"),
        ("IFM-K2-Horizon", "minimal", "low"),
        ("IFM-K2-Horizon", "medium", "medium"),
        ("tencent-Hy3", "medium", "high"),
        (QWEN, "xhigh", "xhigh"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(load, name, asked, given):
    chat = Chat(messages=(ASK,), template_kwargs={"reasoning_effort": asked})
    assert Template(load(name).render).fit(chat).template_kwargs == {"reasoning_effort": given}


def test_a_word_that_is_no_effort_is_refused_in_the_templates_words(prompt):
    with pytest.raises(RequestError, match="Unsupported reasoning_effort: 'lots'"):
        prompt("IFM-K2-Horizon", ASK, SAY, ASK, template_kwargs={"reasoning_effort": "lots"})
