"""A REF that was fetched keeps meaning the same weights, whatever becomes of the hub."""

import hashlib
import json
import shutil
from pathlib import Path

import anyio
import pytest
from huggingface_hub import hf_hub_download

from harness.architectures import HEADERS, write_model
from stagemesh import UsageError
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.backend import LlamaBackend
from stagemesh_llama.fetch import download, importer, outline, refs
from stagemesh_llama.fetch.importer import conversion
from stand_in_hub import StandInHub, commit_of

REPO = "acme/tiny"
MODEL, PROJECTOR = "tiny-Q4_K_M.gguf", "mmproj-F16.gguf"


def publish(hub, version, names=(MODEL, "tiny-Q8_0.gguf", PROJECTOR)):
    hub.publish(REPO, {name: f"GGUF{version} {name}".encode() for name in names})


def quietly(*_):
    pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0,))
    with StandInHub() as hub:
        hub.redirect(monkeypatch, tmp_path / "hf")
        publish(hub, 1)
        yield hub


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "store")


@pytest.fixture
def fetch(store, hub):
    return lambda ref: [path.read_text()[4:] for path in refs.fetch(ref, store, quietly)]


def sides(ref, store):
    return refs.side_files(ref, refs.fetch(ref, store, quietly), store)


def cached(hub, name=MODEL):
    return Path(hf_hub_download(REPO, name, endpoint=hub.url))


def note_as_0_1(store, key, value):
    with store.make(key) as note:
        note.write_text(json.dumps(value))


@pytest.mark.parametrize("noted", ["by 0.1", "now", "never"])
@pytest.mark.parametrize("layout", ["plain", "shared", "without links"])
def test_a_file_in_the_hubs_cache_is_checked_and_never_deleted(
    fetch, hub, store, tmp_path, layout, noted
):
    path = cached(hub)
    blob = path.resolve()
    if layout == "shared":  # huggingface_hub 2.8 names these by their Xet hash
        (folder := tmp_path / "hf/hub/blobs/ab").mkdir(parents=True)
        blob.symlink_to(blob.rename(folder / ("ab" * 32)))
    elif layout == "without links":
        blob.replace(path)
    if noted == "now":
        fetch(REPO)
    elif noted == "by 0.1" and layout != "without links":  # of which it knew no hash
        note_as_0_1(store, REPO, [str(path)])
    path.chmod(0o600)
    if noted != "never":
        assert refs.fetch(REPO, store, quietly) == [path]
        refs.fetch(REPO, store, lambda *_: pytest.fail("It was read again."))

    path.write_text("GGUF damaged")
    (good,) = refs.fetch(REPO, store, quietly)
    assert store.owns(good)
    assert (good.read_text(), path.read_text()) == (f"GGUF1 {MODEL}", "GGUF damaged")


def test_a_damaged_file_is_not_used_while_the_hub_is_down(fetch, hub):
    (path := cached(hub)).write_text("GGUF damaged")
    hub.status = 503
    with pytest.raises(UsageError, match=f"503.*{MODEL} is damaged"):
        fetch(REPO)
    assert path.exists()


def test_the_notes_of_0_1_need_no_network(fetch, hub, store):
    ref, side, unused = f"{REPO}:q4_k_m", f"{REPO}/{PROJECTOR}", f"{REPO}/mtp-tiny.gguf"
    note_as_0_1(store, ref, [str(cached(hub))])
    note_as_0_1(store, side, [str(cached(hub, PROJECTOR))])
    note_as_0_1(store, f"side files of {ref}", {"mmproj": side, "mtp": unused})
    hub.requests.clear()
    assert fetch(ref) == [f"1 {MODEL}"]
    assert sides(ref, store) == {"mmproj": side, "mtp": f"{unused}@{commit_of(REPO)}"}
    assert (fetch(side), hub.requests) == ([f"1 {PROJECTOR}"], [])


@pytest.mark.parametrize("noted", ["by 0.1", "now"])
def test_a_file_that_is_gone_comes_from_its_own_commit(fetch, hub, store, tmp_path, noted):
    path = cached(hub)
    fetch(REPO) if noted == "now" else note_as_0_1(store, REPO, [str(path)])
    shutil.rmtree(tmp_path / "hf")
    publish(hub, 2)
    assert fetch(REPO) == [f"1 {MODEL}"]

    refs.fetch(REPO, store, quietly)[0].unlink()
    del hub.repositories[REPO][commit_of(REPO)]
    with pytest.raises(UsageError, match=r"no longer has commit.*pull it again"):
        fetch(REPO)


