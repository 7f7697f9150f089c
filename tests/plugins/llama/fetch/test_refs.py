import hashlib
import re

import pytest
from huggingface_hub import hf_hub_download

from stagemesh import UsageError
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.fetch import download, files, naming, refs
from stand_in_hub import TOKEN, StandInHub, commit_of

REPO = "acme/tiny-GGUF"
SHARDS = [f"Q6_K/tiny-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
NAMES = [
    "tiny-Q4_K_M.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny.q8_0.gguf",
    "tiny-BF16.gguf",
    "tiny-f16.gguf",
    "mmproj-F16.gguf",
    *SHARDS,
]


def content(name):
    return b"GGUF" + name.encode().ljust(996)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0,))
    with StandInHub() as hub:
        hub.redirect(monkeypatch, tmp_path / "hf")
        hub.publish(REPO, {name: content(name) for name in NAMES})
        hub.publish(REPO, {"tiny.q8_0.gguf": content("old")}, revision="v1")
        yield hub


@pytest.fixture
def fetch(tmp_path, hub):
    def fetch(ref, store="store"):
        paths = refs.fetch(str(ref), ModelStore(tmp_path / store), lambda *_: None)
        return [path.read_bytes()[4:].decode().strip() for path in paths]

    return fetch


@pytest.mark.parametrize(
    ("ref", "model_id"),
    [
        ("acme/tiny", "acme/tiny"),
        ("acme/tiny:q4_k_m@v1", "acme/tiny:Q4_K_M@v1"),
        ("acme/tiny/sub/big-00001-of-00003.gguf", "big"),
        ("models/My Modèle.GGUF", "My Modèle"),
        ("/no/such/folder", "folder"),
        ("https://example.org/a%20b.gguf?signature=secret", "a b"),
        ("https://huggingface.co/acme/tiny/blob/main/tiny.gguf?download=true", "tiny"),
        ("https://huggingface.co/acme/tiny", "acme/tiny"),
        ("tiny", None),
        ("qwen3:8b-q4_K_M", "qwen3:8b-q4_K_M"),
        ("llama3.2:latest", "llama3.2"),
        ("ollama.com/me/tiny", "me/tiny"),
        ("http://127.0.0.1:5000/me/tiny:1b", "127.0.0.1:5000/me/tiny:1b"),
        ("hf.co/acme/tiny:latest", "acme/tiny"),
        ("absent.gguf:Q8_0", None),
        ("ftp://example.org/a.gguf", None),
        ("", None),
    ],
)
def test_a_ref_has_an_id_without_the_network(ref, model_id):
    assert refs.identify(ref) == model_id


