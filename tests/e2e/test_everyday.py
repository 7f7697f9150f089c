"""Models that come and go, through the commands and the API, on real processes."""

import json
from operator import itemgetter

from harness.lab import until
from stagemesh.cli.trial.node import free_port


def listed(node):
    return [each["id"] for each in node.http("GET", "/v1/models").json()["data"]]


def test_pulled_models_load_on_request_and_loaded_ones_come_back(lab, fake, mesh, tmp_path):
    (config := tmp_path / "mesh.toml").write_text("default_model = false\nkeep_alive = '1h30m'")
    node = lab.node("a", "--config", config, env=fake).wait()
    assert lab.run("pull", "fake:Kept", "--cache-dir", node.cache_dir, env=fake).returncode == 0
    flags = ["--ctx-size", 300, "--alias", "*", "--alias", "b", "--speculative-strategy", "cache"]
    assert mesh("load", "fake:big", *flags, "--url", node.url).code == 0
    assert listed(node) == ["big", "Kept", "b"]
    assert node.http("GET", "/v1/models/B").json()["id"] == "b"
    assert [node.chat("hi", model=name)["model"] for name in ("kept", "gpt-5")] == ["Kept", "big"]
    shown = mesh("ps", "--url", node.url).out.splitlines()
    assert ("big (*) (b)" in shown[-2], "it is unloaded" in shown[-2]) == (True, True)
    assert "min from now" in shown[-1]
    assert json.loads(mesh("ps", "--json", "--url", node.url).out)[1]["expires_in"] > 1800

    node.kill()
    node.start("--config", config, "--no-load-on-request", env=fake).wait()
    (model,) = node.status()["models"]
    assert (model["id"], model["ctx_size"], model["speculative_strategy"]) == ("big", 300, "cache")
    assert listed(node) == ["big", "b"]
    refused = mesh("load", "fake:big", "--parallel", "many", "--url", node.url)
    assert (refused.code, "--parallel" in refused.err) == (2, True)


def test_after_every_node_is_killed_the_same_models_come_back(lab, fake, mesh):
    def served():
        kept = "id", "state", "head", "ctx_size", "parallel", "aliases", "speculative_strategy"
        models = sorted(a.status()["models"], key=itemgetter("id"))
        return [(*itemgetter(*kept)(model), len(model["stages"])) for model in models]

    a = lab.node("a", "--no-default-model", env=fake)
    b = lab.node("b", "--join", a.token(), env=fake)
    mesh("load", "fake:one", "--split", "--ctx-size", 300, "--parallel", 3, "--url", a.url)
    flags = "--ctx-size", 400, "--parallel", 1, "--alias", "*", "--speculative-strategy", "cache"
    mesh("load", "fake:two", *flags, "--url", b.url)
    expected = [
        ("one", "ready", "a", 300, 3, [], "suffix", 2),
        ("two", "ready", "b", 400, 1, ["*"], "cache", 1),
    ]
    until(lambda: served() == expected, "both models")
    before = [b.chat("hi", model=name)["choices"] for name in ("one", "gpt-5")]

    for node in (a, b):
        node.kill()
    b.start(env=fake)  # with no token
    a.start("--no-default-model", env=fake).wait()
    until(lambda: served() == expected, "both models to be back")
    assert [b.chat("hi", model=name)["choices"] for name in ("one", "gpt-5")] == before


def test_run_starts_a_node_or_uses_the_one_that_runs(lab, fake):
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = ("--max-tokens", 5, "--url", url)
    alone = lab.run("run", "fake", "Say", *flags, "--ctx-size", 300, env=fake, input="this")
    assert (alone.returncode, "Starting a node" in alone.stderr) == (0, True), alone.stderr

    node = lab.serve("fake:other", "--alias", "o", "--port", port, env=fake)
    beside = lab.run("run", "fake", "Say", *flags, env=fake, input="this")
    assert (beside.returncode, "Starting a node" in beside.stderr) == (0, False), beside.stderr
    found = [(model["aliases"], model["on_request"]) for model in node.status()["models"]]
    assert found == [(["o"], False), ([], True)]
