"""The three commands, as processes."""

import json
import signal

from harness.lab import until
from stagemesh.runtime.peers.state import open_state

# So that the test need not wait for a lost mesh to be given up.
IMPATIENT = """
import sys
if "--public" in sys.orig_argv:
    from stagemesh.runtime.listed import joining
    joining.LOST_SECONDS = 2
    from stagemesh.cli import public
    public.RETRY_SECONDS = 0.5
"""


def test_a_stranger_asks_a_listed_mesh_and_moves_on_when_it_goes(lab, fake, relay, mesh, tmp_path):
    def listed():
        return json.loads(mesh("discover", relay, "--json").out)

    def ask():
        body = {"model": "fake", "prompt": "the cat sat on the mat", "max_tokens": 8}
        return client.http("POST", "/v1/completions", json=body)

    with open_state(own := tmp_path / "own"):
        pass
    before = {path: path.read_bytes() for path in own.iterdir()}
    (tmp_path / "sitecustomize.py").write_text(IMPATIENT)

    limits = "--publish-parallel", 3, "--publish-tokens-per-day", 10
    first = lab.start("first", "--model", "fake", "--publish", relay, *limits, env=fake).wait()
    (row,) = until(listed)
    assert row == row | {"name": "first", "models": ["fake"], "parallel": 3, "tokens_per_day": 10}

    env = {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    flags = "--public", relay, "--state-dir", own, "--log-level", "error"
    client = lab.start("c", *flags, command="client", env=env).wait()
    assert "will read your prompts" in client.log()
    assert client.status()["node"]["role"] == "client"
    assert ask().json()["usage"]["completion_tokens"] > 0
    assert ask().status_code == 429
    assert '"/strangers"' in mesh("usage", "--url", first.url, "--json").out

    first.signal(signal.SIGINT)
    first.process.wait()
    assert listed() == []
    lab.start("second", "--model", "fake", "--publish", relay, env=fake).wait()
    until(lambda: "'second'" in client.log() or client.check())
    client.wait()
    assert ask().is_success
    assert client.log().count("will read your prompts") == 2

    client.signal(signal.SIGTERM)
    assert client.process.wait() == 0
    assert {path: path.read_bytes() for path in own.iterdir()} == before
    assert not list(tmp_path.glob("stagemesh-public-*"))
