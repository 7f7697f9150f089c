import json
import socket
from itertools import pairwise

import anyio
import pytest
from structlog.testing import capture_logs

from harness.parrot import Parrot, serving, settings_with
from stagemesh import UsageError
from stagemesh.exchange import KEEP_ALIVE_SECONDS
from stagemesh.runtime.answering.limits import MAX_BODY_BYTES, MAX_TEXT_BYTES
from stagemesh.runtime.http import listen
from stagemesh.runtime.http.access import Access
from stagemesh.runtime.http.server import application
from stagemesh.runtime.plugins import load_plugins

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
STREAMED = json.dumps(HELLO | {"stream": True}).encode()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfalice\r\n\r\n# a comment\r\n bob \r\n")
    (tmp_path / "admin").write_text("root")
    return {"api_key_file": tmp_path / "keys", "admin_key_file": tmp_path / "admin"}


async def test_health_answers_while_the_node_is_not_ready():
    parrot = Parrot()
    async with serving(parrot) as client:
        assert (await client.get("/readyz")).status_code == 200
        parrot.ready = False
        assert (await client.get("/readyz")).status_code == 503
        assert (await client.get("/health")).status_code == 200


async def test_every_route_but_the_public_ones_needs_a_key(keys):
    parrot = Parrot()
    paths = {"/api/status", "/api/models", "/api/plan", "/no/such/route"}
    for frontend in load_plugins().frontends:
        paths |= {route.path for route in frontend.routes(parrot)} - set(frontend.public)
    async with serving(parrot, **keys) as client:
        for path in paths:
            for headers in ({}, bearer("alic"), bearer("# a comment"), {"x-api-key": ""}):
                assert (await client.post(path, headers=headers)).status_code == 401, path
        assert (await client.get("/health")).status_code == 200


async def test_each_key_is_one_caller_that_does_not_reveal_it(keys):
    parrot = Parrot()
    async with serving(parrot, **keys) as client:
        for headers in (bearer("alice"), {"x-api-key": "alice"}, bearer("bob")):
            response = await client.post(CHAT, json=HELLO, headers=headers)
            assert response.headers["x-request-id"] == parrot.jobs[-1].request
    alice, alice_again, bob = (job.caller for job in parrot.jobs)
    assert alice == alice_again != bob
    assert "alice" not in alice


async def test_a_key_is_the_same_caller_at_every_node_of_one_mesh(keys):
    meshes = (b"one mesh", b"one mesh", b"another")
    here, there, elsewhere = [
        await Access(settings_with(**keys), mesh).identify({"x-api-key": "alice"})
        for mesh in meshes
    ]
    assert here == there != elsewhere


@pytest.mark.parametrize(
    ("files", "host", "key", "status"),
    [
        ((), "127.0.0.1", None, 200),
        ((), "0.0.0.0", None, 403),
        (("api_key_file",), "127.0.0.1", "alice", 403),
        (("admin_key_file",), "127.0.0.1", None, 403),
        (("api_key_file", "admin_key_file"), "127.0.0.1", "alice", 403),
        (("api_key_file", "admin_key_file"), "127.0.0.1", "root", 200),
    ],
)
async def test_only_the_operator_loads_and_unloads(keys, files, host, key, status):
    given = {name: keys[name] for name in files}
    async with serving(Parrot(), host=host, no_auth=not files, **given) as client:
        client.headers.update(bearer(key) if key else {})
        responses = [
            await client.post("/api/plan", json={"model": "org/repo"}),
            await client.post("/api/models", json={"model": "org/repo"}),
            await client.delete("/api/models/org/repo"),
        ]
    assert [response.status_code for response in responses] == [status] * 3


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"origin": "https://app.example"}, 200),
    ],
)
async def test_a_page_needs_to_be_named_to_use_a_keyless_server(headers, status):
    async with serving(Parrot(), allow_origin=("https://App.example/",)) as client:
        response = await client.post(CHAT, json=HELLO, headers=headers)
    assert response.status_code == status
    named = headers.get("origin") == "https://app.example"
    assert ("access-control-allow-origin" in response.headers) == named


async def test_a_named_page_gets_its_preflight_without_a_key(keys):
    asked = {
        "origin": "https://app.example",
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    async with serving(Parrot(), allow_origin=("https://app.example",), **keys) as client:
        response = await client.options(CHAT, headers=asked)
    assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert response.headers["access-control-allow-headers"] == "authorization"


async def chunks():
    for _ in range(17):
        yield b" " * (MAX_TEXT_BYTES // 16)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (lambda: b" " * (MAX_BODY_BYTES + 1), 413, "request_too_large"),
        (chunks, 413, "request_too_large"),
        (lambda: b"[" * 100_000, 400, "limit_exceeded"),
        (lambda: b'{"a":[[],' * 100_000, 400, "limit_exceeded"),
        (lambda: b'{"a":[' + b"[1]," * 250_000, 400, "limit_exceeded"),
        (lambda: b'{"a":{' + b'"a":1,' * 450_000, 400, "limit_exceeded"),
        (lambda: b'{"a":[' + b"1," * 1_300_000, 400, "limit_exceeded"),
        (lambda: b"", 400, "invalid_json"),
        (lambda: b'{"messages": "\xff"}', 400, "invalid_json"),
        (lambda: b'{"unknown": "\xff", "messages": []}', 400, "invalid_json"),
        (lambda: b"[]", 400, "invalid_request"),
    ],
)
async def test_a_bad_body_is_refused_and_the_next_is_served(body, status, code):
    async with serving(Parrot()) as client:
        response = await client.post(CHAT, content=body())
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)
        assert (await client.post(CHAT, json=HELLO)).is_success


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot be read"), (b"\n# none\n", "holds no key"), ("a".encode("utf-16"), "UTF-8")],
)
def test_a_bad_key_file_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(UsageError, match=f"--api-key-file .*keys .*{cause}"):
        listen(settings_with(api_key_file=tmp_path / "keys"))


