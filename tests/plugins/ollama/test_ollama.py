"""Through Ollama's official client."""

import math
from itertools import pairwise

import ollama
import pytest
from msgspec.structs import replace

from harness import tiny_models
from harness.lab import until
from harness.parrot import READ, Parrot, qwen, serving
from stagemesh import Sampling, StageStatus
from stagemesh_ollama.options import Named

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": READ}}]
IMAGE = {"role": "user", "content": "See", "images": [b"picture"]}


@pytest.fixture
def parrot(smol):
    return qwen(smol)


@pytest.fixture
async def http(parrot):
    async with serving(parrot) as client:
        yield client


@pytest.fixture
async def client(http):
    async with ollama.AsyncClient(str(http.base_url), trust_env=False) as client:
        yield client


async def test_an_answer_is_the_same_streamed_and_whole_and_goes_back_as_history(client, parrot):
    whole = await client.chat("parrot:latest", HELLO, tools=TOOLS, think=True)
    parts = [each async for each in await client.chat("parrot", HELLO, tools=TOOLS, stream=True)]
    for each in ([whole], parts):
        messages = [part.message for part in each]
        assert "".join(message.thinking or "" for message in messages).strip() == "Hm."
        assert "".join(message.content for message in messages).strip() == "Sure."
        calls = [call.function.arguments for m in messages for call in m.tool_calls or ()]
        assert calls == [{"path": "a.py"}, {"path": "b.py"}]
        assert [part.done for part in each] == [False] * (len(each) - 1) + [True]
        assert each[-1].prompt_eval_count == len(parrot.jobs[0].prompt)

    results = [{"role": "tool", "tool_name": "read", "content": f"print({n})"} for n in (1, 2)]
    await client.chat("parrot", [IMAGE, whole.message, *results], tools=TOOLS, think=False)
    parts = ["image here was left out", '{"path": "b.py"}', "response>\nprint(1)", "print(2)"]
    places = [parrot.prompt().index(part) for part in parts]
    assert places == sorted(places)
    assert parrot.prompt().endswith("<think>\n\n</think>\n\n")


async def test_options_and_a_format_reach_the_job(client, parrot):
    given = {"temperature": 0.5, "top_k": 3, "repeat_last_n": 9, "seed": 7}
    options = given | {"num_predict": 2, "num_ctx": 2048, "num_gpu": 1, "mirostat": 0}
    answer = await client.chat("parrot", HELLO, format=READ, options=options)
    assert (parrot.jobs[0].sampling, answer.done_reason) == (Sampling(**given), "length")
    assert b"path" in parrot.jobs[0].constraint


async def test_generate_uses_the_template_unless_it_is_raw(client, parrot):
    parrot.says = "One, two."
    answer = await client.generate("parrot", "Count", system="Be brief.", options={"stop": [","]})
    assert (answer.response, answer.done_reason) == ("One", "stop")
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nCount" in parrot.prompt()
    answer = await client.generate("parrot", "Count", raw=True, logprobs=True, top_logprobs=1)
    assert parrot.prompt() == "Count"
    assert "".join(each.top_logprobs[0].token for each in answer.logprobs) == "One, two."


async def test_a_long_text_is_cut_to_be_embedded_unless_it_may_not_be(client, parrot):
    answer = await client.embed("parrot", ["a", "a " * 5000])
    assert answer.embeddings[0] == pytest.approx([0.6, 0.8])
    assert answer.prompt_eval_count == 1 + parrot.context
    assert (await client.embed("parrot", "a", dimensions=1)).embeddings == [[1.0]]
    with pytest.raises(ollama.ResponseError, match="too long"):
        await client.embed("parrot", "a " * 5000, truncate=False)


