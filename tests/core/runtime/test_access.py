"""Key files that change, and what those who are not the operator may see and do."""

import json
import os

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from harness.parrot import Parrot, serving, settings_with
from stagemesh import PeerStatus, RequestError, StageStatus, UsageError
from stagemesh.callers import Caller
from stagemesh.runtime.accounts.book import Book, Count
from stagemesh.runtime.accounts.keeping import kept
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.http import Access
from stagemesh.runtime.http.routes import own_routes
from stagemesh.runtime.plugins import load_plugins

pytestmark = pytest.mark.anyio


async def who(access, key):
    try:
        return await access.identify({"x-api-key": key})
    except RequestError as error:
        return error.status


def count(book, name, tokens):
    caller = Caller(id=name, name=name, account=name)
    tab = book.open(caller, 0)
    tab.counts, tab.prompt_tokens = True, tokens
    book.close(caller, 0)


async def test_a_key_file_is_followed_and_never_leaves_the_node_open(tmp_path):
    (file := tmp_path / "keys").write_text("one\ntwo\n")
    access, stamp = Access(settings_with(api_key_file=file)), file.stat()
    two = await who(access, "two")
    file.write_text("six\ntwo\n")
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert [await who(access, key) for key in ("one", "two")] == [401, two]
    assert await who(access, "six") not in (401, two)

    with capture_logs() as logs:
        file.write_text("two\nnaïve\n")
        assert [await who(access, key) for key in ("six", "two")] == [401, two]
        file.write_text("two\n", "utf-16")
        assert [await who(access, "two") for _ in range(2)] == [two] * 2
        for change in (lambda: file.write_text(""), file.unlink):
            change()
            assert [await who(access, key) for key in ("two", "")] == [401] * 2
    causes = ["line 2", "not UTF-8", "holds no key", "cannot be read"]
    assert all(cause in line["reason"] for cause, line in zip(causes, logs, strict=True))
    file.write_text("two")
    assert await who(access, "two") == two


async def test_no_route_tells_a_caller_of_other_callers_or_nodes(tmp_path):
    (tmp_path / "keys").write_text("alice")
    (tmp_path / "admins").write_text("root")
    parrot = Parrot()
    peer = PeerStatus(id="secret-id", name="secret-attic", version="1", transport="tcp", rtt_ms=1)
    stage = StageStatus(node=peer.name, node_id=peer.id, layer_start=0, layer_end=1)
    (own,) = parrot.status().models
    models = (
        replace(own, head_id="0", stages=(replace(stage, nodes=(peer.name,)),)),
        replace(own, id="other", head=peer.name, head_id=peer.id, reason="/secret/file"),
    )
    status = replace(parrot.status(), peers=(peer,), models=models, lost={"gone": peer.name})
    parrot.status = lambda: status
    count(parrot.book, "secret-bob", 5)

    def down(*_):
        raise unavailable("Its head, secret-attic, is down.")

    parrot.call = down
    frontends = own_routes(parrot, Access(settings_with())), *load_plugins().frontends
    routes = [r for f in frontends for r in f.routes(parrot) if r.path not in f.public]
    body = {"model": "parrot", "prompt": "a", "input": "a", "content": "a", "max_tokens": 1}
    body |= {"messages": [{"role": "user", "content": "a"}], "stream": False}
    files = {"api_key_file": tmp_path / "keys", "admin_key_file": tmp_path / "admins"}
    async with serving(parrot, **files) as client:

        async def revealing(key, routes):
            found = set()
            for route in routes:
                method, path = min(route.methods), route.path.replace("{id:path}", "other")
                answer = await client.request(method, path, json=body, headers={"x-api-key": key})
                assert answer.status_code not in (401, 405, 500), path
                if key == "alice" and path.startswith(("/api/keys", "/api/members", "/api/invit")):
                    assert answer.status_code == 403, path
                found |= {path} if "secret" in answer.text else set()
            return found

        assert await revealing("alice", routes) == set()
        shown = {"/api/status", "/api/usage", "/metrics", "/console/view", "/v1/messages"}
        assert await revealing("root", [r for r in routes if r.path in shown]) == shown

        client.headers["x-api-key"] = "alice"
        loads = [{"model": "parrot", "keep_alive": time} for time in (0, "0s", -1, "-1m")]
        for path in ("/api/generate", "/api/chat"):
            assert {(await client.post(path, json=each)).status_code for each in loads} == {403}


async def test_counts_are_kept_in_a_file_with_a_version(tmp_path):
    for _ in range(2):
        async with kept(book := Book("a"), tmp_path, b"mesh"):
            count(book, "alice", 7)
    assert [(row.requests, row.prompt_tokens) for row in book.usage()] == [(2, 14)]
    async with kept(book := Book("a"), tmp_path, b"mesh"):
        book.merge({"b": {"bob": Count("bob", 1)}})
    for mesh, names in ((b"mesh", ["alice", "bob"]), (b"another", ["alice"])):
        async with kept(book := Book("a"), tmp_path, mesh):
            assert [row.name for row in book.usage()] == names
    file = tmp_path / "usage.json"
    assert (json.loads(file.read_text())["version"], file.stat().st_mode & 0o777) == (1, 0o600)
    for text, cause in (('{"version": 2}', "has version 2"), ("{", "is damaged")):
        file.write_text(text)
        with pytest.raises(UsageError, match=cause):
            await kept(Book("a"), tmp_path, b"mesh").__aenter__()
