import json
import os
import re
import subprocess

import pytest

from harness.lab import MESH
from stagemesh import LinkError, UsageError, __version__
from stagemesh.cli.main import COMMANDS
from stagemesh.config.settings import DEFAULT_MODEL
from stagemesh.runtime.plugins import load_plugins


@pytest.fixture
def served(monkeypatch):
    """The settings that nodes would have run with."""
    runs = []
    monkeypatch.setattr("stagemesh.cli.serve._run", lambda settings, _: runs.append(settings))
    return runs


def failing_with(error, monkeypatch):
    def run(*_):
        raise error

    monkeypatch.setattr("stagemesh.cli.serve._run", run)


@pytest.mark.parametrize("command", [target.partition(":")[2] for _, target, _ in COMMANDS])
def test_every_command_has_help(mesh, command):
    ended = mesh(command, "--help")
    assert (ended.code, ended.err) == (0, "")
    assert f"Usage: mesh {command}" in ended.out


def test_the_list_of_commands_imports_none_of_them(lab):
    ended = lab.run("--help", env={"PYTHONVERBOSE": "1"})
    assert "demo" in ended.stdout
    assert set(re.findall(r"import 'stagemesh\.cli\.(\w+)'", ended.stderr)) == {"main"}


def test_the_version_names_each_backend(mesh):
    out = mesh("--version").out
    assert out.startswith(f"stagemesh {__version__}\n")
    assert "llama.cpp" in out
    assert all(f"{each.name} backend: {each.version}" in out for each in load_plugins().backends)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sreve"], "serve"),
        (["serve", "--prot", "1"], "--port"),
        (["serve", "--port"], "--port"),
        (["serve", "--port", "-1"], "--port is '-1', but must be"),
        (["serve", "--config", "absent.toml"], "absent.toml cannot be read"),
        (["client"], "needs --join"),
        (["client", "--join", "x", "--threads", "1"], "--threads"),
        (["load"], "REF"),
    ],
)
def test_a_mistake_exits_2_with_one_message(mesh, served, arguments, message):
    ended = mesh(*arguments)
    assert (ended.code, ended.out, served) == (2, "", [])
    assert ended.err.count("error: ") == 1
    assert message in ended.err


@pytest.mark.parametrize(
    ("error", "code", "err"),
    [
        (
            ExceptionGroup("", [LinkError("a"), ExceptionGroup("", [UsageError("b")])]),
            2,
            "error: b\n",
        ),
        (LinkError("gone"), 1, "error: gone\n"),
        (BaseExceptionGroup("", [KeyboardInterrupt(), LinkError("a")]), 130, ""),
    ],
)
def test_errors_inside_task_groups_end_as_one_message(mesh, monkeypatch, error, code, err):
    failing_with(error, monkeypatch)
    assert mesh("serve") == (code, "", err)


def test_a_bug_is_not_hidden_behind_a_message(mesh, monkeypatch):
    failing_with(ExceptionGroup("", [UsageError("a"), ZeroDivisionError()]), monkeypatch)
    with pytest.raises(ExceptionGroup):
        mesh("serve")


def test_a_reader_that_stops_early_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        ended = subprocess.run([*MESH, "plugins", "--json"], stdout=closed, stderr=subprocess.PIPE)
    assert ended.stderr == b""


def test_the_default_model_is_served_unless_another_or_a_mesh_is_named(mesh, served):
    mesh("serve", "--ctx-size", "512")
    mesh("serve", "--gguf", "x", "--model", "y", "--no-prefix-cache")
    mesh("serve", "--join", "token")
    mesh("client", "--join", "token")
    assert [[(m.model, m.ctx_size, m.prefix_cache) for m in each.models] for each in served] == [
        [(DEFAULT_MODEL, 512, True)],
        [("x", None, False), ("y", None, False)],
        [],
        [],
    ]
    assert [each.computes for each in served] == [True, True, True, False]


def test_config_check_says_what_each_model_would_run(mesh, tmp_path, monkeypatch):
    path = tmp_path / "mesh.toml"
    path.write_text("models = [{model = 'a/b', speculative = {ngram_min = 6, ngram_max = 9}}]")
    monkeypatch.setenv("MESH_SPECULATIVE_NGRAM_MAX", "12")
    assert json.loads(mesh("config", "check", path, "--json").out)["models"] == [
        {"model": "a/b", "strategy": "suffix drafts from matches of 6 to 12 tokens"}
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("host = '192.0.2.1'", "with no key"),
        ("api_key_file = 'absent'", "absent cannot be read"),
        ("transport = 'quick'", "'quick' is not installed"),
        ("relay = 'default'", "--relay has no effect"),
        ("join = 'nonsense'", "join token"),
        ("split_topology_lock = 'mesh.toml'", "topology lock"),
        ("defaults.chat_template_file = 'absent'", "chat template"),
    ],
)
def test_config_check_follows_what_the_file_names(mesh, tmp_path, text, message):
    (tmp_path / "mesh.toml").write_text(text)
    ended = mesh("config", "check", tmp_path / "mesh.toml")
    assert ended.code == 2
    assert message in ended.err