def test_a_public_host_needs_keys():
    with pytest.raises(UsageError, match=r"--api-key-file FILE, or --no-auth"):
        listen(settings_with(host="0.0.0.0"))


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UsageError, match=f"Port {port} .* is in use"):
            listen(settings_with(port=port))


async def test_stopping_the_server_ends_the_answers_in_progress():
    parrot = Parrot()
    parrot.pause = 1000
    async with serving(parrot) as client:
        stream = await anyio.connect_tcp("127.0.0.1", client.base_url.port)
        head = b"POST %b HTTP/1.1\r\nhost: localhost\r\n" % CHAT.encode()
        await stream.send(head + b"content-length: %d\r\n\r\n" % len(STREAMED) + STREAMED)
        assert b"200 OK" in await stream.receive()
    assert parrot.running == 0
    await stream.aclose()


class Caller:
    """Calls the application with no socket, so that the clock can be virtual."""

    def __init__(self, parrot, *, reads=True):
        self.application = application(parrot, Access(settings_with()), load_plugins().frontends)
        self.reads, self.received, self.hung_up = reads, [], anyio.Event()

    async def post(self, body):
        unsent = [{"type": "http.request", "body": body}]

        async def receive():
            if unsent:
                return unsent.pop()
            await self.hung_up.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            self.received.append((anyio.current_time(), message.get("body", b"")))
            if not self.reads:
                await self.hung_up.wait()

        scope = {"type": "http", "method": "POST", "path": CHAT, "headers": []}
        await self.application(scope, receive, send)


@pytest.mark.virtual_clock
async def test_a_long_wait_is_filled_with_keep_alives():
    parrot = Parrot("a")
    parrot.pause = 100
    caller = Caller(parrot)
    await caller.post(STREAMED)
    times, bodies = zip(*caller.received, strict=True)
    assert max(later - earlier for earlier, later in pairwise(times)) <= KEEP_ALIVE_SECONDS
    assert b": keep-alive\n\n" in bodies
    assert bodies[-2:] == (b"data: [DONE]\n\n", b"")


@pytest.mark.virtual_clock
@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_cancels_the_job_at_once(stream):
    parrot = Parrot()
    parrot.pause = 100
    caller = Caller(parrot)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(caller.post, json.dumps(HELLO | {"stream": stream}).encode())
        await anyio.sleep(1)
        assert parrot.running == 1
        caller.hung_up.set()
    assert (parrot.running, parrot.measured[0].seconds) == (0, 1)


@pytest.mark.virtual_clock
async def test_a_client_that_does_not_read_holds_up_nobody():
    parrot = Parrot()
    stuck, other = Caller(parrot, reads=False), Caller(parrot)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stuck.post, STREAMED)
        await anyio.sleep(1)
        await other.post(STREAMED)
        assert (len(stuck.received), other.received[-2]) == (1, (1, b"data: [DONE]\n\n"))
        stuck.hung_up.set()


@pytest.mark.parametrize("chunked", [False, True])
async def test_an_offer_of_http_2_is_declined_and_the_body_is_read(chunked):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEA"}

    async def chunks():
        for byte in json.dumps(HELLO).encode():
            yield bytes([byte])

    async with serving(Parrot()) as client:
        for _ in range(2):  # the connection is kept
            body = {"content": chunks()} if chunked else {"json": HELLO}
            answer = await client.post(CHAT, headers=offer, **body)
            assert answer.json()["choices"][0]["message"]["content"] == "Hello."
        assert (await client.get("/health", headers=offer)).status_code == 200


async def test_a_stream_that_meets_a_bug_ends_with_an_error_event(monkeypatch):
    parrot = Parrot()
    monkeypatch.setattr("stagemesh.decoding.answer.Answer.add", lambda *_: 1 / 0)
    with capture_logs() as logs:
        async with serving(parrot) as client:
            response = await client.post(CHAT, content=STREAMED)
    last = json.loads(response.text.strip().rpartition("data: ")[2])["error"]
    assert (last["code"], parrot.running) == ("internal_error", 0)
    assert response.headers["x-request-id"] in last["message"]
    assert [type(entry["exc_info"]) for entry in logs if "exc_info" in entry] == [ZeroDivisionError]
