import json
from pathlib import Path

import pytest

from stagemesh import UsageError
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.fetch import refs, shelves
from stand_in_registry import shelve

VARIABLES = "OLLAMA_MODELS LLAMA_CACHE XDG_CACHE_HOME HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setattr(shelves, "OLLAMA_SERVICE", tmp_path / "service")
    for name in VARIABLES.split():
        monkeypatch.delenv(name, raising=False)
    return home


def put(folder, *names, content=b"GGUF"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def names(folder=None):
    return [each.preset.name for each in shelves.search(folder) if not each.problem]


def problems(folder=None):
    return {each.preset.name: each.problem for each in shelves.search(folder) if each.problem}


def test_ollamas_models_keep_their_names_and_a_base_precedes_its_presets(home, monkeypatch):
    store = home / ".ollama/models"
    shelve(store, "anna:latest", model=b"GGUF 1", system="Be Anna.")
    shelve(store, "qwen3:latest", model=b"GGUF 1")
    marked = shelve(store, "qwen3:8b", model=b"GGUF 1")
    marked.write_bytes(b"\xef\xbb\xbf" + marked.read_bytes() + b"\r\n")
    put(marked.parent, ".DS_Store", "._8b")
    shelve(home / "disk", "hf.co/org/repo:Q4_K_M", model=b"GGUF 2")
    shelve(shelves.OLLAMA_SERVICE, "me/own:latest", model=b"GGUF 3")
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "disk"))
    assert names() == ["hf.co/org/repo:Q4_K_M", "qwen3:8b", "qwen3", "anna", "me/own"]
    assert (names(home / ".ollama"), problems()) == (["qwen3:8b", "qwen3", "anna"], {})


def test_each_of_ollamas_that_cannot_be_used_says_why(home):
    store = home / ".ollama/models"
    shelve(store, "gone:1b", model=b"GGUF")
    next((store / "blobs").iterdir()).unlink()
    shelve(store, "big:cloud")
    shelve(store, "cut:1b", model=b"GGUF 1").write_bytes(b'{"lay')
    shelve(store, "odd:1b", model=b"GGUF 1", params=b"[")
    shelve(store, "fine:1b", model=b"GGUF 1")
    causes = {"gone:1b": "missing", "big:cloud": "cloud", "cut:1b": "manifest", "odd:1b": "params"}
    assert {name: causes[name] in why for name, why in problems().items()} == dict.fromkeys(
        causes, True
    )
    assert names() == ["fine:1b"]


def test_lm_studios_models_have_its_keys_wherever_it_keeps_them(home):
    usual, moved = home / ".lmstudio/models", home / "big disk"
    put(usual / "a/Qwen3-8B-GGUF", "Qwen3-8B-Q4_K_M.gguf", "Qwen3-8B-Q8_0.GGUF", "mmproj-F16.gguf")
    put(usual / "a/Twin-GGUF", "t-00001-of-00002.gguf", "t-00002-of-00002.gguf")
    put(usual / "mlx/Small-4bit", "config.json", "model.safetensors")
    put(moved / "b/Twin-GGUF", "t.gguf")
    settings = json.dumps({"downloadsFolder": str(moved)}).encode("utf-8-sig")
    put(home, ".lmstudio/settings.json", content=settings)
    assert sorted(names()) == ["a/twin", "b/twin", "qwen3-8b@q4_k_m", "qwen3-8b@q8_0"]
    assert "would be copied" in problems()["Small-4bit"]


def test_llama_cpps_caches_give_the_names_of_its_hf_flag_and_the_projector(home, tmp_path):
    flat, hub = home / ".cache/llama.cpp", home / ".cache/huggingface/hub"
    put(flat, "org_see-GGUF_see-Q8_0.gguf", "org_see-GGUF_mmproj-f16.gguf", "plain.gguf")
    chosen = {"ggufFile": {"rfilename": "see-Q8_0.gguf"}}
    chosen["mmprojFile"] = {"rfilename": "mmproj-f16.gguf"}
    put(flat, "manifest=org=see-GGUF=latest.json", content=json.dumps(chosen).encode())
    repo = hub / "models--org--big-GGUF"
    put(repo / "snapshots/new", "Q6_K/big-Q6_K.gguf", "mmproj-F16.gguf")
    put(repo / "snapshots/old", "Q6_K/big-Q6_K.gguf", "big-Q2_K.gguf")
    put(repo, "refs/main", content=b"new")
    put(hub / "models--org--plain/snapshots/1", "config.json", "model.safetensors")
    put(hub / "models--org--lora/snapshots/1", "adapter_config.json")
    put(hub / "models--org--words/snapshots/1", "tokenizer.json")
    store = ModelStore(tmp_path / "store")
    found = {each.preset.name: each for each in refs.find(None, store)}
    assert names() == ["org/see-GGUF", "plain", "org/big-GGUF:Q6_K", "org/big-GGUF:Q2_K"]
    for name, file, projector in (
        ("org/see-GGUF", flat / "org_see-GGUF_see-Q8_0.gguf", "org_see-GGUF_mmproj-f16.gguf"),
        ("org/big-GGUF:Q6_K", repo / "snapshots/new/Q6_K/big-Q6_K.gguf", "mmproj-F16.gguf"),
    ):
        paths = refs.fetch(found[name].ref, store, lambda *_: None)
        sides = refs.side_files(found[name].ref, paths, store)
        assert (paths, Path(sides["mmproj"]).name) == ([file], projector)
    assert problems().keys() == {"org/plain", "org/lora"}
    assert "`mesh pull org/plain`" in problems()["org/plain"]


def test_any_other_folder_gives_its_files_names_and_is_walked_once(home):
    put(home, "a/model.gguf", "b/model.gguf", "b/c/d/deep.gguf", ".trash/old.gguf")
    (home / "b/loop").symlink_to(home)
    assert names(home) == ["a/model", "b/model", "deep"]


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        (".lmstudio/models", r"holds x\. Take them all with `mesh models import"),
        (".ollama", r"holds x:1b\. Take them all with `mesh models import"),
        (".ollama/models/manifests/registry.ollama.ai/library/x/1b", "one of Ollama's manifests"),
        ("Modelfile", "it is a Modelfile"),
        ("lora", "is a LoRA adapter in safetensors"),
    ],
)
def test_what_is_no_model_is_told_for_what_it_is(home, tmp_path, ref, message):
    put(home, ".lmstudio/models/a/X-GGUF/x.gguf", "lora/adapter_config.json")
    put(home, "Modelfile", content=b"\xef\xbb\xbf# mine\r\nFrom qwen3:8b\r\n")
    shelve(home / ".ollama/models", "x:1b", model=b"GGUF")
    with pytest.raises(UsageError, match=message):
        refs.fetch(str(home / ref), ModelStore(tmp_path / "store"), lambda *_: None)