@pytest.mark.parametrize(
    ("located", "spellings"),
    [
        ("{}/m/a.gguf", ["m/a.gguf", "./m//a.gguf", "~/m/a.gguf", "link/../a.gguf"]),
        ("{}/m/gone.gguf", ["m/gone.gguf"]),
        ("{}/m/deep", ["m/deep", "m/deep/"]),
        ("{}/m/deep:F16", ["m/deep:f16", "./m/deep/:F16"]),
        ("{}/m/b-00001-of-00002.gguf", ["m/b-00002-of-00002.gguf"]),
        ("acme/tiny", ["https://huggingface.co/acme/tiny/", "hf.co/acme/tiny"]),
        ("acme/tiny:Q8_0@v1", ["acme/tiny:q8_0@v1", "huggingface.co/acme/tiny:Q8_0@v1"]),
        ("acme/tiny@refs/pr/1", ["https://hf.co/acme/tiny/tree/refs%2Fpr%2F1"]),
        ("acme/tiny/a b.gguf", ["https://hf.co/acme/tiny/blob/main/a%20b.gguf?download=true"]),
        (f"acme/tiny/{SHARDS[0]}", [f"acme/tiny/{SHARDS[1]}@main"]),
        ("hf.co/m/deep", ["https://huggingface.co/m/deep"]),
        ("https://me:pw@example.org/a.gguf?sig=1#sha256=00", []),
        ("ollama.com/library/x:1b", ["x:1b", "https://ollama.com/x:1b"]),
        ("ollama.com/library/m:latest", ["registry.ollama.ai/library/m"]),
        ("https://example.org/me/x:1b", ["example.org/me/x:1b"]),
    ],
)
def test_a_source_has_one_spelling_in_any_folder(tmp_path, monkeypatch, located, spellings):
    (tmp_path / "m/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("m/deep")
    for name in ("a", "b-00001-of-00002", "b-00002-of-00002"):
        (tmp_path / f"m/{name}.gguf").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    located = located.format(tmp_path)
    source, model_id = naming.parse(located), refs.identify(located)
    for ref in (located, *spellings):
        assert (refs.locate(ref), refs.identify(ref)) == (located, model_id)
    monkeypatch.chdir("m")
    assert naming.parse(located) == source


@pytest.mark.parametrize("ref", [REPO, f"{REPO}:q4_k_m", f"{REPO}/tiny-Q4_K_M.gguf"])
def test_a_fetched_ref_is_never_taken_for_a_path(fetch, hub, tmp_path, monkeypatch, ref):
    fetch(ref)
    (tmp_path / REPO).mkdir(parents=True)
    (tmp_path / REPO / "tiny-Q4_K_M.gguf").write_bytes(content("local"))
    monkeypatch.chdir(tmp_path)
    hub.requests.clear()
    assert (fetch(ref), fetch(refs.locate(ref))) == (["tiny-Q4_K_M.gguf"], ["local"])
    assert hub.requests == []


@pytest.mark.parametrize(
    ("suffix", "names"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":Q8_0", ["tiny.q8_0.gguf"]),
        (":q4_k_m", ["tiny-Q4_K_M.gguf"]),
        (":ud-Q4_k_m", ["tiny-UD-Q4_K_M.gguf"]),
        (":F16", ["tiny-f16.gguf"]),
        (":Q6_K", SHARDS),
        (":Q8_0@v1", ["old"]),
        (f"@{commit_of(REPO, 'v1')}", ["old"]),
        ("/tiny-BF16.gguf", ["tiny-BF16.gguf"]),
        (f"/{SHARDS[1]}", SHARDS),
    ],
)
def test_a_repository_gives_the_files_that_the_ref_names(fetch, suffix, names):
    assert fetch(REPO + suffix) == names


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        ("acme/tinny-GGUF", f"spelling.*There is {REPO}"),
        (f"{REPO}:Q2_K", "no Q2_K file. It has BF16, F16, Q4_K_M, Q6_K, Q8_0, UD-Q4_K_M"),
        (f"{REPO}/tiny-Q4_K_N.gguf", "no tiny-Q4_K_N.gguf. It has tiny-Q4_K_M.gguf"),
        (f"{REPO}@v2", "no revision v2. It has main, v1"),
        ("acme/partial", f"lacks {SHARDS[1]}"),
        ("acme/two:Q8_0", "has a-Q8_0.gguf, b-Q8_0.gguf. Name one"),
        ("acme/empty", "no config.json"),
        ("acme/a--b", "not a repository's name"),
        ("tiny", "names no model"),
    ],
)
def test_a_mistaken_ref_is_told_what_there_is(fetch, hub, ref, message):
    hub.publish("acme/partial", {SHARDS[0]: content("")})
    hub.publish("acme/two", {"a-Q8_0.gguf": content("a"), "b-Q8_0.gguf": content("b")})
    hub.publish("acme/empty", {"README.md": b"hello"})
    with pytest.raises(UsageError, match=message):
        fetch(ref)
    assert hub.sent == 0


def test_a_gated_repository_needs_a_token(fetch, hub, monkeypatch):
    hub.gated.add(REPO)
    with pytest.raises(UsageError, match=r"is gated.*HF_TOKEN"):
        fetch(REPO)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert fetch(REPO) == ["tiny-Q4_K_M.gguf"]


