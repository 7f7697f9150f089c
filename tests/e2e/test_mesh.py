"""Real processes that die, freeze and take over from each other."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from harness.lab import Node, until
from harness.namespaces import require_namespaces
from stand_in_hub import StandInHub

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@contextmanager
def benchmark(name, *arguments):
    """Starts it. Gives a function that waits for it to pass, and returns what it has printed."""

    def printed():
        code = process.wait()
        output.seek(0)
        text = output.read()
        assert code == 0, text
        return text

    command = [sys.executable, BENCHMARKS / name, *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
    ):
        try:
            yield printed
        finally:
            process.send_signal(signal.SIGINT)  # so that it ends its nodes


@pytest.fixture(scope="module")
def soak(smol):
    """It rests for half of its time, so another test runs meanwhile."""
    with benchmark("soak.py", smol, "--minutes", 0.6, "--clients", 8) as printed:
        yield printed


@pytest.mark.usefixtures("soak")
def test_three_stages_give_the_same_answer_through_a_kill_a_freeze_and_a_cut(smol):
    require_namespaces(firewall=True)
    cases = ["kill-2-decode", "freeze-1-prefill", "cut-1-decode"]
    with benchmark("failover.py", smol, *cases) as printed:
        assert printed().count("same answer") == len(cases)


def test_two_nodes_share_a_stage_and_the_answer_outlives_the_follower(lab, smol):
    flags = "--split-mode", "tensor", "--exact", "--ctx-size", 256, "--no-prefix-cache"
    head, follower = lab.split(smol, *flags, "--speculative-strategy", "disabled")
    client = openai.OpenAI(base_url=f"{head.url}/v1", api_key="none", max_retries=0)

    def pieces():
        messages = [{"role": "user", "content": "Tell me a story."}]
        fields = {"model": "smol", "max_tokens": 64, "seed": 3, "extra_body": {"ignore_eos": True}}
        stream = client.chat.completions.create(messages=messages, stream=True, **fields)
        return filter(None, (chunk.choices[0].delta.content for chunk in stream))

    def stage():
        (model,) = head.status()["models"]
        return model["stages"][0], model["counters"]

    begun = next(rest := pieces())
    follower.signal(signal.SIGSTOP)  # or the answer might end before the kill
    shared, counters = stage()
    follower.kill()
    text = begun + "".join(rest)
    assert shared["nodes"] == ["a", "b"]
    assert all(share["computing_seconds"] > 0 for share in shared["shares"])
    assert 0 < counters["generated_tokens"] < 64
    alone, counters = stage()
    assert (alone["nodes"], counters["failovers"]) == (["a"], 1)
    assert "".join(pieces()) == text


def test_a_short_soak(soak):
    assert "plain: right" in soak()


def constrained_streams(node):
    """A long tool call, and a long answer in a schema."""
    numbers = {"type": "array", "items": {"enum": [10, 25, 77]}, "minItems": 40, "maxItems": 40}
    schema = {"type": "object", "properties": {"numbers": numbers}, "required": ["numbers"]}
    schema["additionalProperties"] = False
    formats = [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": schema},
            }
        },
        {
            "tools": [{"type": "function", "function": {"name": "add", "parameters": schema}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        },
    ]
    asked = {"messages": [{"role": "user", "content": "Pick numbers."}]}
    asked |= {"model": node.status()["models"][0]["id"], "seed": 1, "temperature": 1}
    asked |= {"stream": True, "stream_options": {"include_usage": True}}
    client = openai.OpenAI(base_url=f"{node.url}/v1", api_key="none", max_retries=0)
    return [client.chat.completions.create(**asked, **each) for each in reversed(formats)]


def read(stream):
    """Its text or arguments, how many calls it began, and its usage."""
    *chunks, last = stream
    deltas = [chunk.choices[0].delta for chunk in chunks]
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    pieces = [delta.content or "" for delta in deltas] + [c.function.arguments or "" for c in calls]
    usage = last.usage.prompt_tokens, last.usage.completion_tokens
    return "".join(pieces), sum(bool(call.id) for call in calls), usage


def test_identical_nodes_download_once_and_outlive_their_head(lab, smol, tmp_path):
    token = lab.run("invite", "--new").stdout.strip()
    config = tmp_path / "mesh.toml"
    nodes = [Node(name, tmp_path / name) for name in "abcd"]
    peers = [f"127.0.0.1:{node.bind_port}" for node in nodes]
    config.write_text(
        f'version = 1\njoin = "{token}"\npeer = {peers}\n'
        '[[models]]\nmodel = "org/smol:Q8_0"\nmodel_fit.ctx_size = 512\nexact = true\n'
        'speculative.strategy = "disabled"\n'  # or the answers would end in a few chunks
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
        right = [read(stream) for stream in constrained_streams(nodes[0])]
        streams = constrained_streams(nodes[0])
        begun = [[next(stream) for _ in range(4)] for stream in streams]
        head.kill()
        assert [read([*first, *rest]) for first, rest in zip(begun, streams, strict=True)] == right
        assert all(len(json.loads(text)["numbers"]) == 40 for text, *_ in right)
        assert nodes[0].log().count("request handed on") == 2
        assert {node.chat("Hello")["choices"][0]["message"]["content"] for node in nodes} == answers
        assert len(nodes[0].status()["models"]) == 1
        assert hub.sent // size == 1
