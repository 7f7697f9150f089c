"""Keys and usage as an operator meets them: real nodes, and the `mesh` command."""

import json
import signal
import socket

from stagemesh.cli.operator import find_node

BODY = {"prompt": "one two", "max_tokens": 5, "ignore_eos": True}


def test_a_key_from_its_adding_to_after_its_revoking(lab, fake, mesh, monkeypatch, tmp_path):
    a = lab.serve("fake", env=fake)
    b = lab.node("b", "--join", a.token(), env=fake).wait()

    def ask(node, key, **fields):
        headers = {"authorization": f"Bearer {key}"}
        return node.http("POST", "/v1/completions", json=BODY | fields, headers=headers)

    def used(*where):
        rows = json.loads(mesh("usage", "--json", *where).out)
        return {
            r["name"]: (r["requests"], r["prompt_tokens"], r["completion_tokens"]) for r in rows
        }

    added = mesh("keys", "add", "Zoë", "--parallel", 1, "--model", "fake", "--url", a.url)
    (key,) = added.out.splitlines()
    assert [ask(node, each).status_code for each in (key, "x") for node in (b, a)] == [
        200,
        200,
        401,
        401,
    ]
    assert ask(b, key, n=2).json()["usage"]["total_tokens"] == 17
    assert used("--url", a.url) == used("--state-dir", b.state_dir) == {"Zoë": (3, 21, 20)}
    metrics = b.http("GET", "/metrics", headers={"x-api-key": key}).text
    assert 'stagemesh_key_completion_tokens_total{key="Zoë"} 15.0' in metrics
    assert "Zoë" in a.log()

    # Loopback proves nothing now, and neither does a key that is not an admin's.
    for name, value in (("MESH_API_KEY", key), ("MESH_STATE_DIR", str(tmp_path))):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert mesh("keys", "list", "--state-dir", a.state_dir).code == 0
            for command in (["add", "eve"], ["list"], ["revoke", "Zoë"]):
                assert mesh("keys", *command, "--url", a.url).code == 2
    for words, cause in (
        (["add", "zoë"], "There is a key named 'Zoë'"),
        (["add", "operator"], "cannot be"),
        (["add", "a/b"], "no slash"),
        (["add", ""], "from 1 to 64"),
        (["add", "x", "--parallel", 0], ">= 1"),
        (["add", "x", "--admin", "--parallel", 1], "takes no limits"),
        (["revoke", "Zoe"], "Did you mean Zoë?"),
        (["revoke", ".."], "no key named"),
    ):
        refused = mesh("keys", *words, "--url", b.url)
        assert (refused.code, refused.out, cause in refused.err) == (2, "", True), refused.err

    b.signal(signal.SIGINT)
    b.process.wait()
    a.signal(signal.SIGINT)
    a.process.wait()
    files = [path for node in (a, b) for path in node.state_dir.rglob("*") if path.is_file()]
    assert not any(key.encode() in path.read_bytes() for path in files)
    assert key not in a.log() + b.log()

    # This name is loopback, though the node cannot know it. Its keys let it listen there.
    a.start("--model", "fake", "--host", "127.1", env=fake).wait()
    assert used("--url", a.url) == {"Zoë": (3, 21, 20)}
    assert ask(a, key).is_success
    assert "ask fake, 1 at once" in mesh("keys", "list", "--url", a.url).out
    assert mesh("keys", "revoke", "Zoë", "--url", a.url).code == 0
    assert json.loads(mesh("keys", "list", "--json", "--url", a.url).out) == []
    assert ask(a, key).status_code == 401

    # The operator's key goes to its own node alone.
    with socket.create_server(("127.0.0.2", a.port)):
        assert find_node("127.0.0.2", a.port, a.state_dir) is None
    assert find_node("127.0.0.1", a.port + 1, a.state_dir) is None
    assert find_node("localhost", a.port, None).host == "127.0.0.1"