def test_what_other_programs_put_in_the_hubs_cache_is_used(fetch, hub, tmp_path):
    for name in ("tiny-f16.gguf", "tiny.q8_0.gguf"):
        hf_hub_download(REPO, name, endpoint=hub.url)
    before = sorted((tmp_path / "hf").rglob("*"))
    fetch(f"{REPO}:F16")
    hub.publish(REPO, {name: content(name) for name in [*NAMES, "README.md"]})
    fetch(f"{REPO}:Q8_0")
    assert hub.sent == 2000
    assert (fetch(f"{REPO}:BF16"), hub.sent) == (["tiny-BF16.gguf"], 3000)
    assert sorted((tmp_path / "hf").rglob("*")) == before


@pytest.fixture(params=["repository", "url"])
def remote(request, hub):
    name = "tiny-f16.gguf"
    return f"{hub.url}/{REPO}/resolve/main/{name}" if request.param == "url" else f"{REPO}/{name}"


def test_a_fetched_model_needs_the_network_no_more(fetch, hub, remote):
    fetch(remote)
    hub.requests.clear()
    assert fetch(remote) == ["tiny-f16.gguf"]
    assert hub.requests == []


@pytest.mark.parametrize(("honours_ranges", "sent"), [(True, 700), (False, 1000)])
def test_a_download_goes_on_where_it_stopped(fetch, hub, remote, honours_ranges, sent):
    is_url = remote.startswith("http")
    # A URL is opened once more, and dropped unread, to learn its size and version.
    hub.hang_up_after, hub.honours_ranges = 300 + 1000 * is_url, honours_ranges
    with pytest.raises(UsageError, match="stopped after 300 bytes"):
        fetch(remote)
    hub.hang_up_after, hub.sent = None, 0
    assert fetch(remote) == ["tiny-f16.gguf"]
    assert hub.sent == sent + 1000 * is_url


def test_a_damaged_download_is_discarded(fetch, hub, remote):
    if remote.startswith("http"):
        remote += "#sha256=" + hashlib.sha256(content("tiny-f16.gguf")).hexdigest().upper()
    hub.damages = True
    with pytest.raises(UsageError, match=r"tiny-f16.gguf arrived damaged.*SHA-256"):
        fetch(remote)
    hub.damages = False
    assert fetch(remote) == ["tiny-f16.gguf"]


def test_offline_mode_uses_the_hubs_cache_alone(fetch, hub, monkeypatch, tmp_path):
    for name in SHARDS:
        hf_hub_download(REPO, name, endpoint=hub.url)
    hub.redirect(monkeypatch, tmp_path / "hf", offline=True)
    hub.requests.clear()
    assert fetch(f"{REPO}:Q6_K", store="another") == SHARDS
    for ref in ("acme/other", f"{REPO}:Q8_0"):
        with pytest.raises(UsageError, match="HF_HUB_OFFLINE"):
            fetch(ref)
    assert hub.requests == []


def test_a_hub_that_is_down_is_named(fetch, hub):
    hf_hub_download(REPO, "tiny-Q4_K_M.gguf", endpoint=hub.url)
    hub.__exit__()
    assert fetch(REPO, store="another") == ["tiny-Q4_K_M.gguf"]
    with pytest.raises(UsageError, match=f"cannot be fetched from {hub.url}"):
        fetch("acme/other")


def test_a_url_brings_its_fellow_shards(fetch, hub):
    assert fetch(f"{hub.url}/{REPO}/resolve/main/{SHARDS[0]}") == SHARDS


def test_a_bad_url_is_named_without_its_secrets(fetch, hub):
    hub.publish("acme/site", {"page.gguf": b"<!DOCTYPE html><title>Sign in</title>"})
    for name, cause in (("gone.gguf", "404 Not Found"), ("page.gguf", "web page")):
        with pytest.raises(UsageError, match=f"{name}.*{cause}") as raised:
            fetch(f"{hub.url}/acme/site/resolve/main/{name}?key=secret")
        assert "secret" not in str(raised.value)