async def test_whole_numbers_may_have_a_point_and_every_sampler_is_an_option(http, parrot):
    given = {"top_k": 40.0, "seed": 7.0, "typical_p": 0.9, "dry_sequence_breakers": [";"]}
    options = given | {"num_predict": 2.0, "num_ctx": 2048.0, "unheard_of": 1, "top_p": None}
    answer = await http.post("/api/chat", json={"messages": HELLO, "options": options})
    assert (answer.status_code, parrot.jobs[0].max_tokens) == (200, 2)
    assert parrot.jobs[0].sampling == Sampling(**given | {"dry_sequence_breakers": (";",)})


async def test_a_thinking_message_is_the_next_answer_s_reasoning(client, parrot):
    call = {"function": {"name": "read", "arguments": {"path": "a.py"}}}
    thought = [{"role": "thinking", "content": text} for text in ("Let me ", "look.")]
    steps = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    await client.chat("parrot", [*HELLO, *thought, *steps], tools=TOOLS)
    assert "assistant\n<think>\nLet me look.\n</think>\n\n<tool_call>" in parrot.prompt()


async def test_a_context_is_returned_taken_back_and_cut_when_it_is_full(client, parrot):
    parrot.says, parrot.context = "Yes.", 128
    first = await client.generate("parrot", "One")
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    before = parrot.prompt()
    await client.generate("parrot", "Two", context=first.context)
    assert parrot.prompt() == f"{before}Yes.<|endoftext|>{before.replace('One', 'Two')}"
    last = await client.generate("parrot", "Three", context=first.context * 20)
    assert (last.response, "Three" in parrot.prompt()) == ("Yes.", True)
    assert 2 * len(first.context) < len(last.context) < 128
    assert (await client.generate("parrot", "One", raw=True)).context is None


@pytest.mark.parametrize("agent", [False, True])
async def test_a_chat_loses_its_oldest_turns_and_seldom_its_start(agent):
    parrot, drops = Parrot("Yes."), []
    parrot.context = 512
    body = {"messages": [{"role": "system", "content": "Be brief."}, *HELLO], "stream": False}
    async with serving(parrot) as http:
        for turn in range(40):
            asked = {"role": "tool" if agent else "user", "content": f"Number {turn}, then."}
            body["messages"] += [{"role": "assistant", "content": "Yes."}, asked]
            reply = (await http.post("/api/chat", json=body)).json()
            drops.append(reply.get("dropped_messages", 0))
            lines = parrot.prompt().splitlines()
            assert len(lines) - 1 == len(body["messages"]) - drops[-1]
            assert (lines[0], lines[1][:5]) == ("system: Be brief.", "user:")
            assert lines[-2].endswith(asked["content"])
            assert reply["done_reason"] == "stop"
        huge = [*body["messages"], {"role": "user", "content": "word " * 200}]
        for more in ({"truncate": False}, {"messages": huge}):
            assert "too long" in (await http.post("/api/chat", json=body | more)).json()["error"]
    assert drops[9] == 0 < drops[15]
    assert sum(earlier != later for earlier, later in pairwise(drops)) <= 8


async def test_every_text_gets_a_vector_however_many_and_by_the_older_route():
    parrot = Parrot()
    async with serving(parrot) as http:
        body = {"input": ["a", "", *["ab"] * 2046, "abc"]}
        vectors = (await http.post("/api/embed", json=body)).json()["embeddings"]
        assert [round(y / x * 3 / 4) for x, y in vectors] == [1, 1, *[2] * 2046, 3]
        for prompt, vector in {"a": [0.6, 0.8], "": []}.items():
            answer = await http.post("/api/embeddings", json={"prompt": prompt})
            assert answer.json() == {"embedding": vector}


