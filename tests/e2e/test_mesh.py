"""Real processes that die, freeze and take over from each other."""

import subprocess
import sys
from pathlib import Path

from lab import Node, until
from namespaces import require_namespaces
from stand_in_hub import StandInHub

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def benchmark(name, *arguments):
    command = [sys.executable, BENCHMARKS / name, *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_three_stages_give_the_same_answer_through_a_kill_a_freeze_and_a_cut(smol):
    require_namespaces()
    cases = ["kill-2-decode", "freeze-1-prefill", "cut-1-decode"]
    assert benchmark("failover.py", smol, *cases).count("same answer") == len(cases)


def test_a_short_soak(smol):
    printed = benchmark("soak.py", smol, "--minutes", 0.6, "--clients", 8)
    assert "plain: right" in printed


def test_identical_nodes_download_once_and_outlive_their_head(lab, smol, tmp_path):
    token = lab.run("invite", "--new").stdout.strip()
    config = tmp_path / "mesh.toml"
    nodes = [Node(name, tmp_path / name) for name in "abcd"]
    peers = [f"127.0.0.1:{node.bind_port}" for node in nodes]
    config.write_text(
        f'version = 1\njoin = "{token}"\npeer = {peers}\n'
        '[[models]]\nmodel = "org/smol:Q8_0"\nmodel_fit.ctx_size = 512\n'
    )
    with StandInHub() as hub:
        hub.publish("org/smol", {"smol-Q8_0.gguf": smol})
        for node in nodes:
            lab.nodes.append(
                node.start("--config", config, env=hub.environment(node.cache_dir / "hf"))
            )
        answers = {node.wait().chat("Hello")["choices"][0]["message"]["content"] for node in nodes}
        (model,) = nodes[0].status()["models"]
        size = smol.stat().st_size
        assert (len(answers), hub.sent // size) == (1, 1)

        (head,) = [node for node in nodes if node.name == model["head"]]
        nodes.remove(head)
        until(lambda: any("weights fetched ahead of need" in node.log() for node in nodes))
        head.kill()
        assert {node.chat("Hello")["choices"][0]["message"]["content"] for node in nodes} == answers
        assert len(nodes[0].status()["models"]) == 1
        assert hub.sent // size == 1
