"""Presets are made, copied and removed through Ollama's client and `mesh models create`."""

import hashlib
import json
import shutil

import ollama
import pytest

from harness import tiny_models
from harness.parrot import Parrot, serving

HELLO = [{"role": "user", "content": "w1 w2"}]


def test_presets_come_and_go_and_share_their_weights(lab, mesh, tmp_path):
    weights = tiny_models.sliding(tmp_path / "first.gguf")
    node = lab.serve(weights, "--ctx-size", 256, "--alias", "smol")
    with ollama.Client(node.url, trust_env=False) as client:

        def listed():
            names = [model.model for model in client.list().models]
            assert names == [each["id"] for each in node.http("GET", "/v1/models").json()["data"]]
            return names

        def tokens(name):
            return client.generate(name, "w1", raw=True).eval_count

        parameters = {"num_predict": 3, "ignore_eos": True, "num_ctx": 99, "stop": ["\n", '"']}
        body = {"model": "one:latest", "from": "SMOL", "system": 'Say "w3".', "template": "{{ }}"}
        lines = node.http("POST", "/api/create", json=body | {"parameters": parameters}).text
        said = [json.loads(line)["status"].split()[0] for line in lines.splitlines()]
        assert said == ["TEMPLATE", "num_ctx", "success"]
        client.copy("one", "two")
        client.delete("one")
        assert (tokens("two"), listed()) == (3, ["first", "smol", "two"])
        assert node.chat("w1", model="two", max_tokens=None)["usage"]["completion_tokens"] == 3

        (file := tmp_path / "Modelfile").write_text(client.show("two").modelfile)
        flags = "--max-tokens", 2, "--top-k", 5, "--cache-dir", node.cache_dir, "--json"
        made = json.loads(mesh("models", "create", "three", "--file", file, *flags).out)["preset"]
        assert (made["system"], made["parameters"]["stop"]) == ('Say "w3".', ["\n", '"'])
        assert (made["parameters"]["top_k"], tokens("three")) == (5, 2)

        blob = client.create_blob(shutil.copy(weights, tmp_path / "again.gguf"))
        client.create("four", files={"again.gguf": blob}, system="w4")
        assert client.show("four").details.parent_model == "first"
        assert node.http("HEAD", f"/api/blobs/{blob}").status_code == 404  # it was stored before
        other = tiny_models.dense(tmp_path / "other.gguf")
        client.create("five", files={"first.gguf": client.create_blob(other)}, system="w5")
        stored = client.show("five").details.parent_model
        assert stored.startswith("first-")
        assert client.show("five").parameters.split() == ["num_ctx", "256"]
        assert [model.model for model in client.ps().models] == ["first"]

        wrong = hashlib.sha256(b"this").hexdigest()
        for method, route, body, status, cause in [
            ("DELETE", "delete", {"model": stored}, 400, "These presets need"),
            ("DELETE", "delete", {"model": "smol"}, 400, "settings"),
            ("DELETE", "delete", {"model": "one"}, 404, "not found"),
            ("POST", "copy", {"source": "one", "destination": "x"}, 404, "not found"),
            ("POST", "copy", {"source": "five", "destination": "FIRST"}, 400, "another model's"),
            ("POST", "copy", {"source": "five", "destination": "smol"}, 400, "settings"),
            ("POST", "create", {"model": "x", "from": "two", "quantize": "q4_0"}, 400, "quantize"),
            ("POST", "create", {"model": "x", "files": {"x": wrong}}, 400, "POST it"),
            ("POST", f"blobs/sha256:{wrong}", "that", 400, "SHA-256 is"),
        ]:
            answer = node.http(method, f"/api/{route}", json=body)
            assert (answer.status_code, cause in answer.json()["error"]) == (status, True), body
        for name in ("five", stored):
            client.delete(name)
        assert listed() == ["first", "smol", "four", "three", "two"]
        assert not list(node.cache_dir.glob("files/*.gguf"))


@pytest.mark.anyio
async def test_only_the_operator_changes_models(tmp_path):
    (tmp_path / "admin").write_text("root")
    routes = [("POST", name) for name in ("pull", "create", "copy", "blobs/sha256:" + "0" * 64)]
    async with serving(Parrot(), admin_key_file=tmp_path / "admin") as http:
        for method, route in (*routes, ("DELETE", "delete")):
            refused = await http.request(method, f"/api/{route}", json={"model": "org/repo"})
            assert (refused.status_code, "operator" in refused.json()["error"]) == (403, True)
