"""Commands that talk to a node, against the real HTTP server and a scripted model."""

import json
import os
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal
from msgspec.structs import replace

from harness.parrot import Parrot, serving
from stagemesh import MeshError, PeerStatus, ShareStatus, StageStatus
from stagemesh.cli.completion import complete
from stagemesh.cli.remote import connect
from stagemesh.cli.trial.node import free_port


@pytest.fixture
def url_of():
    with start_blocking_portal() as portal, ExitStack() as stack:

        def start(node, **settings):
            manager = portal.wrap_async_context_manager(serving(node, **settings))
            return str(stack.enter_context(manager).base_url)

        yield start


def test_a_completion_streams_whole_text_and_marks_what_was_drafted(url_of):
    pieces = []
    with connect(url_of(Parrot("one\u2028two three", window=4))) as client:
        answer = complete(
            client, None, [{"role": "user", "content": "hi"}], lambda *p: pieces.append(p)
        )
    assert answer.text == "".join(text for text, _ in pieces) == "one\u2028two three"
    assert pieces[0] == ("one", 3)
    assert answer.timings.draft_n_accepted > 0


def test_an_answer_that_fails_midway_is_an_error(url_of):
    parrot = Parrot()
    parrot.fails_after = 2
    with connect(url_of(parrot)) as client, pytest.raises(MeshError, match="A stage was lost"):
        complete(client, None, [{"role": "user", "content": "hi"}])


def test_no_connection_is_used_twice(url_of):
    with connect(url_of(Parrot())) as client:
        first, second = (client.get("/health").extensions["network_stream"] for _ in range(2))
    assert first is not second


def test_the_key_comes_from_the_environment(mesh, url_of, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("sesame")
    monkeypatch.setenv("MESH_URL", url_of(Parrot(), api_key_file=tmp_path / "keys") + "/v1/")
    refused = mesh("status")
    assert refused.code == 2
    assert "MESH_API_KEY" in refused.err
    monkeypatch.setenv("MESH_API_KEY", "sesame\r\n")
    assert json.loads(mesh("status", "--json").out)["models"][0]["id"] == "parrot"


def test_a_peers_name_stays_text(mesh, url_of):
    parrot = Parrot()
    peer = PeerStatus(id="1", name="[red]b\x1b[2J", version="1", transport="tcp", rtt_ms=20.44)
    status = replace(parrot.status(), peers=(peer,))
    parrot.status = lambda: status
    out = mesh("status", "--url", url_of(parrot)).out
    assert "[red]b[2J" in out
    assert "tcp, 20.4 ms" in out


def test_each_node_of_a_shared_stage_has_its_share_and_its_times(mesh, url_of):
    def stage(start, *shares):
        nodes, layers = (
            tuple(s.node for s in shares),
            {"layer_start": start, "layer_end": start + 4},
        )
        return StageStatus(node=nodes[0], node_id="", nodes=nodes, shares=shares, **layers)

    a = ShareStatus(node="a", node_id="", share=0.75, memory=3072, computing_seconds=9)
    b = replace(a, node="[red]b", share=0.25, memory=1024, computing_seconds=6, waiting_seconds=3)
    parrot = Parrot()
    stages = stage(0, a, b), stage(4, ShareStatus(node="c", node_id=""))
    status = replace(parrot.status(), models=(replace(parrot.status().models[0], stages=stages),))
    parrot.status = lambda: status
    url = "--url", url_of(parrot)
    lines = [line for line in mesh("status", *url).out.splitlines() if "─" not in line]
    assert [" ".join(line.split()) for line in lines[-5:]] == [
        "layers 0 to 3 shared by 2 nodes",
        "node share memory computing waiting",
        "a 75% 3.0 KiB 9.0 s 0.0 s",
        "[red]b 25% 1.0 KiB 6.0 s 3.0 s",
        "layers 4 to 7 on c, 0 B",
    ]
    assert "a + [red]b, c" in mesh("ps", *url).out


def test_load_sends_a_local_path_whole_and_unload_any_id(mesh, url_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").touch()
    url = url_of(parrot := Parrot())
    for ref in ("m.gguf", "org/repo:Q4?#"):
        assert mesh("load", ref, "--url", url, "--detach").code == 0
    assert mesh("unload", "org/repo:Q4?#", "--url", url).code == 0
    assert parrot.loaded == [str(tmp_path / "m.gguf")]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("127.0.0.1:{}", "No node answers"),
        ("ftp://127.0.0.1:{}", "not a URL"),
        ("127.0.0.1:x", "not a URL"),
    ],
)
def test_a_wrong_url_gets_one_message(mesh, url, message):
    ended = mesh("status", "--url", url.format(free_port()))
    assert ended.code == 2
    assert message in ended.err


def test_bench_measures_a_running_server_on_prompts_that_all_differ(mesh, url_of):
    url = url_of(parrot := Parrot("A few words.", window=3))
    results = json.loads(mesh("bench", "--url", url, "--runs", 2, "--json").out)["results"]
    assert [(r["workload"], r["strategy"], r["runs"]) for r in results] == [
        (workload, "suffix", 2) for workload in ("edit", "tools", "chat")
    ]
    assert len({tuple(job.prompt) for job in parrot.jobs}) == len(parrot.jobs) == 1 + 3 * 2
    assert "drafts accepted" in mesh("bench", "--url", url, "--workload", "chat").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--strategy", "auto,ngram_mn=3"], "Did you mean ngram_min?"),
        (["--strategy", "nothing"], "not installed"),
        (["--url", "127.0.0.1:1", "--rtt", "0"], "leave out"),
        (["--workload", "chat", "--runs", "9999"], "Lower it"),
        (["--rtt", "nan"], "--rtt"),
    ],
)
def test_bench_refuses_a_mistake_before_it_starts_anything(mesh, flags, message):
    ended = mesh("bench", "--model", "absent.gguf", *flags)
    assert ended.code == 2
    assert message in ended.err


def test_piped_text_reaches_the_model_with_the_prompt(mesh, url_of, monkeypatch):
    url, (ours, theirs) = url_of(parrot := Parrot()), os.pipe()
    os.write(theirs, b"\xef\xbb\xbf-old\r\n+new\r\n")
    os.close(theirs)
    with os.fdopen(ours) as piped:
        monkeypatch.setattr("sys.stdin", piped)
        assert mesh("chat", "Review this", "--url", url).code == 0
    assert b"Review this\n\n-old\n+new\n" in bytes(parrot.jobs[0].prompt)


def test_a_conversation_takes_several_lines_and_keeps_a_history(
    mesh, url_of, monkeypatch, tmp_path
):
    url, typed = url_of(parrot := Parrot()), iter(['"""one', "", '  two"""', "/bye", "unread"])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    assert mesh("chat", "--url", url).code == 0
    (job,) = parrot.jobs
    assert b"one\n\n  two" in bytes(job.prompt)
    assert (tmp_path / "stagemesh/chat-history").stat().st_mode & 0o777 == 0o600


def test_a_socks_proxy_is_asked_only_for_other_machines(mesh, url_of, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy", "HTTP_PROXY", "http_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    url = url_of(Parrot()).replace("127.0.0.1", "0.0.0.0")
    assert mesh("status", "--url", url).code == 0
    monkeypatch.setattr("stagemesh.cli.remote.is_this_machine", lambda _: False)
    assert "No node answers" in mesh("status", "--url", url).err
