"""Real nodes finding each other. Most have no model, so they start quickly."""

import json
import signal
import subprocess
import sys

import pytest

from lab import until
from namespaces import Lan
from stagemesh.runtime.token import MeshSecret, Token

FETCH = """
import sys, urllib.request as u
body = sys.stdin.buffer.read() or None
request = u.Request(sys.argv[1], body, {"content-type": "application/json"})
sys.stdout.buffer.write(u.build_opener(u.ProxyHandler({})).open(request).read())
"""


@pytest.fixture
def lan():
    with Lan() as lan:
        yield lan


def fetch(node, path, body=None):
    command = [*node.prefix, sys.executable, "-S", "-c", FETCH, node.url + path]
    sent = json.dumps(body) if body else ""
    return json.loads(subprocess.check_output(command, input=sent, text=True))


def meets(node, *names):
    """Wait until these are exactly the node's peers, and return them."""

    def found():
        node.check()
        peers = fetch(node, "/api/status")["peers"]
        return sorted(peer["name"] for peer in peers) == sorted(names) and [peers]

    return until(found, f"{node.name} to have the peers {names}", polls=600)[0]


def new_token(*transports):
    return Token(MeshSecret.new(), transports).encode()


def test_rotation_shuts_out_the_old_token_but_not_the_member_who_joined_with_it(lab):
    a = lab.node("a", "--join", new_token())
    old = a.token()
    b = lab.node("b", "--join", old)
    meets(a, "b")
    new = lab.run("invite", "--rotate", "--state-dir", a.state_dir).stdout
    until(lambda: "mesh secret rotated" in b.log())
    b.kill()
    b.start("--join", old, "--bind-port", 0).wait("/health")
    outsider = lab.start("x", "--join", old)
    lab.start("c", "--join", new)
    assert outsider.process.wait() == 2
    assert outsider.log().count("rotated out") == 1
    assert "Traceback" not in outsider.log()
    meets(b, "a", "c")


@pytest.mark.parametrize("transport", ["tcp", "quic"])
def test_nodes_find_each_other_by_mdns_and_again_after_a_change_of_address(lab, lan, transport):
    ours, hosts = new_token(transport), {name: lan.host() for name in "abx"}
    a, b, x = (
        lab.start(
            name, "--auto", "--bind-ip", "0.0.0.0", "--join", token, prefix=hosts[name].prefix
        )
        for name, token in zip("abx", [ours, ours, new_token(transport)], strict=True)
    )
    for node in (a, b, x):
        node.wait("/health")
    (peer,) = meets(a, "b")
    assert peer["transport"] == transport

    hosts["b"].run("ip link set eth0 down; ip addr flush eth0")
    meets(a)
    hosts["b"].run("ip addr add 10.77.0.99/24 dev eth0; ip link set eth0 up")
    meets(a, "b")
    meets(x)
    assert "holds another secret" not in x.log()

    a.signal(signal.SIGINT)
    assert a.process.wait() == 0
    assert "Traceback" not in a.log()


def test_a_model_is_split_over_quic_with_a_worker_behind_a_nat(lab, lan, smol):
    public, private, token = lan.host(), lan.behind_nat(), new_token("quic")
    flags = "--bind-ip", "0.0.0.0", "--join", token
    worker = lab.start("b", *flags, "--peer", f"{public.ip}:9338", prefix=private.prefix)
    flags += "--bind-port", 9338, "--model", smol, "--split", "--ctx-size", 256
    head = lab.start("a", *flags, prefix=public.prefix).wait()
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"messages": [question], "temperature": 0, "max_tokens": 12}
    answer = fetch(head, "/v1/chat/completions", body)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    status = fetch(head, "/api/status")
    assert [stage["node"] for stage in status["models"][0]["stages"]] == ["a", "b"]
    assert status["peers"][0]["transport"] == "quic"
    worker.check()


def test_quic_tells_a_frozen_node_from_a_killed_one(lab, lan):
    prefix = lan.unplugged().prefix
    a = lab.node("a", "--join", new_token("quic"), prefix=prefix)
    b = lab.node("b", "--join", a.token(), prefix=prefix)
    meets(a, "b")
    b.signal(signal.SIGSTOP)
    meets(a)
    b.signal(signal.SIGCONT)
    meets(a, "b")
    b.kill()
    meets(a)
    frozen, killed = [line for line in a.log().splitlines() if "peer lost" in line]
    assert "silent for" in frozen
    assert "silent for" not in killed
