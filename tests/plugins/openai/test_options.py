"""Fields that other servers have, and fields that no template has a place for."""

import json
import tracemalloc

import pytest
from msgspec.structs import replace

from harness.parrot import READ
from stagemesh import Sampling, UsageError
from stagemesh.runtime.models.forms import with_form

pytestmark = pytest.mark.anyio

CHAT, RESPONSES, PLAIN = "/v1/chat/completions", "/v1/responses", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {CHAT: {"messages": HELLO}, RESPONSES: {"input": HELLO}, PLAIN: {"prompt": "a"}}
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": READ} | fields


@pytest.fixture
def post(http):
    return lambda route, **fields: http.post(route, json=ASK[route] | {"seed": 1} | fields)


async def test_a_field_is_refused_unless_it_is_off(post, parrot):
    for route, field, off, on in [
        (CHAT, "mirostat", 0, 2),
        (CHAT, "grammar_lazy", False, True),
        (CHAT, "top_n_sigma", -1, 101),
        (CHAT, "dry_base", 0, 101),
        (CHAT, "dry_sequence_breakers", "[]", ["a" * 41]),
        (CHAT, "dry_sequence_breakers", [], "\\n"),
        (CHAT, "grammar", "", "#" * 300_000),
        (CHAT, "adaptive_target", -1, 0),
        (CHAT, "n_probs", 0, 3),
        (CHAT, "n_indent", 0, 4),
        (CHAT, "t_max_predict_ms", -1, 100),
        (CHAT, "reasoning_format", "auto", "none"),
        (CHAT, "reasoning_budget_message", "", "Enough."),
        (CHAT, "reasoning_budget_tokens", -1, -2),
        (CHAT, "echo", False, True),
        (CHAT, "samplers", [], ["top_k", "lucky"]),
        (PLAIN, "thinking_budget_tokens", -1, 5),
        (PLAIN, "post_sampling_probs", False, True),
        (PLAIN, "response_format", {"type": "text"}, {"type": "json_object"}),
        (RESPONSES, "n", 1, 2),
        (RESPONSES, "reasoning", {"mode": "standard"}, {"mode": "pro"}),
        (RESPONSES, "reasoning", {"experimental": {}}, {"experimental": {"persistent": {"a": 1}}}),
        (RESPONSES, "prompt_cache_options", {"prewarm": False}, {"prewarm": True}),
        (RESPONSES, "tools", [], [{"type": "web_search"}]),
    ]:
        refused = await post(route, **{field: on})
        assert refused.status_code == 400, field
        assert refused.json()["error"]["param"].startswith(field)
        (await post(route, **{field: off})).raise_for_status()
    assert {job.sampling for job in parrot.jobs} == {Sampling(seed=1)}


async def test_samplers_gives_the_steps_and_their_order(post, parrot):
    await post(
        PLAIN, samplers=["temp", "top-k", "tfs_z", "typical_p", "nucleus", "typ_p", "infill"]
    )
    await post(PLAIN, samplers="edsakt")
    assert [job.sampling for job in parrot.jobs] == [
        Sampling(seed=1, order="tkypi", infill=True),
        Sampling(seed=1, order="edskt"),
    ]


@pytest.mark.parametrize("route", [CHAT, RESPONSES, PLAIN])
async def test_every_route_takes_llama_cpps_samplers_and_forms(post, parrot, route):
    given = {"typical_p": 0.9, "top_n_sigma": 2, "xtc_probability": 0.5, "xtc_threshold": 0.2}
    given |= {"dynatemp_range": 0.3, "dynatemp_exponent": 2, "min_keep": 2, "dry_base": 2}
    given |= {"dry_multiplier": 0.8, "dry_allowed_length": 3, "dry_penalty_last_n": -1}
    given |= {"dry_sequence_breakers": ("\n",), "grammar": 'root ::= "1"'}
    parrot.says = "1"
    (await post(route, **given)).raise_for_status()
    (await post(route, json_schema={"const": 1})).raise_for_status()
    assert parrot.jobs[0].sampling == Sampling(seed=1, **given)
    assert [b"const" in job.constraint for job in parrot.jobs if job.constraint] == [False, True]