def test_local_shards_are_found_from_any_of_them_or_their_folder(fetch, tmp_path):
    (tmp_path / "Q6_K").mkdir()
    for name in SHARDS:
        (tmp_path / name).write_bytes(content(name))
        (tmp_path / name.replace("/", "/._")).touch()
    assert fetch(tmp_path / SHARDS[1]) == fetch(tmp_path / "Q6_K") == SHARDS
    (tmp_path / SHARDS[1]).unlink()
    with pytest.raises(UsageError, match=f"{SHARDS[1]} is missing"):
        fetch(tmp_path / SHARDS[0])


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<HTML><body>404", "web page"),
        (b'\x10\0\0\0\0\0\0\0{"a":', "safetensors"),
        (b"\0\5\x16\7\0\2\0\0Mac OS X", "macOS's attributes"),
        (b"PK\3\4", "signature"),
    ],
)
def test_a_file_that_is_no_model_is_named_with_the_cause(fetch, tmp_path, start, cause):
    (path := tmp_path / "my modèle.gguf").write_bytes(start)
    with pytest.raises(UsageError, match=f"{re.escape(str(path))}.*{cause}"):
        fetch(path)


def test_a_missing_file_is_told_its_neighbours(fetch, tmp_path):
    (tmp_path / "tiny.gguf").touch()
    with pytest.raises(UsageError, match=r"tinny.gguf does not exist. Its folder has tiny.gguf"):
        fetch(tmp_path / "tinny.gguf")


SIDE_FILES = {
    "mtp": "MTP/tiny-Q4_K_M.gguf",
    "eagle3": "eagle3-tiny-Q4_0.gguf",
    "dflash": "DFlash-tiny-Q4_K_M.gguf",
    "dspark": "tiny-dspark-Q4_K_M.gguf",
    "mmproj": "mmproj-F16.gguf",
}


@pytest.mark.parametrize("place", ["repository", "folder", "file"])
def test_side_files_are_attached_to_the_model_and_never_taken_for_it(fetch, hub, tmp_path, place):
    names = ["tiny-Q5_K_M.gguf", "eagle3-tiny-F16.gguf", "imatrix.gguf", *SIDE_FILES.values()]
    names += [re.sub("([^/]+)$", r"._\1", name) for name in names]  # as macOS leaves them
    hub.publish(prefix := "acme/sides", {name: content(name) for name in names})
    if place != "repository":
        (tmp_path / "sides/MTP").mkdir(parents=True)
        prefix = str(tmp_path / "sides")
        for name in [*names, "config.json"]:
            (tmp_path / "sides" / name).write_bytes(content(name))
    ref = f"{prefix}/{names[0]}" if place == "file" else prefix
    assert fetch(ref) == [names[0]]

    store = ModelStore(tmp_path / "store")
    attached = refs.side_files(ref, refs.fetch(ref, store, lambda *_: None), store)
    at = f"@{commit_of(prefix)}" * (place == "repository")
    assert attached == {kind: f"{prefix}/{name}{at}" for kind, name in SIDE_FILES.items()}
    assert hub.sent == 1000 * (place == "repository")
    assert fetch(attached["mtp"]) == [SIDE_FILES["mtp"]]


def test_a_model_with_a_drafter_built_in_is_a_model():
    names = ["Big-MTP-Q4_K_M.gguf", "Big-MTP-Q8_0.gguf"]
    assert files.variants(names) == names


def test_among_several_models_a_side_file_goes_to_the_one_that_it_names():
    names = ["a-Q8_0.gguf", "b-Q8_0.gguf", "mtp-b-Q8_0.gguf", "mmproj-F16.gguf"]
    assert files.side_files(names, "a-Q8_0.gguf") == {}
    assert files.side_files(names, "b-Q8_0.gguf") == {"mtp": "mtp-b-Q8_0.gguf"}


def test_a_folder_of_side_files_alone_says_so(fetch, tmp_path):
    (tmp_path / "sides").mkdir()
    (tmp_path / "sides/mtp-tiny.gguf").write_bytes(content(""))
    with pytest.raises(UsageError, match=r"only mtp-tiny.gguf, and no model"):
        fetch(tmp_path / "sides")
