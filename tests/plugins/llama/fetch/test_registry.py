import json
from pathlib import Path

import pytest

from stagemesh import UsageError
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.testing import FakeBackend
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.fetch import download, refs
from stand_in_registry import StandInRegistry

WEIGHTS = b"GGUF" + bytes(range(256)) * 40


@pytest.fixture(scope="module")
def listening():
    with StandInRegistry() as registry:
        yield registry


@pytest.fixture
def registry(listening, monkeypatch):
    monkeypatch.setattr(download, "RETRY_SECONDS", ())
    listening.redirect(monkeypatch)
    listening.status, listening.sent, listening.hang_up_after = None, 0, None
    listening.publish("tiny:1b", model=WEIGHTS)
    return listening


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "store")


def fetch(ref, store):
    (path,) = refs.fetch(ref, store, lambda *_: None)
    return path


def test_a_model_comes_with_its_projector_adapter_system_prompt_and_parameters(registry, store):
    params = {"temperature": 0.5, "top_k": 20.0, "stop": ["<|end|>"], "num_ctx": 4096, "odd": 1}
    layers = {"projector": b"GGUF sees", "adapter": b"GGUF tuned", "template": "{{ .Prompt }}"}
    layers |= {"messages": [{"role": "user", "content": "Hi"}], "license": "Some licence"}
    registry.publish("me/all:latest", model=WEIGHTS, system="Sé brève.", params=params, **layers)
    path = fetch(ref := "ollama.com/me/all", store)
    found = refs.published(ref, store)
    preset = found.preset
    assert path.read_bytes() == WEIGHTS
    assert Path(refs.side_files(ref, [path], store)["mmproj"]).read_bytes() == b"GGUF sees"
    assert [Path(each.ref).read_bytes() for each in preset.adapters] == [b"GGUF tuned"]
    assert (preset.name, preset.system, preset.messages[0].content) == ("me/all", "Sé brève.", "Hi")
    assert preset.parameters == {"temperature": 0.5, "top_k": 20, "stop": ["<|end|>"]}
    assert [note.split(" is ")[0] for note in found.notes] == ["num_ctx", "odd", "The template"]
    assert sorted(refs.held(ref, store)) == sorted(store.made())


def test_another_registry_is_named_as_ollama_names_it(registry, store, monkeypatch):
    monkeypatch.setenv("STAGEMESH_OLLAMA_REGISTRY", "not asked")
    assert fetch(f"{registry.url}/library/tiny:1b", store).read_bytes() == WEIGHTS
    with pytest.raises(UsageError, match="The registry not asked is not a URL"):
        fetch("tiny:1b", store)


def test_an_interrupted_pull_goes_on_where_it_stopped(registry, store):
    registry.hang_up_after = 3000
    with pytest.raises(UsageError, match="stopped after 3,000 bytes"):
        fetch("tiny:1b", store)
    registry.hang_up_after = None
    assert (fetch("tiny:1b", store).read_bytes(), registry.sent) == (WEIGHTS, len(WEIGHTS))


def test_a_blob_that_differs_from_its_digest_is_not_kept(registry, store):
    digest = next(key for key, blob in registry.blobs.items() if blob == WEIGHTS)
    registry.blobs[digest] = WEIGHTS[:-1] + b"!"
    with pytest.raises(UsageError, match=r"arrived damaged.*SHA-256"):
        fetch("tiny:1b", store)
    assert store.size() < 1000


def test_a_pulled_name_keeps_its_weights_and_needs_no_network(registry, store):
    path = fetch("tiny:1b", store)
    registry.publish("tiny:1b", model=b"GGUF newer")
    registry.status = 500
    assert fetch("tiny:1b", store) == path
    registry.status = None
    path.unlink()
    assert fetch("tiny:1b", store).read_bytes() == WEIGHTS


def test_another_backend_keeps_its_own_tagged_names(tmp_path):
    plugins = Plugins(backends=[llama := LlamaBackend(), fake := FakeBackend(tmp_path)])
    assert [plugins.backend_for(ref) for ref in ("fake:1b", "tiny:1b")] == [fake, llama]


@pytest.mark.anyio
async def test_a_model_that_cannot_be_read_is_refused_by_its_start(registry, store):
    with pytest.raises(UsageError, match="layout of its own"):
        await LlamaBackend().resolve("tiny:1b", store, lambda *_: None)
    assert store.size() == 0


ESCAPING = {"mediaType": "application/vnd.ollama.image.model", "digest": "../x", "size": 1}


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (404, "neither a stored model.*Check its name and its tag"),
        (401, "only to an account.*mesh models import"),
        (503, "answers 503"),
        ({}, "runs in Ollama's cloud"),
        ({"tensor": b"1"}, "tensors for MLX"),
        ({"model": b"<html>"}, "it is a web page"),
        ({"model": WEIGHTS, "system": bytes(2 << 20)}, "system layer.*too many"),
        (b"<html>", "not as Ollama writes it"),
        (json.dumps({"layers": [ESCAPING]}).encode(), "not as Ollama writes it.*digest"),
        (bytes(2 << 20), "too many"),
    ],
    ids=lambda value: f"{value!r:.20}",
)
def test_what_cannot_be_pulled_is_explained(registry, store, trouble, message):
    if isinstance(trouble, int):
        registry.status = trouble
    elif isinstance(trouble, dict):
        registry.publish("tiny:1b", **trouble)
    else:
        registry.manifests["library/tiny:1b"] = trouble
    with pytest.raises(UsageError, match=message):
        fetch("tiny:1b", store)
