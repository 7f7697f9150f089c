"""A store that Ollama itself has made is imported, and what is pulled answers by its names.

`ollama` must be on the PATH. It runs only in a network namespace with no route out.
"""

import json
import os
import shutil
import subprocess
from functools import partial

import pytest

from harness import tiny_adapters, tiny_models, tiny_projectors
from harness.lab import until
from harness.namespaces import Host, require_namespaces
from stand_in_hub import StandInHub
from stand_in_registry import StandInRegistry

SYSTEM = "You are Anna, who answers in one word."


@pytest.fixture
def library(smol, tmp_path):
    """Ollama's folder, once it has stopped, and the names that it lists."""
    require_namespaces()
    weights, projector = tiny_projectors.tiled(tmp_path)
    shutil.copy(smol, tmp_path / "smol.gguf")
    tiny_adapters.adapter(tmp_path / "tuned.gguf", smol)
    modelfiles = {
        "smol:135m": "FROM ./smol.gguf\nPARAMETER num_predict 12",
        "anna": f"FROM smol:135m\nSYSTEM {SYSTEM}\nPARAMETER num_predict 3\nPARAMETER num_ctx 512",
        "me/tuned:v1": "FROM smol:135m\nADAPTER ./tuned.gguf",
        "seeing": f"FROM ./{weights.name}\nFROM ./{projector.name}",
    }
    host, variables = Host(["unshare", "-rn"]), {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    ollama, options = [*host.prefix, "ollama"], {"env": variables, "cwd": tmp_path}
    run = partial(subprocess.run, capture_output=True, text=True, **options)
    with subprocess.Popen([*ollama, "serve"], stderr=subprocess.DEVNULL, **options) as server:
        try:
            until(lambda: run([*ollama, "list"]).returncode == 0, "Ollama to listen", polls=300)
            for name, text in modelfiles.items():
                (tmp_path / "Modelfile").write_text(text)
                created = run([*ollama, "create", name])
                assert created.returncode == 0, created.stderr
            run([*ollama, "cp", "anna", "copy"], check=True)
            rows = run([*ollama, "list"], check=True).stdout.splitlines()[1:]
        finally:
            server.terminate()
            host.keeper.communicate()
    return tmp_path / ".ollama", [row.split()[0] for row in rows]


def test_a_store_that_ollama_made_answers_by_its_names(library, lab):
    folder, names = library

    def stamps():
        return {path: path.stat().st_ctime_ns for path in folder.rglob("*")}

    before, node = stamps(), lab.node("a", "--no-default-model", "--ctx-size", 512, "--parallel", 1)
    imported = json.loads(lab.run("models", "import", folder, "--url", node.url, "--json").stdout)
    assert (len(imported["imported"]), imported["skipped"]) == (len(names), [])

    def ask(name, *turns, **user):
        messages = [*turns, {"role": "user", "content": "Tell me about Paris.", **user}]
        options = {"temperature": 0} | ({"num_predict": 2} if "seeing" in name else {})
        body = {"model": name, "messages": messages, "stream": False, "options": options}
        return node.http("POST", "/api/chat", json=body).raise_for_status().json()

    said = {name: ask(name) for name in names}
    text = {name: answer["message"]["content"] for name, answer in said.items()}
    assert len(names) == 5
    assert (said["smol:135m"]["eval_count"], said["anna:latest"]["eval_count"]) == (12, 3)
    spelt_out = ask("smol:135m", {"role": "system", "content": SYSTEM})["message"]["content"]
    assert spelt_out.startswith(text["anna:latest"])
    assert text["copy:latest"] == text["anna:latest"]
    assert not text["smol:135m"].startswith(text["anna:latest"])
    assert text["me/tuned:v1"] != text["smol:135m"]
    image = tiny_projectors.url_of(tiny_projectors.noise())
    shown = ask("seeing", images=[image.partition(",")[2]])
    assert shown["prompt_eval_count"] > said["seeing:latest"]["prompt_eval_count"]

    assert sorted(model["id"] for model in node.status()["models"]) == ["seeing", "smol:135m"]
    held = json.loads(lab.run("models", "list", "--url", node.url, "--json").stdout)
    assert held["disk_bytes"] < sum(each["outside_bytes"] for each in held["models"]) / 20
    assert stamps() == before


def test_a_node_pulls_into_its_own_store_and_answers_to_the_name(mesh, lab, tmp_path, monkeypatch):
    weights = tiny_models.sliding(tmp_path / "tiny-Q8_0.gguf")
    with StandInHub() as hub, StandInRegistry() as registry:
        hub.publish("acme/tiny", {weights.name: weights})
        for tag in ("1b", "latest"):
            registry.publish(f"tiny:{tag}", model=weights, params={"num_predict": 3})
        registry.redirect(monkeypatch)
        node = lab.node("a", "--no-default-model", "--ctx-size", 256, env=hub.environment(tmp_path))
        monkeypatch.setenv("MESH_URL", node.url)
        assert f"tiny:1b is ready on {node.url}" in mesh("pull", "tiny:1b").out
        for name in ("tiny", "hf.co/acme/tiny:Q8_0"):
            node.http("POST", "/api/pull", json={"model": name, "stream": False}).raise_for_status()
        missing = mesh("pull", "tiny:2b", "--node", "a")
    assert (missing.code, "Check its name and its tag" in missing.err) == (2, True)
    assert "No models yet" in mesh("models", "list", "--cache-dir", tmp_path / "cache").out
    stored = json.loads(mesh("models", "list", "--json").out)["models"]
    assert [each["id"] for each in stored] == ["acme/tiny:Q8_0", "tiny:1b"]
    assert node.http("GET", "/v1/models/hf.co/acme/tiny:Q8_0").is_success
    answer = node.chat("w1", model="tiny:latest", max_tokens=None, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 3
    assert "for one answer with no drafts\n  bound by the CPU and memory of a" in mesh("status").out
    assert "Removed acme/tiny:Q8_0 on" in mesh("models", "remove", "hf.co/acme/tiny:Q8_0").out
