"""The demo, the benchmark and the operator's commands, on real processes."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import tiny_models
from harness.lab import MESH, Node, alive, until


def test_the_demo_gives_one_answer_on_one_node_on_two_and_with_drafts(lab, smol, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    ended = lab.run("demo", "--model", smol, env={"TMPDIR": str(scratch)})
    assert (ended.returncode, "Traceback" in ended.stderr) == (0, False), ended.stderr
    assert re.search(r"head .*█  layers 0 to 29\n\n", ended.stdout)
    shares = re.findall(r"(head|worker) .* \d+% of layers 0 to 29\n", ended.stdout)
    assert shares == ["head", "worker"] * 2
    assert len(re.findall(r"(?:nodes?|drafts) .* \d+\.\d tok/s", ended.stdout)) == 3
    assert re.search(r"[1-9]\d* of \d+ tokens came from drafts", ended.stdout)
    assert "answers are identical" in ended.stdout
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_an_interrupted_demo_leaves_nothing_behind(lab, fake, tmp_path, number):
    (scratch := tmp_path / "scratch").mkdir()
    demo = Node("demo", tmp_path)
    command = [*MESH, "demo", "--model", "fake", "--cache-dir", demo.cache_dir]
    demo.launch(command, fake | {"TMPDIR": str(scratch)}, detach=True)
    lab.nodes.append(demo)
    until(lambda: demo.check() or len(demo.process.children()) == 2, "both nodes")
    family = demo.process.children(recursive=True)
    demo.process.send_signal(number)
    assert demo.process.wait() == 130
    until(lambda: not any(map(alive, family)), "the nodes to end", polls=100)
    assert "Traceback" not in demo.log()
    assert not any(scratch.iterdir())


def test_bench_compares_strategies_over_a_slow_link(lab, fake):
    flags = "--rtt 10 --mbit 50 --workload tools --runs 2 --max-tokens 40 --seed 1 --json"
    flags += " --strategy disabled --strategy cache,verify_window_max_tokens=4"
    ended = lab.run("bench", "--model", "fake", *flags.split(), env=fake | {"FAKE_DIVIDES": "1"})
    assert ended.returncode == 0, ended.stderr
    plain, drafted = json.loads(ended.stdout)["results"]
    assert (plain["acceptance"], plain["matched"], drafted["matched"]) == (None, None, 2)
    assert drafted["acceptance"] > 0
    assert drafted["lookup_us"] > 0
    assert [share > 0 for share in drafted["stage_busy"]] == [True, True]
    # No machine, however fast, beats one round trip for each token.
    assert plain["decode_tok_s"] < 1000 / 10


def test_bench_compares_one_node_with_two_that_share_a_stage(mesh, tmp_path):
    model = tiny_models.dense(tmp_path / "tiny.gguf")
    (prompts := tmp_path / "prompts").write_text("w1 w2")
    flags = "--shared --max-tokens 20 --ctx-size 256 --strategy disabled --json"
    ended = mesh("bench", "--model", model, "--prompts", prompts, *flags.split())
    assert ended.code == 0, ended.err
    one, two = json.loads(ended.out)["results"]
    assert (one["strategy"], one["node_waiting"]) == ("disabled on 1 node", [])
    assert (len(two["stage_busy"]), two["matched"]) == (1, 1)
    assert [share > 0 for share in two["node_waiting"]] == [True, True]


def test_bench_refuses_to_share_a_model_that_does_not_divide(lab, fake):
    refused = lab.run("bench", "--model", "fake", "--shared", env=fake)
    assert (refused.returncode, "cannot share a stage of fake" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "advice"), [("--mbit 10", "Pass --rtt too"), ("--shared --rtt 0", "Leave out --rtt")]
)
def test_bench_refuses_a_link_that_it_would_not_simulate(mesh, flags, advice):
    refused = mesh("bench", *flags.split())
    assert (refused.code, advice in refused.err) == (2, True)


def test_bench_takes_turns_with_another_server_at_a_temperature(lab, fake, mesh):
    ours, theirs = (lab.serve("fake", env=fake).url for _ in range(2))
    flags = "--workload chat --runs 2 --max-tokens 20 --seed 1 --temperature 0.7 --json"
    ended = mesh("bench", "--url", ours, "--against", theirs, *flags.split())
    _, other = json.loads(ended.out)["results"]
    assert (other["strategy"], other["matched"]) == (theirs, 2)


def test_load_status_and_unload(lab, fake, mesh):
    url = "--url", lab.serve("fake", env=fake).url
    assert "second  ready" in mesh("load", "fake:second", *url).out
    assert mesh("status", *url).out.count("layers 0 to 7 on a") == 2
    assert mesh("unload", "second", *url).code == 0
    assert mesh("status", *url).out.partition("second")[0].endswith("Loaded on request: ")
    for command in ("load", "unload"):
        refused = mesh(command, "absent.gguf", *url)
        assert refused.code == 2
        assert "absent.gguf" in refused.err


def test_unloading_cancels_a_load_whose_source_has_stalled(lab):
    with socket.create_server(("127.0.0.1", 0)) as source, ThreadPoolExecutor() as pool:
        node = lab.node("a", "--join", lab.run("invite", "--new").stdout)
        ref = f"http://127.0.0.1:{source.getsockname()[1]}/slow.gguf"
        loading = pool.submit(node.http, "POST", "/api/models", json={"model": ref})
        with source.accept()[0]:  # and it is never answered
            assert node.http("DELETE", "/api/models/slow").json()["unloaded"]
            assert "was unloaded" in loading.result().json()["error"]["message"]
            assert node.status()["models"] == []