@pytest.mark.parametrize("abilities", [(), ("infill",)])
async def test_show_has_what_continue_looks_for_and_ps_the_memory_on_gpus(abilities):
    status = (parrot := Parrot()).status()
    stage = StageStatus(node="a", node_id="0", layer_start=0, layer_end=1, memory=9)
    model = replace(status.models[0], abilities=abilities, stages=(stage,), vram=6)
    parrot.status = lambda: replace(status, models=(model,))
    async with serving(parrot) as http:
        shown = (await http.post("/api/show", json={"name": "parrot"})).json()
        (running,) = (await http.get("/api/ps")).json()["models"]
    assert shown["parameters"].split() == ["num_ctx", "4096"]
    assert (".Suffix" in shown["template"]) == bool(abilities)
    assert (running["size"], running["size_vram"]) == (9, 6)
    assert len(bytes.fromhex(running["digest"])) == 32


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat", {"messages": HELLO, "options": {"mirostat": 2}}, "options.mirostat"),
        ("chat", {"messages": [IMAGE | {"images": ["AA=="]}]}, "messages[0].images"),
        ("chat", {"messages": [{"role": "narrator"}]}, "messages[0].role"),
        ("chat", {"messages": HELLO, "keep_alive": "soon"}, "keep_alive"),
        ("chat", {"messages": HELLO, "_debug_render_only": True}, "_debug_render_only"),
        ("chat", {"messages": HELLO, "format": {"type": "array", "uniqueItems": True}}, "unique"),
        ("chat", {"messages": HELLO, "options": {"top_k": 1.5}}, "options.top_k"),
        ("generate", {"prompt": "a", "context": [-1]}, "context holds token -1"),
        ("generate", {"prompt": "a", "width": 64}, "width"),
        ("generate", {"prompt": "a", "raw": True, "think": True}, "think"),
        ("generate", {"prompt": "a", "context": [1], "raw": True}, "context"),
        ("generate", {"prompt": "a", "raw": True, "format": "json"}, "format"),
        ("generate", {"prompt": "a", "suffix": "b"}, "fill-in-the-middle"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400_that_names_it(http, route, body, cause):
    answer = await http.post(f"/api/{route}", json=body)
    assert (answer.status_code, cause in answer.json()["error"]) == (400, True)


async def test_a_failure_in_mid_stream_is_raised_by_the_client(client, parrot):
    parrot.fails_after = 3
    with pytest.raises(ollama.ResponseError, match="A stage was lost"):
        async for _ in await client.chat("parrot", HELLO, stream=True):
            pass


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (None, None),
        (0, 0),
        ("0", 0),
        ("1h30m", 5400),
        ("1.5s", 1.5),
        ("-1m", math.inf),
        ("1m500ms", 60.5),
        ("+.5h", 1800),
        ("-0s", 0),
        ("-1h30m", math.inf),
    ],
)
def test_a_time_to_live_is_seconds_or_a_duration(given, seconds):
    assert replace(Named(), keep_alive=given).seconds == seconds


def test_a_model_is_pulled_loaded_on_request_and_let_go(lab, tmp_path):
    node = lab.serve(tiny_models.sliding(tmp_path / "first.gguf"), "--ctx-size", 256)
    second = tiny_models.sliding(tmp_path / "second.gguf")
    with ollama.Client(node.url, trust_env=False) as client:

        def loaded():
            return [model.model for model in client.ps().models]

        assert list(client.pull(str(second), stream=True))[-1].status == "success"
        with pytest.raises(ollama.ResponseError, match=r"absent\.gguf"):
            client.pull(str(tmp_path / "absent.gguf"))
        assert [model.model for model in client.list().models] == ["first", "second"]
        shown = client.show("FIRST:latest")
        assert shown.modelinfo["gemma3.context_length"] == 256
        assert shown.capabilities == ["completion"]
        assert loaded() == ["first"]

        assert client.generate("second", keep_alive="1h").done_reason == "load"
        (left,) = [each["expires_in"] for each in node.status()["models"] if each["on_request"]]
        assert 1800 < left <= 3600
        assert client.generate("second", "w1", options={"num_predict": 3}, keep_alive=0).response
        until(lambda: loaded() == ["first"], "the second model to be unloaded", polls=600)
