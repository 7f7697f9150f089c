"""Calls in each template's format: what its grammar allows, and what its parser then reads."""

import codecs
import json
import re
from functools import cache

import gguf
import pytest

import upstream
from grammar_walk import Walk
from stagemesh import Chat, Message, Tool, ToolCall
from stagemesh_llama.grammar import constraint
from stagemesh_llama.text import NativeText
from work import lines_run

HELLO = Message("user", "Hello")
RESULT = Message("tool", "Done.", tool_call_id="123456789", name="write")
END = 258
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
    """A template, with a token for each byte and one for each of its markers."""

    @cache
    def loaded(name):
        source = upstream.template(name).read_text("utf-8")
        markers = sorted({*re.findall(r'<\|[a-z_"]+\|?>|<\w+\|>|</?think>|</?tool_call>', source)})
        spare = iter(range(256, 512))  # GPT-2 spells a byte that cannot be seen with one of these
        letters = [
            c if c.isprintable() and c != " " else chr(next(spare)) for c in map(chr, range(256))
        ]
        writer = gguf.GGUFWriter(path := tmp_path_factory.mktemp("text") / "only.gguf", "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([*letters, "ab", "<s>", "<END>", *markers])
        writer.add_token_types([1] * 257 + [3, 3] + [4] * len(markers))
        writer.add_token_merges(["a b"])
        writer.add_bos_token_id(END - 1)
        writer.add_eos_token_id(END)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return NativeText(path, source)

    return loaded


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
