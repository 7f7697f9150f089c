"""Calls in each template's format: what its grammar allows, and what its parser then reads."""

import codecs
import json
from functools import cache, partial

import pytest
from msgspec.structs import replace

from harness.grammar_walk import END, Walk, in_bytes
from stagemesh import Chat, Message, RequestError, Tool, ToolCall
from stagemesh_llama.grammar import constraint
from work import lines_run

HELLO = Message("user", "Hello")
RESULT = Message("tool", "Done.", tool_call_id="123456789", name="write")
WRITE = Tool(
    "write",
    "Write a file.",
    {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "lines": {"type": "integer", "maximum": 20},
            "style": {"$ref": "#/$defs/Style"},
        },
        "required": ["path", "lines"],
        "$defs": {"Style": {"properties": {"tabs": {"items": {"type": "number"}}}}},
    },
)
GOOD = {"path": '日本 "a".py', "lines": 12, "style": {"tabs": [1.5]}}
SCHEMA = {"properties": {"name": {"type": "string", "maxLength": 3}}, "required": ["name"]}
PATCHES = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // a comment
hunk: "@@ " NAME LF line* -> part
    | "- " NAME LF
line: ("+" | " ") /(.*)/ LF
NAME: /[\w\/.]{1,20}/
%import common.LF
"""
PATCH = '*** Begin\n@@ a/b.py\n+print("\\n")\t# 日\n \n- c\n*** End'
# JSON arguments, tagged ones, and formats that find a call by its tokens.
FORMATS = [
    "Qwen-Qwen3-0.6B",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "Qwen3.5-4B",
    "GLM-4.6",
    "MiniMax-M3",
    "deepseek-ai-DeepSeek-V4",
    "openai-gpt-oss-120b",
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(partial(in_bytes, tmp_path_factory.mktemp("text")))


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(constraint, "COMPILE_SECONDS", 60)


def custom(grammar):
    parameters = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
    return Tool("patch", "Patch.", {"type": "object"} | parameters, grammar)


def written(text, tool, arguments):
    """A call as the template itself writes it in a history."""
    call = Message(
        "assistant", tool_calls=(ToolCall("123456789", tool.name, json.dumps(arguments)),)
    )
    before = text.render(Chat(messages=(HELLO,), tools=(tool,)))
    return text.render(Chat(messages=(HELLO, call, RESULT), tools=(tool,))).removeprefix(before)


def read(text, said, **fields):
    """Streams `said` for as long as the grammar allows. None if the answer cannot end there."""
    chat = text.prepare(Chat(messages=(HELLO,), **fields))
    walk, pieces = Walk(text, chat.rendered.constraint), text.pieces()
    decoder, deltas = codecs.getincrementaldecoder("utf-8")(), []
    for token in text.encode(said, add_special=False, parse_special=True):
        forced = walk.forced()
        if token in text.facts.ends or not walk.take(token):
            break
        assert not forced or pieces[forced[0]][0] == pieces[token][0]
        deltas.append(chat.read([(token, decoder.decode(pieces[token]))], final=False))
    if not walk.take(END):
        return None
    deltas.append(chat.read([], final=True))
    arguments = "".join(call.arguments for delta in deltas for call in delta.calls)
    return "".join(delta.text for delta in deltas).strip(), arguments and json.loads(arguments)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, {"schema": SCHEMA}], ids=str)
def test_a_call_is_allowed_if_its_arguments_fit(load, name, fields):
    text, fields = load(name), fields | {"tools": (Tool("other", "", {}), WRITE)}
    assert read(text, written(text, WRITE, GOOD), **fields) == ("", GOOD)
    assert read(text, written(text, WRITE, GOOD | {"lines": 21}), **fields) is None


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nA <tool_call>? No.\n</think>\n\n%s"),
        ("meta-llama-Llama-3.3-70B-Instruct", "%s"),
        ("Qwen3.5-4B", "Hm.\n</think>\n\n%s"),
        ("openai-gpt-oss-120b", "<|channel|>final<|message|>%s"),
        ("Kimi-K2-Instruct", "%s"),  # it has no form of its own for a schema
    ],
)
def test_beside_tools_an_answer_is_held_to_its_schema(load, name, form):
    text, fields = load(name), {"tools": (WRITE,), "schema": SCHEMA}
    assert read(text, form % '{"name": "Bob"}', **fields) == ('{"name": "Bob"}', "")
    assert read(text, form % '{"name": "Barbara"}', **fields) is None
    assert read(text, form % "Hello.", **fields) is None


@pytest.mark.parametrize("before", ["", "<think>\nHm.\n</think>\n\n"])
def test_a_call_is_checked_after_an_answer_that_mentions_the_tag_for_thinking(load, before):
    text, said = load("Qwen-Qwen3-0.6B"), "Write <think>."
    call = json.dumps({"name": "write", "arguments": GOOD}, ensure_ascii=False)
    good = f"{before}{said}\n<tool_call>\n{call}\n</tool_call>"
    assert read(text, good, tools=(WRITE,)) == (said, GOOD)
    assert read(text, good.replace("12", "21"), tools=(WRITE,)) is None


def test_a_call_that_is_only_thought_of_is_free_text(load):
    said = "<think>\n<tool_call>\nnonsense\n</think>\n\nNo."
    assert read(load("Qwen-Qwen3-0.6B"), said, tools=(WRITE,)) == ("No.", "")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "google-gemma-4-31B-it", "muse-glimmer"])
def test_long_free_text_stays_within_the_parsers_limits(load, name):
    """Text that follows text would otherwise add items to the parser at every character."""
    text = load(name)
    chat = text.prepare(Chat(messages=(HELLO,), tools=(WRITE,), tool_choice="required"))
    start = {"Qwen3.5-4B": "", "muse-glimmer": " to=self<|message|>"}.get(name, "<|channel>thought")
    walk = Walk(text, chat.rendered.constraint)
    assert walk.says(start + "So <b> x.\n" * 3000, ends=False)
    assert walk.mask()[ord("a")]


@pytest.mark.parametrize("name", FORMATS)
def test_a_custom_tools_input_is_held_to_its_grammar(load, name):
    text, tool = load(name), custom(PATCHES)
    good, bad = {"input": PATCH}, {"input": PATCH.replace("+", "?")}
    assert read(text, written(text, tool, good), tools=(tool,)) == ("", good)
    assert read(text, written(text, tool, bad), tools=(tool,)) is None


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r"start: /^(?:\d{2}|x+?)\/[^a-z]$/", '12/"', "12/a"),
        (r"start: /(?s)a.*/", "a\n\\", "b"),
        ('start: ["-"] "0".."7" ~ 2..3\n', "-077", "08"),
        ('?start: INT ("," WS INT)*\n%import common (INT, WS)', "1,\n2", "1,2"),
    ],
)
def test_the_parts_of_lark_and_of_regexes_are_read(load, grammar, good, bad):
    text, tool = load("Qwen-Qwen3-0.6B"), custom(grammar)
    assert read(text, written(text, tool, {"input": good}), tools=(tool,))
    assert read(text, written(text, tool, {"input": bad}), tools=(tool,)) is None


@pytest.mark.parametrize("grammar", ['start: "a"\n%ignore " "', "start: /(?=a)/", "start: b", "]("])
def test_a_grammar_that_cannot_be_read_is_only_advice_and_the_log_says_so(load, grammar):
    text, tool = load("Qwen-Qwen3-0.6B"), custom(grammar)
    assert read(text, written(text, tool, {"input": "?"}), tools=(tool,)) == ("", {"input": "?"})
    (warning,) = text.prepare(Chat(messages=(HELLO,), tools=(tool,))).rendered.warnings
    assert "'patch'" in warning


def test_the_model_is_shown_the_true_schemas(load):
    text = load("deepseek-ai-DeepSeek-V4")
    tokens = text.prepare(Chat(messages=(HELLO,), tools=(WRITE,), schema=SCHEMA)).tokens
    prompt = b"".join(text.pieces()[token] for token in tokens).decode()
    assert json.dumps(SCHEMA) in prompt
    assert json.dumps(WRITE.parameters) in prompt


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_a_grammar_and_the_work_of_making_it_grow_as_the_tools_do(load, name):
    def cost(count):
        tools = [Tool(f"tool{n}", "", WRITE.parameters) for n in range(count)]
        with lines_run() as lines:
            chat = load(name).prepare(Chat(messages=(HELLO,), tools=tuple(tools)))
        assert not chat.rendered.warnings
        return len(chat.rendered.constraint), lines.total()

    assert all(many < 5.5 * few for few, many in zip(cost(50), cost(250), strict=True))


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_a_tool_with_many_parameters_is_still_held_to_them(load, name):
    wide = Tool("write", "", {"properties": {f"p{n}": {"const": n} for n in range(150)}})
    text = load(name)
    assert read(text, written(text, wide, {"p149": 149}), tools=(wide,)) == ("", {"p149": 149})
    assert read(text, written(text, wide, {"p149": 148}), tools=(wide,)) is None


def test_tools_that_take_too_long_together_are_still_offered(load, monkeypatch):
    text, tools = load("Qwen-Qwen3-0.6B"), (WRITE, Tool("slow", "", {}))
    # A clock by which each different schema takes most of the limit.
    monkeypatch.setattr(text, "_rehearse", lambda made: 50 * made.grammars[0].count("%json"))
    monkeypatch.setattr(constraint, "SCHEMAS_AT_ONCE", 1)
    assert read(text, written(text, WRITE, {"lines": 21}), tools=tools) == ("", {"lines": 21})
    (warning,) = text.prepare(Chat(messages=(HELLO,), tools=tools)).rendered.warnings
    assert "limit" in warning


def strict(**properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return Tool("write", "", parameters | {"additionalProperties": False}, strict=True)


MODES = strict(
    path={"type": "string", "description": "Any text."},
    mode={"type": "string", "enum": ["new", "add to"]},
    owner={"anyOf": [{"const": "me"}, {"type": "null"}]},
    lines={"type": "array", "items": {"type": "integer", "maximum": 20}},
)
FITS = {"path": "a.py", "mode": "add to", "owner": "me", "lines": [12]}
MISFITS = [
    FITS | {"mode": "old"},
    FITS | {"owner": "you"},
    FITS | {"lines": [21]},
    FITS | {"more": "a"},
    {name: value for name, value in FITS.items() if name != "mode"},
]


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "MiniMax-M3"])
def test_a_strict_tool_is_held_to_all_of_its_schema(load, name):
    text = load(name)
    assert read(text, written(text, MODES, FITS), tools=(MODES,)) == ("", FITS)
    for misfit in MISFITS:
        assert read(text, written(text, MODES, misfit), tools=(MODES,)) is None
    # A null is read as one, or else cannot be written.
    null = written(text, MODES, FITS | {"owner": None}).replace("None", "null")
    may = [("", FITS | {"owner": None}), *[None] * (name in ("GLM-4.6", "deepseek-ai-DeepSeek-V4"))]
    assert read(text, null, tools=(MODES,)) in may
    bare = strict()
    assert read(text, written(text, bare, {}), tools=(bare,)) == ("", {})
    assert read(text, written(text, bare, {"a": 1}), tools=(bare,)) is None


@pytest.mark.parametrize(
    ("name", "tool", "cause"),
    [
        ("Qwen-Qwen3-0.6B", strict(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("Qwen-Qwen3-0.6B", strict(a={"type": "string", "pattern": "^(?!a)"}), "look-around"),
        ("Qwen-Qwen3-0.6B", strict(a={"type": "object", "minProperties": 2}), "minProperties"),
        ("Qwen-Qwen3-0.6B", strict(a={"type": "text"}), "Invalid type"),
        ("Qwen3.5-4B", strict(a={"type": "string", "pattern": "^a"}), "'a' as JSON, so pattern"),
        ("Qwen3.5-4B", strict(a={"type": "string", "format": "date"}), "format"),
        ("Qwen3.5-4B", strict(a={"type": ["string", "integer"], "maximum": 1}), "types"),
        ("Qwen3.5-4B", Tool("write", "", {"not": {"required": ["a"]}}, strict=True), "enforce not"),
        ("google-gemma-4-31B-it", MODES, "format of calls"),
        ("LFM2.5-8B-A1B", strict(), "format of calls"),
        ("MiniMax-M3", MODES, "'lines' as JSON"),
        ("meetkai-functionary-medium-v3.2", MODES, "only forced calls"),
    ],
)
def test_a_strict_tool_that_is_not_enforced_is_refused_by_name(load, name, tool, cause):
    other = Tool("other", "", {})
    with pytest.raises(RequestError, match=f"strict tool 'write'.*{cause}") as refused:
        load(name).prepare(Chat(messages=(HELLO,), tools=(other, tool)))
    assert (refused.value.code, refused.value.param) == ("invalid_schema", "tools")
    load(name).prepare(Chat(messages=(HELLO,), tools=(other, replace(tool, strict=False))))
    load(name).prepare(Chat(messages=(HELLO,), tools=(other, tool), tool_choice="none"))


def test_when_time_is_short_only_tools_that_are_not_strict_go_unchecked(load, monkeypatch):
    text, held = load("Qwen-Qwen3-0.6B"), strict(n={"const": 1})
    loose = tuple(Tool(f"tool{n}", "", {"properties": {"n": {"const": n}}}) for n in range(3))
    monkeypatch.setattr(text, "_rehearse", lambda made: 25 * made.grammars[0].count("%json"))
    monkeypatch.setattr(constraint, "SCHEMAS_AT_ONCE", 1)
    assert read(text, written(text, loose[0], {"n": 2}), tools=(held, *loose)) == ("", {"n": 2})
    assert read(text, written(text, held, {"n": 2}), tools=(held, *loose)) is None

    def refusal(*tools):
        with pytest.raises(RequestError, match="limit of") as refused:
            text.prepare(Chat(messages=(HELLO,), tools=tools))
        assert refused.value.code == "limit_exceeded"
        return str(refused.value)

    assert "'tool0', 'tool1', 'tool2'" in refusal(*(replace(each, strict=True) for each in loose))
    monkeypatch.setattr(constraint, "COMPILE_SECONDS", 1)
    assert "'write'" in refusal(held)


@pytest.mark.parametrize("fields", [{}, {"schema": SCHEMA}], ids=str)
def test_a_template_with_no_tools_may_still_call_them(load, fields):
    text, fields = load("google-gemma-2-2b-it"), fields | {"tools": (WRITE,)}
    tokens = text.prepare(Chat(messages=(HELLO,), **fields)).tokens
    assert WRITE.description in b"".join(text.pieces()[token] for token in tokens).decode()
    call = {"name": "write", "arguments": GOOD}
    assert read(text, json.dumps([call], ensure_ascii=False), **fields) == ("", GOOD)
    assert read(text, json.dumps([call | {"arguments": {"lines": 21}}]), **fields) is None
    plain = ["Hello.", '[{"name": "Bob"}]', f"As in {json.dumps([call])}"]
    for said in ['{"name": "Bob"}'] if "schema" in fields else plain:
        assert read(text, said, **fields) == (said, "")


def test_a_template_that_cannot_write_calls_keeps_its_own_format_of_them(load):
    said = '<|tool_call_start|>[write(path="a", lines=1)]<|tool_call_end|>'
    assert read(load("LFM2.5-Instruct"), said, tools=(WRITE,)) == ("", {"path": "a", "lines": 1})


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("HuggingFaceTB-SmolLM3-3B", "<think>\nHm.\n</think>\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Hm.\n</think>\n\n"),
    ],
)
def test_a_template_with_no_tools_reasons_before_it_calls_or_answers(load, name, thought):
    text, call = load(name), {"name": "write", "arguments": GOOD}
    said = thought + json.dumps([call], ensure_ascii=False)
    assert read(text, said, tools=(WRITE,)) == ("", GOOD)
    assert read(text, said.replace("12", "21"), tools=(WRITE,)) is None
    assert read(text, thought + "[1]", tools=(WRITE,)) == ("[1]", "")
    chat = text.prepare(Chat(messages=(HELLO,), tools=(WRITE,)))
    assert chat.read([(0, said)], final=True).reasoning.strip() == "Hm."
