import re
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import anyio
import openai
import pytest
from msgspec.structs import replace

from stagemesh import counts
from stagemesh.runtime.answering import limits, shape
from stagemesh.runtime.http import bodies, connections, server
from stagemesh_openai import free_form, tools
from stagemesh_openai.choices import MAX_CHOICES

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated")]


async def test_models_are_listed_and_found_by_id(client):
    assert [model.id async for model in client.models.list()] == ["parrot"]
    assert (await client.models.retrieve("parrot")).id == "parrot"
    with pytest.raises(openai.NotFoundError, match="org/absent"):
        await client.models.retrieve("org/absent")


async def test_a_replica_that_is_loading_does_not_hide_the_context(client, parrot):
    status = parrot.status()
    loading = replace(status.models[0], state="loading", head="b", ctx_size=0)
    parrot.status = lambda: replace(status, models=(*status.models, loading))
    assert [model.max_model_len async for model in client.models.list()] == [parrot.context]


@pytest.mark.parametrize(
    ("prompt", "count"), [("a", 1), ([81], 1), (["a", "a"], 2), ([[81], [81]], 2)]
)
async def test_a_prompt_is_text_or_tokens_or_a_list_of_either(client, parrot, prompt, count):
    parrot.says = "Yes."
    answer = await client.completions.create(model="parrot", prompt=prompt, n=2)
    assert [choice.text for choice in answer.choices] == ["Yes."] * count * 2
    assert ({tuple(job.prompt) for job in parrot.jobs}, answer.usage.prompt_tokens) == (
        {(81,)},
        count,
    )


async def test_one_bad_prompt_refuses_the_stream_before_it_starts(client, parrot):
    with pytest.raises(openai.BadRequestError):
        await client.completions.create(model="parrot", prompt=["a", ""], stream=True)
    assert parrot.running == 0


async def test_a_completion_echoes_or_scores(client, parrot):
    parrot.says = " is here"
    ask = {"model": "parrot", "prompt": "It"}
    assert (await client.completions.create(**ask, echo=True)).choices[0].text == "It is here"
    scores = (await client.completions.create(**ask, logprobs=1)).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == ([" is", " here"], [0, 3])
    assert scores.top_logprobs[0] == {" is": -0.5}


async def test_embeddings_are_the_same_packed_and_plain(http):
    async with openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none") as client:
        for form in (openai.omit, "float"):  # left to itself, the SDK asks for base64
            answer = await client.embeddings.create(model="parrot", input="a", encoding_format=form)
            assert answer.data[0].embedding == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("ids", [[81], [[81], [82]], ["a", [81]]])
async def test_token_ids_are_embedded_only_if_they_are_said_to_be_the_models(http, parrot, ids):
    refused = await http.post("/v1/embeddings", json={"input": ids})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input")
    assert "check_embedding_ctx_length=False" in refused.text
    await http.post("/v1/embeddings", json={"input": ids, "model_token_ids": True})
    assert list(parrot.jobs[0].prompt) == [81]


async def test_a_character_may_lie_across_the_parts_of_a_long_list_of_tokens(http):
    text = 'a"' + "ꙮ" * 3000
    tokens = (await http.post("/tokenize", json={"content": text})).json()["tokens"]
    for given, content in ((tokens, text), (tokens[:-1], text[:-1] + "\ufffd"), ([], "")):
        assert (await http.post("/detokenize", json={"tokens": given})).json()["content"] == content


async def test_text_comes_back_from_its_tokens(http):
    text = "ꙮ a\0<|im_end|>"
    found = (await http.post("/tokenize", json={"content": text, "with_pieces": True})).json()
    assert found["tokens"][0]["piece"] == [0xEA]
    assert found["tokens"][-1] == {"id": 2, "piece": "<|im_end|>"}
    ids = [token["id"] for token in found["tokens"]]
    assert (await http.post("/detokenize", json={"tokens": ids})).json() == {"content": text}


async def test_a_long_text_is_tokenized_in_parts_with_turns_for_others_between(http, parrot):
    spelt, turns = [], []
    piece, text = parrot.tokenizer.piece, "1" * 40_000

    async def count_turns():
        while True:
            turns.append(len(spelt))
            await anyio.lowlevel.checkpoint()

    with patch.object(parrot.tokenizer, "piece", lambda token: spelt.append(token) or piece(token)):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(count_turns)
            found = await http.post("/tokenize", json={"content": text, "with_pieces": True})
            tasks.cancel_scope.cancel()
    assert "".join(token["piece"] for token in found.json()["tokens"]) == text
    assert max(later - earlier for earlier, later in pairwise([*turns, len(text)])) < 5000
    assert (await http.post("/tokenize", json={"content": ""})).json() == {"tokens": []}


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text(encoding="utf-8")
    stated = re.findall(r"\d[\d,]*\b", manual.partition("## Limits")[2])
    assert [int(number.replace(",", "")) for number in stated] == [
        limits.MAX_BODY_BYTES >> 20,
        limits.MAX_TEXT_BYTES >> 20,
        shape.MAX_NESTING,
        shape.MAX_CONTAINERS,
        shape.MAX_STRINGS,
        shape.MAX_VALUES,
        counts.MAX_MESSAGES,
        counts.MAX_PARTS,
        counts.MAX_TOOLS,
        tools.MAX_NAME,
        free_form.MAX_GRAMMAR >> 10,
        limits.MAX_SCHEMA_BYTES >> 10,
        counts.MAX_STOPS,
        counts.MAX_STOP_CHARACTERS,
        MAX_CHOICES,
        limits.MAX_LOGPROBS,
        counts.MAX_BIASES,
        counts.MAX_INPUTS,
        limits.MAX_IMAGES,
        limits.MAX_IMAGE_BYTES >> 20,
        connections.MAX_CONNECTIONS,
        429,
        server.MAX_HEADER_BYTES >> 10,
        connections.HEADER_SECONDS,
        connections.IDLE_SECONDS,
        bodies.MAX_HELD_BYTES >> 20,
        shape.VALUE_BYTES,
        shape.CONTAINER_BYTES,
        bodies.SMALL_BYTES >> 10,
        429,
        bodies.PAUSE_SECONDS,
        bodies.SLOWEST_UPLOAD // 1000,
        408,
        429,
        connections.UNREAD_SECONDS,
        connections.MAX_UNREAD_BYTES >> 20,
        bodies.RESERVE_BYTES >> 20,
    ]
