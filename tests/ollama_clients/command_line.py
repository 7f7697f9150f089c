"""Ollama's own command line, against a node, in a network namespace with no route out.

`ollama` must be on the PATH.
"""

import json
import os
import shutil
import subprocess

import pytest

from harness import tiny_models
from harness.namespaces import Host, require_namespaces

MODELFILE = '''\
FROM {}
TEMPLATE """{{{{ .System }}}} {{{{ .Prompt }}}}"""
SYSTEM """You are Anna.
You live in Lisbon."""
PARAMETER temperature 0
PARAMETER num_predict 24
PARAMETER stop "<|im_end|>"
'''


@pytest.fixture
def host():
    require_namespaces()
    yield (host := Host(["unshare", "-rn"]))
    host.keeper.communicate()


def test_it_lists_shows_runs_creates_copies_and_removes(host, lab, smol, tmp_path):
    flags = "--alias", "pet", "--ctx-size", 512, "--parallel", 1
    node = lab.serve(smol, *flags, prefix=host.prefix)
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OLLAMA_HOST": node.url}

    def ollama(*words, works=True):
        options = {"env": variables, "cwd": tmp_path, "input": "", "capture_output": True}
        ran = subprocess.run([*host.prefix, "ollama", *words], text=True, timeout=120, **options)
        assert (ran.returncode == 0) == works, ran.stderr
        return ran

    def rows(command):
        return {row.split()[0]: row for row in ollama(command).stdout.splitlines()[1:]}

    def create(name, source):
        (tmp_path / "Modelfile").write_text(MODELFILE.format(source))
        return ollama("create", name)

    model, alias = rows("list")
    assert alias == "pet"
    assert "100% CPU" in rows("ps")[model]
    assert "context length 512" in " ".join(ollama("show", "pet").stdout.split())

    assert "TEMPLATE is not used" in create("anna", "pet").stderr
    assert ollama("show", "anna", "--system").stdout.strip() == "You are Anna.\nYou live in Lisbon."
    answer = ollama("run", "anna", "Where do you live?").stdout
    assert "Lisbon" in answer

    shutil.copy(smol, tmp_path / "again.gguf")  # it is uploaded, and found to be the same weights
    create("uploaded", "./again.gguf")
    ollama("cp", "uploaded", "copy")
    ollama("rm", "uploaded")
    assert ollama("run", "copy:latest", "Where do you live?").stdout == answer
    assert list(rows("ps")) == [model]

    (tmp_path / "shown").write_text(ollama("show", "copy", "--modelfile").stdout)
    ollama("create", "second", "-f", "shown")
    words = "models", "create", "third", "--file", tmp_path / "shown", "--url", node.url, "--json"
    assert json.loads(lab.run(*words, prefix=host.prefix).stdout)["notes"] == []
    assert len({rows("list")[name].split()[1] for name in ("anna", "second", "third")}) == 1

    tiny_models.sliding(tmp_path / "tiny.gguf")
    create("small", "./tiny.gguf")
    create("smaller", "./tiny.gguf")  # the node answers before it has been sent again
    assert ollama("run", "small", "w1 w2").stdout.strip()
    assert list(rows("ps")) == [model, "tiny"]
    assert "need tiny" in ollama("rm", "tiny", works=False).stderr
    ollama("rm", "small", "smaller", "tiny", "anna", "copy", "second", "third")
    assert list(rows("list")) == [model, "pet"]
    assert "not found" in ollama("rm", "anna", works=False).stderr
