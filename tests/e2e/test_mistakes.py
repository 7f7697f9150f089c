"""A user's mistake gets one clear message from a real process, and nothing is left running."""

import signal
import socket

import httpx
import pytest

from harness.lab import alive, until
from stagemesh.runtime.peers.token import MeshSecret, Token, parse_token


def refusal(node):
    assert node.process.wait() == 2
    assert "Traceback" not in node.log()
    (message,) = [line for line in node.log().splitlines() if line.startswith("error: ")]
    return message


def test_a_missing_model(lab, tmp_path):
    assert "absent.gguf" in refusal(lab.start("a", "--model", tmp_path / "absent.gguf"))


@pytest.mark.parametrize("kept", [1000, 20_000_000], ids=["in the header", "in the weights"])
def test_a_truncated_model(lab, smol, tmp_path, kept):
    with smol.open("rb") as whole:
        (tmp_path / "cut.gguf").write_bytes(whole.read(kept))
    message = refusal(lab.start("a", "--model", tmp_path / "cut.gguf"))
    assert "cut.gguf" in message
    assert "truncated" in message or "cut short" in message


@pytest.mark.parametrize("flag", ["--port", "--bind-port"])
def test_a_busy_port(lab, fake, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        message = refusal(lab.start("a", "--model", "fake", flag, port, env=fake))
    assert all(words in message for words in (str(port), "in use", flag))


def test_a_wrong_token(lab, fake):
    token = lab.serve("fake", env=fake).token()
    right = parse_token(token)
    wrong = Token(MeshSecret.new(), right.transports, right.addresses).encode()
    for text in (token[:-9], wrong):
        node = lab.start("b", "--join", text)
        assert "mesh invite" in refusal(node)
        assert text not in node.log()


def test_ctrl_c_in_mid_answer_leaves_no_process(lab, smol):
    head = lab.serve(smol, "--ctx-size", 512, "--parallel", 1)
    family = [head.process, *head.process.children(recursive=True)]
    body = {"messages": [{"role": "user", "content": "Count."}], "stream": True, "ignore_eos": True}
    with httpx.stream(
        "POST", head.url + "/v1/chat/completions", json=body, trust_env=False, timeout=300
    ) as answer:
        lines = answer.iter_lines()
        next(lines)
        head.signal(signal.SIGINT)
        assert head.process.wait() in (0, 130)
    until(lambda: not any(map(alive, family)), "the stages to end", polls=100)
    assert "Traceback" not in head.log()
