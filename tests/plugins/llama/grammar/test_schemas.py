"""An answer's schema is enforced or refused. Grammars are followed as the last stage does."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field

from harness import upstream
from harness.grammar_walk import Walk, wander
from stagemesh import Chat, Message, RequestError, Tool
from stagemesh_llama.binding import NativeError
from stagemesh_llama.grammar import constraint
from stagemesh_llama.text.native import NativeText

HELLO = (Message("user", "Hello"),)


@pytest.fixture(scope="module")
def text(smol):
    return NativeText(smol, None)


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(constraint, "COMPILE_SECONDS", 60)


def walk(text, schema, messages=HELLO, **fields):
    return Walk(
        text, text.prepare(Chat(messages=messages, schema=schema, **fields)).rendered.constraint
    )


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tag: UUID4


class Owner(BaseModel):
    share: float = Field(ge=0, le=1)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    scores: dict[str, int] = Field(max_length=2)
    pair: tuple[bool, str]
    heir: "Owner | None" = None


def chain(length, last):
    links = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): last}}


TREE = {"type": "object", "properties": {"child": {"allOf": [{"$ref": "#/$defs/Tree"}]}}}
AB = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 1}}}
PET = {"share": 0.5, "pet": {"kind": "cat", "lives": 9}, "scores": {"a": 1}, "pair": [True, ""]}
ENFORCED = {
    "anything": ({}, [1, {"a": None}], None),
    "pydantic": (Owner.model_json_schema(), PET | {"heir": PET}, PET | {"share": 1.5}),
    "zod": (
        {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "type": "object",
            "propertyNames": {"type": "string"},
            "additionalProperties": {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
        },
        {"a": -5},
        {"a": 2**53 + 2},
    ),
    "closed": ({"properties": {"any": True, "never": False}}, {"any": 1}, {"other": 1}),
    "merged": (
        {"allOf": [{"properties": {name: {"const": 1}}, "required": [name]} for name in "ab"]},
        {"a": 1, "b": 1},
        {"a": 1},
    ),
    "root": ({"properties": {"all": {"items": {"$ref": "#"}}}}, {"all": [{}]}, {"all": [1]}),
    "tree": (
        {"$defs": {"Tree": TREE}, "allOf": [{"$ref": "#/$defs/Tree"}]},
        {"child": {"child": {}}},
        {"child": 1},
    ),
    "one of two": (AB | {"oneOf": [{"required": [n]} for n in "ab"]}, {"b": 1}, {"a": 1, "b": 1}),
    "not both": (AB | {"not": {"required": ["a", "b"]}}, {"a": 1}, {"a": 1, "b": 1}),
    "not not": ({"not": {"not": {"type": "boolean"}}}, True, 1),
    "dependent": (AB | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    "huge bounds": ({"type": "integer", "minimum": -(2**63), "maximum": 2**64}, 10**17, 2**65),
    "largest float": ({"type": "number", "minimum": 0, "maximum": 1.797e308}, 2.5, -1),
    "multiple": ({"type": "integer", "multipleOf": 7, "minimum": 1}, 21, 22),
    "many items": ({"items": {"const": 0}, "maxItems": 2000}, [0] * 2000, [0] * 2001),
    "own format": ({"type": "string", "format": "file-path"}, "a/b", 1),
    "chain": (chain(26, {"type": "boolean"}), True, 1),
    "enum": ({"enum": [f"v{n}" for n in range(20_000)]}, "v19999", "v20000"),
    "ambiguous": ({"type": "string", "pattern": "^([a-z]*,?){1,30}$"}, "ab,cd", "," * 31),
    "nul": ({"type": "string", "pattern": "^\\u0000$"}, "\0", ""),
    "quote": ({"type": "string", "pattern": '^"\\d{2}$'}, '"12', '"1'),
    "unanchored": ({"type": "string", "pattern": "a|b"}, "xbx", "xx"),
    "control token": ({"const": "<|im_end|>"}, None, None),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_a_schema_allows_what_fits_it_and_nothing_else(text, name, capfd):
    schema, good, bad = ENFORCED[name]
    grammar = text.prepare(Chat(messages=HELLO, schema=schema)).rendered.constraint
    for indent in (None, 2) if good is not None else ():
        assert Walk(text, grammar).says(json.dumps(good, indent=indent))
    assert bad is None or not Walk(text, grammar).says(json.dumps(bad))
    answer = wander(Walk(text, grammar).take, text.pieces(), 2, random.Random(1), limit=20_000)
    jsonschema.validate(json.loads(answer.strip().strip("`").removeprefix("json")), schema)
    assert not capfd.readouterr().err


UNIQUE = {"type": "array", "uniqueItems": True}
OVERLAPPING = {"oneOf": [{"properties": {name: {}}, "required": [name]} for name in "ab"]}
UNENFORCEABLE = [
    ({"type": "string", "pattern": "^(?!a).*$"}, "look-around"),
    ({"type": "string", "pattern": "^(a$"}, "unclosed group"),
    ({"not": {"type": "string"}}, '"not" cannot be enforced'),
    (UNIQUE, '"uniqueItems" cannot be enforced'),
    (OVERLAPPING, "oneOf cannot be enforced"),
    ({"type": "text"}, "Invalid type"),
    ({"$ref": "#/$defs/missing"}, "missing"),
    ({"$ref": "http://127.0.0.1:9/schema"}, "127.0.0.1"),
    ({"type": "string", "minLength": 5, "maxLength": 1}, "nothing fits it"),
    ({"type": "integer", "exclusiveMinimum": 3, "exclusiveMaximum": 4}, "nothing fits it"),
]


@pytest.mark.parametrize(("schema", "cause"), [*UNENFORCEABLE, ({"$ref": "#"}, "nothing fits")])
def test_an_answers_schema_that_cannot_be_enforced_is_refused(text, capfd, schema, cause):
    with pytest.raises(RequestError, match=cause) as refused:
        walk(text, schema)
    assert (refused.value.code, refused.value.param) == ("invalid_schema", "response_format")
    assert "\n" not in str(refused.value)
    assert not capfd.readouterr().err


def test_a_schema_that_is_not_strict_may_have_two_more_keywords(text):
    assert walk(text, UNIQUE, strict=False).says("[1, 2]")
    assert walk(text, OVERLAPPING, strict=False).says('{"b": 1}')
    with pytest.raises(RequestError):
        walk(text, {"not": {}}, strict=False)


def forced_call(text, parameters):
    tools = (Tool("f", "", parameters),)
    return text.prepare(Chat(messages=HELLO, tools=tools, tool_choice="required")).rendered


@pytest.mark.parametrize("schema", [schema for schema, _ in UNENFORCEABLE])
def test_a_tools_schema_is_never_refused_and_its_other_parameters_hold(text, schema):
    grammar = forced_call(
        text, {"properties": {"n": {"type": "integer"}, "a": schema}, "required": ["n"]}
    ).constraint
    assert Walk(text, grammar).says('[{"name": "f", "arguments": {"n": 1}}]')
    assert not Walk(text, grammar).says('[{"name": "f", "arguments": {"n": "1"}}]')


def test_the_log_hears_of_a_tool_that_is_held_only_to_its_outline(text):
    (warning,) = forced_call(text, {"properties": {"a": {"type": "text"}}}).warnings
    assert "'f'" in warning
    assert "Invalid type" in warning


def test_a_schema_that_would_hold_up_the_last_stage_is_refused(text, monkeypatch):
    monkeypatch.setattr(constraint, "COMPILE_SECONDS", 0)
    with pytest.raises(RequestError, match="limit of") as refused:
        walk(text, {"const": "slow"})
    assert refused.value.code == "limit_exceeded"


def test_a_continued_answer_goes_on_inside_its_schema(text):
    schema = {"items": {"type": "integer"}}
    assert walk(text, schema, (*HELLO, Message("assistant", "[1, 2"))).says("3, 4]")
    with pytest.raises(RequestError, match="cannot be continued") as refused:
        walk(text, schema, (*HELLO, Message("assistant", "Sure!")))
    assert refused.value.param == "response_format"


def test_a_long_answer_does_not_use_up_the_lexers_allowance(text):
    """Each character of a counted string is a new state, and no mask is asked for."""
    answer = walk(text, {"type": "string", "maxLength": 200_000})
    tokens = text.encode('"' + "word " * 30_000, add_special=False, parse_special=False)
    assert all(answer.take(token) and not answer.forced() for token in tokens)
    assert answer.mask()[tokens[1]]
    assert answer.says('"')


def test_white_space_has_an_end(text):
    assert not walk(text, {"type": "object"}).says("{" + " \n" * 50, ends=False)


def test_a_control_token_cannot_stand_for_text_that_would_be_hidden(text):
    assert not walk(text, {"type": "string"}).says('"<|im_start|>"')


def test_a_ban_leaves_other_spellings_and_else_is_a_dead_end(text):
    answer = walk(text, {"const": "hello there"})
    assert answer.says('"', ends=False)
    (usual,) = answer.mask().nonzero()[0]
    assert {text.pieces()[token] for token in answer.mask([usual]).nonzero()[0]} >= {b"h", b"he"}

    answer = walk(text, {"type": "array", "items": {"enum": [77]}})
    assert answer.says("[7", ends=False)
    with pytest.raises(NativeError, match="no token that is not banned"):
        answer.mask(text.encode("7", add_special=False, parse_special=False))


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm"])
def test_forced_text_comes_as_the_tokens_that_the_model_would_write(name):
    text = NativeText(upstream.vocabulary(name), "{{ messages[0].content }}")
    answer = walk(
        text, {"properties": {"postal_address_line": {}}, "required": ["postal_address_line"]}
    )
    pieces = text.pieces()
    assert answer.take(pieces.index(b'{"'))
    forced = answer.forced()
    assert [pieces[token] for token in forced][:2] in ([b"postal", b"_address"], [b"post", b"al"])
    assert all(map(answer.take, forced))
