import pwd
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from stagemesh import UsageError
from stagemesh.config.settings import SETTINGS
from stagemesh.config.sources import warn_of_misspelt_variables
from stagemesh.config.values import MAX_FILE_CHARACTERS, convert, format_size, parse_size

FILE = """
version = 1
port = 8000

[defaults]
model_fit = { ctx_size = 1000, prefix_cache.enabled = true }
throughput.parallel = 4

[[models]]
model = "org/first"
model_fit = { ctx_size = 2000, prefix_cache.enabled = false }

[[models]]
model = "org/second"
"""


def test_flags_beat_variables_which_beat_a_model_which_beats_the_defaults(read):
    def sizes(**more):
        return [model.ctx_size for model in read(FILE, **more).models]

    assert sizes() == [2000, 1000]
    assert sizes(env={"MESH_CTX_SIZE": "3000"}) == [3000, 3000]
    assert sizes(env={"MESH_CTX_SIZE": "3000"}, ctx_size="4000") == [4000, 4000]
    assert sizes(env={"MESH_CTX_SIZE": ""}) == [2000, 1000]


def test_a_model_may_turn_off_what_the_defaults_turn_on(read):
    assert [(m.prefix_cache, m.parallel) for m in read(FILE).models] == [(False, 4), (True, 4)]


def test_a_model_flag_replaces_the_list_and_keeps_that_models_table(read):
    models = read(FILE, model=["org/third", "org/first"]).models
    assert [(m.model, m.ctx_size) for m in models] == [("org/third", 1000), ("org/first", 2000)]


def test_variables_hold_lists_aliases_and_negative_flags(read):
    found = read(env={"MESH_PEER": "a:1, b:2", "MESH_GGUF": "x,y", "MESH_NO_EXACT": "Yes"})
    assert found.peer == ("a:1", "b:2")
    assert [(m.model, m.exact) for m in found.models] == [("x", False), ("y", False)]


def test_a_misspelt_variable_is_pointed_out():
    with capture_logs() as logs:
        warn_of_misspelt_variables({"MESH_THREDS": "1", "MESH_API_KEY": "k", "MESH_LLM_HOME": "x"})
    assert [log["event"] for log in logs] == [
        "MESH_THREDS is not a setting. Did you mean MESH_THREADS?"
    ]


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(FILE.replace("\n", " \r\n\r\n").encode("utf-8-sig")) == read(FILE)


