"""The plugin tutorial, from its own code blocks to a node that drafts with the new proposer."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from stagemesh.cli.trial.link import slow_link
from stagemesh.cli.trial.node import free_port

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/proposer"
PROMPTS = (
    "Repeat this list twice: red kite, grey heron, barn owl, song thrush, house martin.",
    "Write a Python function that adds two numbers, and one that subtracts them.",
    "Why is the sea salty?",
)
RTT = 100
"""So slow that a draft pays on any CPU. Alone, a node sends one only if its own timings say so."""


def tutorial_files():
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    return dict(re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL))


def test_the_tutorial_builds_the_example_in_under_40_lines():
    files = tutorial_files()
    assert files.keys() == {"pyproject.toml", "stagemesh_example.py", "test_example.py"}
    assert files == {name: (EXAMPLE / name).read_text("utf-8") for name in files}
    assert len(files["stagemesh_example.py"].splitlines()) < 40


@pytest.fixture
def installed(tmp_path):
    """Variables under which a process has the example too."""
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--quiet", "--target", tmp_path / "site", EXAMPLE], check=True)
    paths = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def far_away():
    """Gives the flags of a node whose peers reach it over a slow link."""
    with ExitStack() as stack:

        def flags():
            port = free_port()
            relay = stack.enter_context(slow_link(port, RTT))
            return "--bind-port", port, "--advertise", f"127.0.0.1:{relay}", "--max-rtt-ms", 5000

        yield flags


def test_it_conforms_serves_and_replays_as_it_ran_live(installed, far_away, lab, smol, tmp_path):
    suite = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "test_example.py"]
    subprocess.run(suite, cwd=EXAMPLE, env=os.environ | installed, check=True)

    flags = ["--model", smol, "--split", "--speculative-strategy", "example", *far_away()]
    flags += ["--ctx-size", 256, "--parallel", 1, "--record", tmp_path / "trace"]
    window = [w for end in ("min", "max") for w in (f"--speculative-verify-window-{end}-tokens", 4)]
    window += ["--speculative-verify-window-pipeline-depth", 1]
    node = lab.node("a", *flags, *window, env=installed)
    lab.node("b", "--join", node.token(), *far_away())
    node.wait()
    live = [node.chat(prompt, max_tokens=48)["timings"] for prompt in PROMPTS]
    assert {timings["speculative_strategy"] for timings in live} == {"example"}
    accepted, drafted = (sum(t[key] for t in live) for key in ("draft_n_accepted", "draft_n"))
    assert 0 < accepted < drafted

    def replay(trace, *flags):
        model = ["--model", smol, "--cache-dir", node.cache_dir]
        ended = lab.run("replay", trace, *model, *flags, "--json", env=installed)
        assert ended.returncode == 0, ended.stderr
        return {score["proposer"]: score for score in json.loads(ended.stdout)["proposers"]}

    replayed = replay(tmp_path / "trace", *window, "--rtt", RTT)["example"]
    assert replayed["acceptance"] == pytest.approx(accepted / drafted, abs=0.05)
    sample = replay(EXAMPLE / "trace.jsonl", "--rtt", 20)
    assert sample["suffix"]["speedup"] > sample["example"]["speedup"] > 1
