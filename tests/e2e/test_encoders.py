"""A real embedding model and a real reranker on one node, and a tiny decoder on two."""

from concurrent.futures import ThreadPoolExecutor

import anyio
import gguf
import numpy as np
import ollama
import openai
import pytest

from harness import tiny_models
from harness.lab import Lab
from stagemesh.runtime.weights.store import ModelStore, paths_of
from stagemesh_llama.backend import LlamaBackend

REFS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "ranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
TEXTS = ["A cat sleeps on the sofa.", "Shares fell on Monday.", "The kitten naps on a couch."]
LONG = "word " * 600


@pytest.fixture(scope="module")
def node(model_cache, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("encoders"), []
    for name, ref in REFS.items():
        model = anyio.run(LlamaBackend().resolve, ref, ModelStore(model_cache), lambda *_: None)
        (link := folder / f"{name}.gguf").symlink_to(
            max(paths_of(model), key=lambda path: path.stat().st_size)
        )
        flags += ["--model", link]
    with Lab(folder) as lab:
        node = lab.start("a", *flags, "--ctx-size", 4096).wait()
        node.lab = lab
        yield node


def embed(node, texts, model="embedder", **fields):
    with openai.OpenAI(base_url=f"{node.url}/v1", api_key="none") as client:
        answer = client.embeddings.create(model=model, input=texts, **fields)
    assert [each.index for each in answer.data] == list(range(len(texts)))
    return np.array([each.embedding for each in answer.data])


def rerank(node, **body):
    answer = node.http("POST", "/v1/rerank", json={"model": "ranker"} | body)
    return answer.raise_for_status().json()


def windows(node):
    return sum(model["counters"]["windows"] for model in node.status()["models"])


def test_like_texts_are_near_at_any_length_of_vector(node):
    whole, short = embed(node, TEXTS), embed(node, TEXTS, dimensions=128)
    assert whole.shape == (3, 384)
    assert whole[0] @ whole[2] > 0.6 > 0.2 > whole[0] @ whole[1]
    assert np.linalg.norm(whole, axis=1) == pytest.approx(1)
    start = whole[:, :128]
    assert short == pytest.approx(start / np.linalg.norm(start, axis=1, keepdims=True), abs=1e-6)


def test_many_texts_share_windows_and_get_the_vectors_that_they_get_alone(node):
    texts = [f"Text number {n}{', and so on' * (n % 3)}." for n in range(96)]
    texts.insert(50, "word " * 510)
    before, together = windows(node), embed(node, texts)
    assert windows(node) - before == 5
    with ThreadPoolExecutor(6) as threads:
        alone = list(threads.map(lambda text: embed(node, [text])[0], texts[44:56]))
    assert (together[44:56] == alone).all()


def test_ollamas_client_has_a_long_text_cut_before_its_last_mark(node):
    client = ollama.Client(node.url, trust_env=False)
    answer = client.embed("embedder", [LONG, LONG * 2000])
    assert answer.prompt_eval_count == 2 * 512
    assert np.array(answer.embeddings) == pytest.approx(embed(node, ["word " * 510] * 2), abs=1e-6)
    assert client.show("embedder").capabilities == ["embedding"]


def test_an_encoder_that_is_only_stored_is_listed_as_one(lab, node):
    other = lab.node("other", "--no-default-model")
    client = ollama.Client(other.url, trust_env=False)
    for name in REFS:
        client.pull(str(node.lab.folder / f"{name}.gguf"))
    listed = {model.model: (model.details.family, model.size) for model in client.list().models}
    served = node.status()["models"]
    assert listed == {model["id"]: ("bert", model["weight_bytes"]) for model in served}
    assert [client.show(name).capabilities for name in REFS] == [["embedding"], ["rerank"]]
    assert not other.status()["models"]


def test_the_document_that_answers_the_query_comes_first(node):
    documents = ["Berlin has many museums.", {"text": "Berlin has 3.5 million inhabitants."}, ""]
    ask = {"query": "How many people live in Berlin?", "documents": documents}
    results = rerank(node, **ask)["results"]
    assert [result["index"] for result in results] == [1, 0, 2]
    best = rerank(node, **ask, top_n=1, return_documents=True)
    assert best["results"] == [results[0] | {"document": documents[1]}]
    cut = rerank(node, query="a", documents=[LONG], truncate=True)
    assert cut == rerank(node, query="a", documents=["word " * 508]) | {"id": cut["id"]}
    assert cut["usage"]["total_tokens"] == 512


def test_coheres_route_cuts_documents_and_scores_from_0_to_1(node):
    ask = {"model": "ranker", "query": "Which word?", "documents": [LONG]}
    cut = node.http("POST", "/v2/rerank", json=ask | {"max_tokens_per_doc": 3}).json()["results"]
    (own,) = rerank(node, **ask | {"documents": ["word " * 3]})["results"]
    assert cut[0]["relevance_score"] == pytest.approx(1 / (1 + np.exp(-own["relevance_score"])))
    assert node.http("POST", "/v2/rerank", json=ask).json()["usage"]["total_tokens"] == 512


def test_scores_and_vectors_are_those_of_transformers(node):
    documents = ["The bakery opens at seven every morning.", "Parking is free on Sundays. " * 2]
    results = rerank(node, query="When does the bakery open?", documents=documents)["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == pytest.approx([8.35, -11.12], abs=0.02)
    apple, towel = embed(node, ["사과", "수건"])
    assert apple @ towel == pytest.approx(0.78, abs=0.01)


def test_a_request_with_no_model_means_the_first_that_can_answer_it(node):
    assert rerank(node, model=None, query="a", documents=["b"])["model"] == "ranker"


def test_a_context_that_was_meant_for_a_chat_model_is_cut_with_a_warning(node):
    assert [model["ctx_size"] for model in node.status()["models"]] == [512, 512]
    assert "this encoder takes only 512 tokens" in node.log()


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
PAIR = {"query": "a", "documents": ["b"]}


@pytest.mark.parametrize(
    ("route", "model", "body", "cause"),
    [
        ("/v1/chat/completions", "embedder", CHAT, "cannot generate text. It is an embedding"),
        ("/v1/messages", "ranker", CHAT | {"stream": True}, "It is a reranker, for /v1/rerank"),
        ("/api/generate", "embedder", {"prompt": "a"}, "for /v1/embeddings"),
        ("/v1/embeddings", "ranker", {"input": "a"}, "ranker cannot embed"),
        ("/v1/rerank", "embedder", PAIR, "embedder cannot rerank"),
        ("/v1/embeddings", "embedder", {"input": ["a", LONG]}, "input[1] is too long: 602 tokens"),
        ("/v1/embeddings", "embedder", {"input": LONG * 2000}, "too long: at least"),
        ("/v1/embeddings", "embedder", {"input": ["a", ""]}, "input[1] is empty"),
        ("/v1/embeddings", "embedder", {"input": "a", "dimensions": 385}, "have only 384"),
        ("/v1/embeddings", "embedder", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", "embedder", {"input": [[9906, 99999]]}, "check_embedding_ctx_length"),
        ("/v1/rerank", "ranker", PAIR | {"documents": ["a", LONG]}, "documents[1] is too long"),
        ("/v1/rerank", "ranker", PAIR | {"documents": []}, "documents is empty"),
        ("/v1/rerank", "ranker", PAIR | {"documents": ["a"] * 2049}, "the limit is 2048"),
        ("/v1/rerank", "ranker", PAIR | {"query": ""}, "query is empty"),
        ("/v1/rerank", "ranker", PAIR | {"query": LONG, "truncate": True}, "no room for a doc"),
        ("/v1/rerank", "ranker", {"query": " " * 9000, "documents": [""] * 2000}, "16 MiB"),
        ("/v1/rerank", "ranker", PAIR | {"rank_fields": ["a"]}, "rank_fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_answered_is_told_why(node, route, model, body, cause):
    answer = node.http("POST", route, json=body | {"model": model})
    assert answer.status_code == 400
    assert cause in answer.text


def test_a_split_decoder_embeds_long_and_short_texts_and_again_once_its_worker_is_lost(
    lab, tmp_path
):
    path = tiny_models.dense(tmp_path / "last.gguf", {"pooling_type": int(gguf.PoolingType.LAST)})
    head, worker = lab.split(path)
    texts = ["w1 w2", "w3 w4 " * 200, "w5"]
    split = embed(worker, texts, "last")
    assert len({*map(bytes, split)}) == 3
    worker.kill()
    assert (embed(head, texts, "last") == split).all()
    assert len(head.status()["models"][0]["stages"]) == 1
