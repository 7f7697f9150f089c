"""Images, through real nodes. The models are random: benchmarks/images.py asks a trained one."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import ollama
import openai
import psutil
import pytest
from PIL import Image

from harness import photos, tiny_models, tiny_projectors
from harness.lab import Lab, until
from harness.tiny_projectors import KINDS, noise, part_of, url_of
from stagemesh.runtime.serving.projecting import KEPT_BYTES

UPSTREAM = json.loads(Path(__file__).with_name("upstream_images.json").read_text("utf-8"))
"""What llama-server makes of `ASKED`, as `benchmarks/images.py tiny` has recorded it."""
CAT, DOG = tiny_projectors.TWO
ASKED = tiny_projectors.ASKED
WARM = {"temperature": 1, "seed": 1, "max_tokens": 100, "ignore_eos": True, "logprobs": True}


def text(words):
    return {"type": "text", "text": words}


def counters(node):
    return node.status()["models"][0]["counters"]


def said(answer):
    """With the log probabilities, any bit of which may show that an image was misread."""
    return answer["choices"][0]["logprobs"]["content"]


def next_turn(answer):
    turns = {"role": "user", "content": ASKED}, answer["choices"][0]["message"]
    return {"messages": [*turns, {"role": "user", "content": "w3 w4"}]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_model_sees_as_a_plain_one_and_as_upstream(lab, tmp_path, kind):
    model, _ = KINDS[kind](tmp_path)
    flags = "--speculative-strategy", "disabled", "--no-prefix-cache"
    plain = lab.start("plain", "--model", model, *flags)
    head, _ = lab.split(model)

    greedy = plain.wait().chat(ASKED, **tiny_projectors.GREEDY)
    assert greedy["usage"]["prompt_tokens"] == UPSTREAM[kind]["prompt_tokens"]
    assert tiny_projectors.chances(greedy) == pytest.approx(UPSTREAM[kind]["logprobs"], abs=0.02)

    first = head.chat(ASKED, **WARM)
    assert said(first) == said(plain.chat(ASKED, **WARM))
    assert first["timings"]["draft_n_accepted"] > 0
    encoded = counters(head)["tiles_encoded"]

    second = head.chat(None, **next_turn(first), **WARM)
    assert said(second) == said(plain.chat(None, **next_turn(first), **WARM))
    assert second["timings"]["cache_n"] >= first["usage"]["prompt_tokens"] - 8

    swapped = [ASKED[0], ASKED[3], ASKED[2], ASKED[1], ASKED[4]]
    with ThreadPoolExecutor() as threads:
        together = threads.map(lambda each: said(head.chat(each, **WARM)), [swapped, "w1", ASKED])
        alone = [said(plain.chat(each, **WARM)) for each in (swapped, "w1")]
        assert list(together) == [*alone, said(first)]
    assert alone[0] != said(first)
    assert counters(head)["tiles_encoded"] == encoded > 0
    assert (head.status()["models"][0]["exact"], counters(head)["failovers"]) == (True, 0)
    assert "no more drafts" not in head.log()


def streamed(node, interrupt=lambda: None):
    body = {"messages": [{"role": "user", "content": ASKED}], "stream": True} | WARM
    url, tokens = f"{node.url}/v1/chat/completions", []
    body["max_tokens"] = 1500
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=300) as response:
        for line in response.iter_lines():
            if line.startswith("data: {") and (found := json.loads(line[6:])["choices"][0]).get(
                "logprobs"
            ):
                if not tokens:
                    interrupt()
                tokens += found["logprobs"]["content"]
    return tokens


def test_an_answer_outlives_a_worker_and_then_its_head(lab, tmp_path):
    model, _ = tiny_projectors.deep(tmp_path)
    flags = "--model", model, "--speculative-strategy", "disabled", "--ctx-size", 2048
    head, worker = lab.split(model, *flags[2:])
    right, encoded = streamed(head), counters(head)["tiles_encoded"]
    assert streamed(head, worker.kill) == right
    assert (counters(head)["failovers"], counters(head)["tiles_encoded"]) == (1, encoded)

    heir = lab.node("c", *flags, "--join", head.token()).wait()
    until(lambda: len(head.status()["models"][0]["stages"]) == 2 and head.answers("/readyz"))
    assert streamed(heir, head.kill) == right
    assert "request handed on" in heir.log()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    model, projector = tiny_projectors.tiled(folder)
    with Lab(folder) as lab:
        node = lab.serve(
            model, "--mmproj", shutil.move(projector, tmp_path_factory.mktemp("apart"))
        )
        node.lab, node.model = lab, model
        yield node


def rows_for(node, content):
    return node.chat(content, max_tokens=1)["usage"]["prompt_tokens"]


def test_every_api_gives_the_model_the_same_prompt(node, mesh, tmp_path, monkeypatch):
    right = node.chat([part_of(CAT), text("w1")], max_tokens=4)
    answer, tokens = right["choices"][0]["message"]["content"], right["usage"]["prompt_tokens"]
    assert tokens > rows_for(node, "w1") + 64
    digits = base64.b64encode(CAT).decode()

    parts = [
        {"type": "input_image", "image_url": url_of(CAT)},
        {"type": "input_text", "text": "w1"},
    ]
    usage = (
        openai.OpenAI(base_url=f"{node.url}/v1", api_key="-")
        .responses.create(
            model="tiled", input=[{"role": "user", "content": parts}], max_output_tokens=16
        )
        .usage
    )
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (tokens, tokens - 1)

    source = {"type": "base64", "media_type": "image/png", "data": digits}
    turns = [{"role": "user", "content": [{"type": "image", "source": source}, text("w1")]}]
    messages = anthropic.Anthropic(base_url=node.url, api_key="-").messages
    assert messages.count_tokens(model="tiled", messages=turns).input_tokens == tokens
    usage = messages.create(model="tiled", messages=turns, max_tokens=1).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, tokens - 1)

    client, options = ollama.Client(node.url), {"temperature": 0, "num_predict": 4}
    turns = [{"role": "user", "content": "w1", "images": [CAT]}]
    assert client.chat("tiled", turns, options=options).message.content == answer
    assert client.generate("tiled", "w1", images=[CAT], options=options).response == answer
    assert "vision" in client.show("tiled").capabilities

    (file := tmp_path / "cat.png").write_bytes(CAT)
    monkeypatch.setenv("MESH_API_KEY", "-")  # or it is the operator, whose cache is its own
    before = counters(node)["cached_tokens"]
    assert mesh("chat", "--image", file, "w1", "--max-tokens", 1, "--url", node.url).code == 0
    assert counters(node)["cached_tokens"] - before == tokens - 1
    assert mesh("chat", "w1", "--image", tmp_path / "absent", "--url", node.url).code == 2

    (listed,) = node.http("GET", "/v1/models").json()["data"]
    assert listed["architecture"]["input_modalities"] == ["text", "image"]


def test_a_chat_with_a_phones_photos_is_read(node):
    files = [photos.jpeg(9248, 6936, 5 << 20), *(photos.jpeg(64, 48, 4 << 20) for _ in range(2))]
    files += photos.heic(600, 450), tiny_projectors.file_of(Image.new("RGB", (64, 48)), "BMP")
    before = counters(node)["tiles_encoded"]
    node.chat([*map(part_of, files), text("w1 🙂")], max_tokens=1)
    assert counters(node)["tiles_encoded"] - before >= len(files)


def test_a_screenshot_in_a_tool_result_is_read(node):
    def encoded_by(route, body):
        before = counters(node)["tiles_encoded"]
        node.http("POST", route, json=body).raise_for_status()
        return counters(node)["tiles_encoded"] - before

    source = {"type": "base64", "data": base64.b64encode(noise(7)).decode()}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
    turns = [
        {"role": "user", "content": "w1"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]},
        {"role": "user", "content": [result | {"content": [{"type": "image", "source": source}]}]},
    ]
    assert encoded_by("/v1/messages", {"messages": turns, "max_tokens": 1}) == 5
    output = [{"type": "input_image", "image_url": url_of(noise(8))}]
    items = [
        {"role": "user", "content": "w1"},
        {"type": "function_call", "call_id": "1", "name": "look"},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    assert encoded_by("/v1/responses", {"input": items, "max_output_tokens": 1}) == 5


def test_the_plan_counts_the_projector(node, lab):
    plain = lab.serve(node.model, "--mmproj", "none").status()["models"][0]
    (seeing,) = node.status()["models"]
    more = seeing["stages"][0]["memory"] - plain["stages"][0]["memory"]
    assert more > KEPT_BYTES + seeing["weight_bytes"] - plain["weight_bytes"] > KEPT_BYTES
    assert "images" not in plain["abilities"]


def test_a_model_that_is_only_stored_is_listed_as_taking_images(lab, tmp_path):
    def inputs(node):
        listed = node.http("GET", "/v1/models").json()["data"]
        return {model["id"]: model["architecture"]["input_modalities"] for model in listed}

    seeing, _ = tiny_projectors.tiled(tmp_path)
    a = lab.node("a", "--no-default-model")
    b = lab.node("b", "--join", a.token())
    for model in (seeing, tiny_models.dense(tmp_path / "plain.gguf")):
        ollama.Client(a.url).pull(str(model))
    until(lambda: len(inputs(b)) == 2)
    assert inputs(a) == inputs(b) == {"plain": ["text"], "tiled": ["text", "image"]}
    assert "vision" in ollama.Client(b.url).show("tiled").capabilities
    assert not a.status()["models"]

    blind = lab.node("c", "--no-default-model", "--mmproj", "none", "--cache-dir", a.cache_dir)
    assert inputs(blind)["tiled"] == ["text"]


def test_one_callers_images_are_not_kept_for_another(node):
    before = counters(node)["tiles_encoded"]
    for _ in range(2):
        node.chat([part_of(DOG)], cache_prompt=False, max_tokens=1)
    assert counters(node)["tiles_encoded"] - before == 10


@pytest.mark.parametrize("size", [(1, 1), (60, 1), (100, 4000)])
def test_an_image_of_any_shape_is_read(node, size):
    assert rows_for(node, [part_of(noise(0, size))]) > rows_for(node, "w1")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (lambda node: f"{node.url}/icon.svg", "is a link, and this server fetches none"),
        (lambda _: "", "has no data"),
        (lambda _: "data:image/png;base64,caté", "not valid base64"),
        (lambda _: url_of(b"GIF"), "not a PNG"),
        (lambda _: url_of(CAT[:-80]), "damaged"),
        (lambda _: url_of(noise(0, (200, 1))), "cannot scale it"),
    ],
)
def test_a_bad_image_is_a_400_that_names_it(node, url, cause):
    parts = [part_of(CAT), {"type": "image_url", "image_url": {"url": url(node)}}]
    body = {"messages": [{"role": "user", "content": parts}], "stream": True}
    response = node.http("POST", "/v1/chat/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "messages[0].content[1]")
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("count", "cause"),
    [(257, "the limit is 256"), (50, "prompt is too long"), (256, "in images up to")],
)
def test_too_many_images_are_refused_before_any_is_encoded(node, count, cause):
    body, before = (
        {"messages": [{"role": "user", "content": [part_of(noise(9))] * count}]},
        counters(node),
    )
    response = node.http("POST", "/v1/chat/completions", json=body)
    assert (response.status_code, counters(node)) == (400, before)
    assert cause in response.text


def test_a_projector_that_has_died_is_started_again(node):
    children = psutil.Process(node.process.pid).children()
    projector = max(
        (p for p in children if "stagemesh_llama.child" in p.cmdline()),
        key=lambda p: p.create_time(),
    )
    generation = node.status()["models"][0]["generation"]
    projector.kill()
    until(lambda: projector.status() == psutil.STATUS_ZOMBIE)
    assert rows_for(node, [part_of(noise(10))]) > 64
    assert node.status()["models"][0]["generation"] == generation


def test_another_models_projector_is_refused_if_named_and_else_left_out(lab, tmp_path):
    _, projector = tiny_projectors.tiled(tmp_path)
    model = tiny_models.dense(tmp_path / "tiled.gguf")
    node, named = (
        lab.start("a", "--model", model),
        lab.start("b", "--model", model, "--mmproj", projector),
    )
    assert until(lambda: named.process.poll() or named.answers("/readyz")) == 2
    assert "it was made for another model" in named.log()
    assert "will read only text" in node.wait().log()
    response = node.http(
        "POST", "/v1/chat/completions", json={"messages": [{"role": "user", "content": ASKED}]}
    )
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        "messages[0].content[1]",
    )