async def test_a_models_own_grammar_yields_to_any_form_that_a_request_gives(post, parrot):
    parrot.says, parrot.settings = "1", replace(parrot.settings, grammar='root ::= "1"')
    tools = [{"type": "function", "function": function("read")}]
    json_object = {"type": "json_object"}
    for fields in {}, {"json_schema": {}}, {"response_format": json_object}, {"tools": tools}:
        (await post(CHAT, **fields)).raise_for_status()
    assert [bool(job.sampling.grammar) for job in parrot.jobs] == [True, False, False, False]
    with pytest.raises(UsageError, match="settings of parrot: The grammar cannot be read"):
        await with_form(replace(parrot.settings, grammar="root ::= a"), parrot.tokenizer)


async def test_llama_cpps_other_names_are_read(post):
    answer = (await post(PLAIN, n_cmpl=2, max_completion_tokens=3)).json()
    assert (len(answer["choices"]), answer["usage"]["completion_tokens"]) == (2, 6)


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
async def test_only_a_strict_tool_is_refused_for_its_schema(post, route):
    def tools(strict):
        flat = function("sort", parameters=UNIQUE, strict=strict)
        return [flat if route == RESPONSES else {"type": "function", "function": flat}]

    refused = await post(route, tools=tools(True))
    assert (refused.status_code, "strict tool 'sort'" in refused.text) == (400, True)
    (await post(route, tools=tools(False))).raise_for_status()


async def test_verbosity_and_a_formats_description_reach_the_model(post, parrot):
    form = {"type": "json_schema", "schema": {}, "description": "A recipe."}
    parrot.says = "1"
    await post(CHAT, verbosity="low", response_format={"type": "json_schema", "json_schema": form})
    assert "system\nKeep your answers brief.\nThe answer's format: A recipe." in parrot.prompt()
    await post(RESPONSES, text={"verbosity": "low", "format": form})
    assert parrot.jobs[0].prompt == parrot.jobs[1].prompt
    await post(CHAT, verbosity="medium")
    assert "system" not in parrot.prompt()


@pytest.mark.parametrize(
    ("updates", "offered"),
    [
        ([{"add": [{"definition": function("third")}]}], "first second third"),
        ([{"remove": [function("first")]}], "second"),
        ([{"replace": []}, {"add": [{"reference": function("first")}]}], "first"),
        ([{"replace": [{"definition": function("third")}]}], "third"),
    ],
)
async def test_an_update_changes_the_tools(post, parrot, updates, offered):
    tools = [function("first"), function("second"), function("x", allowed_callers=["programmatic"])]
    items = [{"type": "configuration_update", "tools": update} for update in updates]
    (await post(RESPONSES, tools=tools, input=[*items, *HELLO])).raise_for_status()
    assert [tool.name for tool in parrot.jobs[0].brief.tools] == offered.split()


async def test_biases_are_counted_before_they_are_read(post):
    response = await post(CHAT, logit_bias=[[1, True]] * 100_001)
    assert response.json()["error"]["code"] == "limit_exceeded"


async def test_unknown_fields_become_no_objects(http):
    body = json.dumps(ASK[RESPONSES] | {f"k{n}": 1 for n in range(100_000)}).encode()
    (await http.post(RESPONSES, json=ASK[RESPONSES])).raise_for_status()
    tracemalloc.start()
    try:
        (await http.post(RESPONSES, content=body)).raise_for_status()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(body)


async def test_a_body_of_many_lines_is_echoed_on_one(http):
    body = '{"input": "Hi", "stream": true, "metadata": {\n"a":\n"b c"\n}, "temperature": null}'
    _, data, *_ = (await http.post(RESPONSES, content=body)).text.split("\n")
    assert '"metadata":{"a":"b c"}' in data