def test_a_url_whose_copy_is_gone_is_not_taken_for_its_successor(fetch, hub, store):
    url = f"{hub.url}/{REPO}/resolve/main/{MODEL}"
    refs.fetch(url, store, quietly)[0].unlink()
    assert fetch(url) == [f"1 {MODEL}"]
    refs.fetch(url, store, quietly)[0].unlink()
    publish(hub, 2)
    with pytest.raises(UsageError, match="another version"):
        fetch(url)


def test_shards_and_side_files_are_of_one_commit(fetch, hub, store):
    shards = [f"tiny-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    publish(hub, 2, [*shards, PROJECTOR])
    refs.fetch(REPO, store, lambda *_: publish(hub, 3, [*shards, PROJECTOR]))
    assert fetch(REPO) == [f"2 {name}" for name in shards]
    assert fetch(sides(REPO, store)["mmproj"]) == [f"2 {PROJECTOR}"]

    store.find(REPO).unlink()  # as `remove` does
    assert fetch(sides(REPO, store)["mmproj"]) == [f"3 {PROJECTOR}"]


@pytest.mark.parametrize(
    ("about", "quants", "chosen"),
    [
        ({"pipeline_tag": "text-ranking"}, "Q4_K_M Q8_0 F32 F16", "F16"),
        ({"pipeline_tag": "sentence-similarity"}, "Q4_K_M Q8_0 F32", "F32"),
        ({"gguf": {"architecture": "nomic-bert"}}, "Q4_K_M Q8_0 FP16", "FP16"),
        ({"gguf": {"architecture": "gemma-embedding"}}, "Q4_K_M Q6_K Q8_0", "Q8_0"),
        ({"gguf": {"architecture": "pangu-embedded"}}, "Q4_K_M F16", "Q4_K_M"),
        ({"pipeline_tag": "text-generation"}, "Q4_K_M F16", "Q4_K_M"),
    ],
)
def test_an_encoder_is_pulled_and_planned_for_unquantized(
    fetch, hub, store, tmp_path, about, quants, chosen
):
    hub.about = about
    publish(hub, 2, [f"tiny-{quant}.gguf" for quant in quants.split()])
    (start,), _ = outline.fetch_starts(REPO, store, tmp_path)
    assert fetch(REPO) == [Path(start).read_text()[4:]] == [f"2 tiny-{chosen}.gguf"]


def test_an_encoder_that_was_pulled_quantized_stays_so(fetch, hub, store, tmp_path):
    refs.fetch(REPO, store, quietly)[0].unlink()
    hub.about = {"pipeline_tag": "text-ranking"}
    (start,), _ = outline.fetch_starts(REPO, store, tmp_path)
    assert fetch(REPO) == [Path(start).read_text()[4:]] == [f"1 {MODEL}"]


def test_an_outage_changes_neither_the_quant_nor_the_side_files(fetch, hub, store):
    cached(hub, "tiny-Q8_0.gguf")
    hub.status = 429
    with pytest.raises(UsageError, match=f"429.*no Q4_K_M file.*{REPO}/tiny-Q8_0.gguf"):
        fetch(REPO)
    assert (fetch(ref := f"{REPO}:Q8_0"), sides(ref, store)) == (["1 tiny-Q8_0.gguf"], {})

    hub.status = None
    publish(hub, 2)
    assert fetch(sides(ref, store)["mmproj"]) == [f"1 {PROJECTOR}"]
    hub.requests.clear()
    assert (fetch(ref), hub.requests) == (["1 tiny-Q8_0.gguf"], [])


@pytest.fixture
def checkpoint(hub, monkeypatch):
    """Its import says which revision made it, and of what. test_importer.py has real ones."""

    def convert(source, quant, path, progress, projector=False):
        if (weights := source.get("model.safetensors", progress).read_text()) == "refused":
            raise UsageError("It cannot be imported.")
        extra = "extra.json" in source.names
        path.write_text(f"GGUF{importer.REVISION} {weights}{' extra' * extra}")

    def publish(weights):
        files = {"config.json": b"{}", "extra.json": b"{}", "model.safetensors": weights.encode()}
        hub.publish("acme/st", files)

    monkeypatch.setattr(conversion, "convert", convert)
    monkeypatch.setattr(importer, "REVISION", 2)
    publish("old")
    return publish


def import_as_0_1(hub, store, commit):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("acme/st", name, endpoint=hub.url)
    with store.make(key := f"import 1 {commit} acme/st-Q8_0.gguf") as path:
        path.write_text("GGUF1 old")
    note_as_0_1(store, "acme/st", [str(store.find(key))])


@pytest.mark.parametrize("cache", ["kept", "moved on", "gone"])
def test_an_import_of_0_1_is_made_again_of_the_same_weights(
    fetch, hub, store, checkpoint, tmp_path, cache
):
    import_as_0_1(hub, store, commit_of("acme/st"))
    checkpoint("new")
    if cache == "moved on":
        hf_hub_download("acme/st", "model.safetensors", endpoint=hub.url)
    elif cache == "gone":
        shutil.rmtree(tmp_path / "hf")

    hub.status = 503
    assert fetch("acme/st") == ["1 old" if cache == "gone" else "2 old"]
    hub.status = None
    assert fetch("acme/st") == ["2 old extra"]
    hub.requests.clear()
    assert (fetch("acme/st"), hub.requests) == (["2 old extra"], [])


def test_an_import_is_made_again_offline_from_what_the_store_kept(
    fetch, hub, checkpoint, monkeypatch, tmp_path
):
    fetch("acme/st")
    monkeypatch.setattr(importer, "REVISION", 3)
    hub.redirect(monkeypatch, tmp_path / "hf", offline=True)
    assert fetch("acme/st") == ["3 old"]


def test_an_old_import_that_the_importer_now_refuses_is_not_used(fetch, hub, store, checkpoint):
    checkpoint("refused")
    import_as_0_1(hub, store, commit_of("acme/st", number=1))
    with pytest.raises(UsageError, match="cannot be imported"):
        fetch("acme/st")


def test_a_ref_holds_all_that_the_store_made_for_it(fetch, hub, store, checkpoint):
    fetch("acme/st")
    fetch(sides(REPO, store)["mmproj"])
    held = [set(filter(store.owns, refs.held(ref, store))) for ref in ("acme/st", REPO)]
    assert held[0] ^ held[1] == set((store.folder / "files").iterdir())


@pytest.mark.anyio
@pytest.mark.parametrize(
    "url",
    [
        "http://me:s3cret@{}/acme/tiny/resolve/main/a.gguf",
        "http://s3cret@{}/acme/tiny/resolve/main/gone.gguf",
        "http://{}/acme/tiny/resolve/main/a.gguf?signature=s3cret",
        "http://me:s3cret/@{}/a.gguf",
        "http://me:s3cret?@{}/a.gguf",
        "http://me:s3cret@[{}/a.gguf",
        "ftp://me:s3cret@{}/a.gguf",
    ],
)
async def test_a_urls_secrets_reach_no_message_and_no_file_name(hub, store, url):
    hub.publish(REPO, {"a.gguf": b"GGUF, but no model"})
    url, backend = url.format(hub.url.removeprefix("http://")), LlamaBackend()
    with pytest.raises(UsageError, match=r"\.gguf") as raised:
        await backend.resolve(url, store, quietly)
    assert "s3cret" not in f"{raised.value} {backend.label(url)} {list(store.folder.rglob('*'))}"


def test_a_files_stand_ins_are_the_same_in_any_store(tmp_path):
    path, backend = str(write_model(HEADERS["llama"], tmp_path / "tiny.gguf")), LlamaBackend()
    stores = [ModelStore(tmp_path / name) for name in "ab"]
    first, second = [anyio.run(backend.resolve, path, store, quietly) for store in stores]
    assert first.manifest == second.manifest

    header = first.manifest.blobs[0]
    kept = Path(first.extents[header.sha256].path)
    assert header.sha256 != hashlib.sha256(kept.read_bytes()).hexdigest()
    assert set(backend.files(path, stores[0])) == set(kept.parent.iterdir())


def test_an_import_holds_the_safetensors_that_the_hubs_cache_had(fetch, store, checkpoint):
    cached = hf_hub_download("acme/st", "model.safetensors")
    fetch("acme/st")
    assert cached in map(str, refs.held("acme/st", store))
