import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagemesh import Chat, Message, RequestError, Sampling, Tool
from stagemesh_llama.schemas import MAX_OPTIONAL_PROPERTIES, plain_pattern
from stagemesh_llama.tokenizer import load_tokenizer

pytestmark = pytest.mark.anyio

HELLO = (Message("user", "Hello"),)
PATTERNS = [
    r"^\d{4}-\d\d$",
    r"^[\w.+-]+@[^\s@]+\.[a-z]{2,}$",
    r"^https?:\/\/",
    r"a|b",
    r"^(?:a|b)+?\$$",
    r"^.{3}\S$",
]
UNENFORCED = [
    {"type": "string", "pattern": "^(?!a).*$"},
    {"type": "string", "pattern": '^"$'},
    {"type": "string", "pattern": "^(a$"},
    {"type": "number", "minimum": 0},
    {"type": "array", "uniqueItems": True},
    {"not": {"type": "string"}},
]


@pytest.fixture(scope="module")
def prepare(smol):
    tokenizer = load_tokenizer(smol, None)
    return lambda **fields: tokenizer.prepare(Chat(messages=HELLO, **fields), Sampling())


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"properties": {"any": True, "never": False, "not": {"type": "string"}}},
        {"properties": {"children": {"items": {"$ref": "#"}}}},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**64},
        *({"type": "string", "pattern": pattern} for pattern in PATTERNS),
    ],
)
async def test_schemas_that_llama_cpp_alone_would_skip_or_refuse_compile(prepare, capfd, schema):
    assert (await prepare(schema=schema)).constraint
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    "schema",
    [
        *UNENFORCED,
        {"type": "text"},
        {"type": ["object", "object"]},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#"},
        {"type": "string", "minLength": 5, "maxLength": 1},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"properties": {str(name): {} for name in range(MAX_OPTIONAL_PROPERTIES + 1)}},
    ],
)
async def test_an_answers_schema_is_enforced_or_refused(prepare, capfd, schema):
    with pytest.raises(RequestError) as refused:
        await prepare(schema=schema)
    assert (refused.value.code, refused.value.param) == ("invalid_schema", "response_format")
    assert not capfd.readouterr().err


@pytest.mark.parametrize("schema", UNENFORCED)
async def test_a_tools_schema_may_ask_for_more_than_is_enforced(prepare, capfd, schema):
    tool = Tool("f", "", {"properties": {"a": schema}})
    assert (await prepare(tools=(tool,), tool_choice="required")).constraint
    assert not capfd.readouterr().err


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(data=st.data())
def test_what_a_plain_pattern_allows_is_json_and_matches_the_original(pattern, data):
    text = data.draw(st.from_regex(plain_pattern(pattern), fullmatch=True))
    assert re.search(pattern, json.loads(f'"{text}"'), re.ASCII)