def test_paths_in_a_file_start_at_its_folder(read, tmp_path):
    (tmp_path / "local.gguf").touch()
    found = read("record = 'a/trace'\nmodels = [{model = 'local.gguf'}, {model = 'org/repo'}]")
    assert found.record == tmp_path / "a/trace"
    assert [model.model for model in found.models] == [str(tmp_path / "local.gguf"), "org/repo"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "prot is not a known key. Did you mean port?"),
        ("PORT = 1", "Did you mean port?"),
        ("bind-port = 1", "Did you mean bind_port?"),
        ("ctx_size = 99", "Did you mean defaults.model_fit.ctx_size?"),
        ("model = 'm'", "Did you mean model in a [[models]] table?"),
        ("[defaults.throughput]\nthreads = 2", "Did you mean threads at the top of the file?"),
        ("[defaults.speculativ]", "defaults.speculativ is not a known key"),
        ("[[model]]\nmodel = 'm'", "[[models]]"),
        (
            "[[models]]\nmodel = 'm'\nmodel_fit.prefix_cache = false",
            "Did you mean models[0].model_fit.prefix_cache.enabled?",
        ),
        ("[models]\nmodel = 'm'", "must be written as [[models]]"),
        ("[[models]]\nsplit = true", "models[0] names no model"),
        ("models = [{model = 'm'}, {model = 'm'}]", "listed 2 times"),
        ("defaults = 1", "defaults must be a table"),
        ("plugins.x = 1", "plugins.x must be a table"),
        ("version = 2\nfuture = 1", "reads version 1. Upgrade"),
        ("version = true", "Write version = 1"),
        ("\nport = ", "not valid TOML: Invalid value"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("port = 70000", "port is 70000, but must be a whole number, from 0 to 65,535."),
        ("port = true", "port is true, but must be a whole number"),
        ("port = [1]", "takes a single value"),
        ("threads = 1.5", "a whole number"),
        ("max_rtt_ms = nan", "must be a number"),
        ("name = 5", "a quoted string"),
        ("name = ' '", "name is empty"),
        ("auto = 'maybe'", "true or false"),
        ("max_memory = '8 gigs'", "a size such as"),
        ("log_format = 'xml'", "one of console, json"),
        ("peer = ['host']", "HOST:PORT"),
        ("bind_ip = 'eth0'", "an IP address"),
        ("allow_origin = 'example.org/page'", "scheme and host"),
        ("join = 'a'\njoin_file = 'b'", "both give a token"),
        ("join_file = 'absent'", "cannot be read: No such file"),
        ("split_topology_lock = 'l'\ndefaults.split = false", "defaults.split is off"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
        pytest.param("#" * (MAX_FILE_CHARACTERS + 1), "larger than 1.0 MiB", id="huge"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(UsageError) as refusal:
        read(text)
    assert message in str(refusal.value)


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(st.sampled_from(list(SETTINGS.values())), st.text() | st.integers() | st.floats())
def test_any_value_is_read_or_refused_by_name(setting, raw):
    try:
        outcome = convert(setting, raw, "the origin") is not None
    except UsageError as error:
        outcome = str(error).startswith("the origin ")
    assert outcome


def test_a_lock_implies_a_split(read):
    assert read(model=["m"], split_topology_lock="lock.json").models[0].split


@pytest.mark.parametrize("saved", ["mesh1-abcd", "\ufeff\r\n# ours\r\n mesh1-ab\r\ncd \r\n\r\n"])
def test_a_join_file_gives_its_token_and_a_flag_beats_it(read, tmp_path, saved):
    (tmp_path / "token").write_bytes(saved.encode())
    assert read("join_file = 'token'").join == "mesh1-abcd"
    assert read("join_file = 'token'", join="other").join == "other"


def test_a_service_with_no_home_uses_the_folders_that_systemd_gives(read, monkeypatch):
    for name in ("HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    found = read(env={"STATE_DIRECTORY": "/var/lib/a:/var/lib/b", "CACHE_DIRECTORY": "/var/c"})
    assert (found.state_dir, found.cache_dir) == (Path("/var/lib/a"), Path("/var/c"))
    with pytest.raises(UsageError, match=r"no home folder. Set --cache-dir or \$CACHE_DIRECTORY"):
        read(state_dir="/state")


@pytest.mark.parametrize(
    ("text", "size", "shown"),
    [("8G", 8 << 30, "8.0 GiB"), ("1.5 mib", 3 << 19, "1.5 MiB"), ("1023", 1023, "1023 B")],
)
def test_sizes(text, size, shown):
    assert (parse_size(text), format_size(size), parse_size(shown)) == (size, shown, size)


def test_adapters_are_read_as_llama_cpp_takes_them(read, tmp_path):
    for name in ("a.gguf", "b,c.gguf"):
        (tmp_path / name).touch()
    text = '[[models]]\nmodel = "m"\nlora = ["a.gguf:-.5,o/r/f.gguf", "b,c.gguf:0"]'
    settings = read(text)
    assert [(each.ref, each.scale) for each in settings.models[0].lora] == [
        (str(tmp_path / "a.gguf"), -0.5),
        ("o/r/f.gguf", 1),
        (str(tmp_path / "b,c.gguf"), 0),
    ]
    assert read('[[models]]\nmodel = "m"', lora=["x"]).defaults.lora == ()
    with pytest.raises(UsageError, match="is for one model, but 0 are listed"):
        read("", lora=["x"])
    with pytest.raises(UsageError, match="a scale within"):
        read(text.replace("-.5", "1e9"))
