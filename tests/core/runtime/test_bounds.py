"""All that a client can make a node hold has a bound and an end."""

import gc
import json
import random
import select
import socket
import tracemalloc
import weakref
from contextlib import AsyncExitStack, suppress
from itertools import pairwise

import anyio
import pytest
from msgspec.structs import replace
from uvicorn.protocols.http.h11_impl import H11Protocol

from harness.parrot import Parrot, serving, settings_with
from stagemesh import RequestError, exchange, turns
from stagemesh.runtime.answering import shape
from stagemesh.runtime.http import Access, bodies, connections
from stagemesh.runtime.http.access import NOBODY
from stagemesh.runtime.http.server import application
from stagemesh.runtime.plugins import load_plugins

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def random_json(pick, depth=0):
    if depth > 5 or pick.random() < 0.3:
        return "".join(pick.choices('[]{},"\\ a', k=pick.randrange(8)))
    values = [random_json(pick, depth + 1) for _ in range(pick.randrange(4))]
    return values if pick.random() < 0.5 else {f"{n}]": each for n, each in enumerate(values)}


def commas_and_depth(value):
    if isinstance(value, str):
        return 0, 0
    inner = [commas_and_depth(v) for v in (value.values() if isinstance(value, dict) else value)]
    commas = max(len(inner) - 1, 0) + sum(count for count, _ in inner)
    return commas, 1 + max((depth for _, depth in inner), default=0)


async def test_json_is_counted_rightly_wherever_it_is_cut(monkeypatch):
    pick = random.Random(0)
    for _ in range(200):
        value = [random_json(pick)]
        (commas, depth), text = commas_and_depth(value), json.dumps(value).encode()
        monkeypatch.setattr(shape, "_PIECE", pick.randint(1, 9))
        monkeypatch.setattr(shape, "MAX_NESTING", depth)
        await (counted := shape.Shape()).read(text, "It")
        assert counted.values == commas
        monkeypatch.setattr(shape, "MAX_NESTING", depth - 1)
        with pytest.raises(RequestError, match="nested"):
            await shape.Shape().read(text, "It")


async def test_half_a_pair_is_mended_wherever_the_body_is_cut(monkeypatch):
    pick = random.Random(0)
    for _ in range(300):
        text = "".join(pick.choices(["\ud83d", "\ude00", "\\", "ud83d", "é"], k=12))
        monkeypatch.setattr(exchange, "_PIECE", pick.randint(1, 20))
        monkeypatch.setattr(exchange, "_SEARCHED", pick.randint(1, 20))
        mended = await exchange._whole_characters(json.dumps(text).encode())
        paired = json.loads(json.dumps(text))
        right = "".join("\ufffd" if "\ud800" <= each <= "\udfff" else each for each in paired)
        assert json.loads(mended) == right


async def test_calls_arguments_count_towards_one_limit():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a":[%s1]}' % ("[]," * 80_000)}}
    turn = {"role": "assistant", "tool_calls": [call | {"type": "function"}]}
    async with serving(Parrot()) as client:
        response = await client.post(CHAT, json={"messages": [turn] * 3})
    assert response.json()["error"]["param"] == "messages[2]"
    assert response.json()["error"]["code"] == "limit_exceeded"


async def upload(app, statuses, name, declared, chunks, pause=0):
    """Sends the chunks, and then nothing."""
    left, sent = list(chunks), 0

    async def receive():
        nonlocal sent
        await (anyio.sleep(pause) if left else anyio.sleep_forever())
        sent += len(chunk := left.pop(0))
        return {"type": "http.request", "body": chunk, "more_body": sent < declared}

    async def send(message):
        statuses.setdefault(name, (message.get("status"), anyio.current_time()))

    headers = [(b"content-length", b"%d" % declared)]
    await app({"type": "http", "method": "POST", "path": CHAT, "headers": headers}, receive, send)


@pytest.mark.virtual_clock
async def test_unfinished_uploads_are_capped_and_end_and_keep_nobody_out():
    app, statuses = application(Parrot(), Access(settings_with()), load_plugins().frontends), {}
    large = json.dumps(HELLO).encode() + b" " * 500_000
    async with anyio.create_task_group() as tasks:
        for number in range(100):
            tasks.start_soon(upload, app, statuses, number, 16 << 20, [b" " * 1000])
        await anyio.sleep(1)
        assert [status for status, _ in statuses.values()] == [429] * 92
        await upload(app, statuses, "whole", len(large), [large])
        tasks.start_soon(upload, app, statuses, "dripping", 1000, [b" "] * 999, 5)
    assert statuses.pop("whole") == (200, 1)
    assert {status for status, _ in statuses.values()} == {408, 429}
    assert max(time for _, time in statuses.values()) < bodies.PAUSE_SECONDS + 2


async def test_bodies_that_come_together_are_parsed_apart_and_count_while_they_wait(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    app, statuses = application(Parrot(), Access(settings_with()), load_plugins().frontends), {}
    passes, parsed_in = 0, []

    def parse(*_):
        parsed_in.append(passes)
        raise RequestError("No.")

    monkeypatch.setattr(exchange.Exchange, "parse", parse)
    async with anyio.create_task_group() as tasks:
        for number in range(10):
            tasks.start_soon(upload, app, statuses, number, 2, [b"{}"])
        while len(statuses) < 10:
            await anyio.lowlevel.checkpoint()
            passes += 1
    assert [status for status, _ in statuses.values()] == [429] * 4 + [400] * 6
    assert all(later - earlier >= turns.PASSES for earlier, later in pairwise(parsed_in))


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/completion"])
async def test_no_turn_parses_a_body_twice(monkeypatch, path):
    body = {"input": "Hello"} if "responses" in path else HELLO | {"prompt": "Hello"}
    passes, parsed_in, parse = 0, [], exchange.Exchange.parse

    async def count():
        nonlocal passes
        while passes := passes + 1:
            await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(
        exchange.Exchange, "parse", lambda *a: parsed_in.append(passes) or parse(*a)
    )
    async with serving(Parrot()) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(count)
        response = await client.post(path, json=body)
        tasks.cancel_scope.cancel()
    assert response.status_code == 200
    assert len(parsed_in) == 2
    assert parsed_in[1] - parsed_in[0] >= turns.PASSES


@pytest.mark.virtual_clock
@pytest.mark.parametrize(("size", "admitted"), [(0, 12), (15 << 20, 8)])
async def test_a_flood_of_requests_or_of_bodies_refuses_only_its_sender(
    monkeypatch, size, admitted
):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 16)
    access, statuses, parrot = Access(settings_with()), {}, Parrot()
    body, parrot.pause = json.dumps(HELLO).encode(), 10
    app = application(parrot, access, load_plugins().frontends)

    async def identify(_):
        return replace(NOBODY, id=sender)

    async def send(name):
        # Counted by its declared length, which spares the test from reading that much.
        async def receive():
            return left.pop() if left else await anyio.sleep_forever()

        async def note(message):
            statuses.setdefault(name, message.get("status"))

        left, headers = (
            [{"type": "http.request", "body": body}],
            [(b"content-length", b"%d" % size)],
        )
        await app(
            {"type": "http", "method": "POST", "path": CHAT, "headers": headers}, receive, note
        )

    access.identify = identify
    async with anyio.create_task_group() as tasks:
        for number, sender in enumerate(["flood"] * 20 + ["other"]):
            tasks.start_soon(send, (sender, number))
            await anyio.sleep(0.1)
    assert statuses.pop(("other", 20)) == 200
    assert sorted(statuses.values()) == [200] * admitted + [429] * (20 - admitted)


async def test_a_body_counts_for_about_what_its_objects_take():
    text = json.dumps([{"a": n} for n in range(10_000)]).encode()
    await (counted := shape.Shape()).read(text, "It")
    tracemalloc.start()
    json.loads(text)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.5 < counted.weight / peak < 2


async def is_closed(stream):
    with suppress(anyio.EndOfStream, anyio.BrokenResourceError), anyio.fail_after(60):
        while await stream.receive():
            pass
    return True


@pytest.mark.parametrize(
    "start", [b"", b"GET /health HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n"]
)
async def test_silent_connections_give_way_to_a_client_with_a_request(monkeypatch, start):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    async with serving(Parrot()) as client, AsyncExitStack() as stack:
        silent = []
        for _ in range(40):
            stream = await anyio.connect_tcp("127.0.0.1", client.base_url.port)
            silent.append(await stack.enter_async_context(stream))
            await stream.send(start)
        assert (await client.get("/health")).is_success
        assert (await client.post(CHAT, json=HELLO)).is_success
        assert all([await is_closed(stream) for stream in silent[:16]])


async def test_requests_past_the_limit_are_refused_and_health_is_not(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    parrot = Parrot()
    parrot.pause = 1000
    async with serving(parrot) as client, AsyncExitStack() as stack:
        for _ in range(6):
            streamed = client.stream("POST", CHAT, json=HELLO | {"stream": True})
            await stack.enter_async_context(streamed)
        assert (await client.post(CHAT, json=HELLO)).status_code == 429
        assert (await client.get("/health")).is_success


@pytest.mark.parametrize(("most", "statuses"), [(1024, {b"200"}), (16, {b"200", b"429"})])
async def test_health_is_answered_before_a_crowd_that_came_first(monkeypatch, most, statuses):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", most)
    async with serving(Parrot()) as client, AsyncExitStack() as stack:
        assert (await client.get("/health")).is_success
        socks = []
        # These block, so that the server finds them all waiting.
        for path in [b"/v1/models"] * 100 + [b"/health"]:
            sock = socket.create_connection(("127.0.0.1", client.base_url.port))
            socks.append(stack.enter_context(sock))
            sock.sendall(b"GET %b HTTP/1.1\r\nhost: localhost\r\n\r\n" % path)
        await anyio.wait_readable(socks[-1])
        answered = select.select(socks, [], [], 0)[0]
        assert sum(b" 200 " in sock.recv(20, socket.MSG_PEEK) for sock in answered) < 20
        for sock in socks:
            await anyio.wait_readable(sock)
        assert {sock.recv(12)[-3:] for sock in socks} == statuses


async def test_a_connection_that_is_reset_after_its_answer_is_released(monkeypatch):
    held, opened = weakref.WeakSet(), H11Protocol.connection_made

    def made(protocol, transport):
        held.add(protocol)
        opened(protocol, transport)

    async with serving(Parrot()) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as sock:
            monkeypatch.setattr(H11Protocol, "connection_made", made)
            sock.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
            await anyio.wait_readable(sock)  # to close with the answer unread is to reset
            assert len(held) == 1
        await client.get("/health", headers={"connection": "close"})
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert not held


async def test_endless_headers_are_refused():
    async with (
        serving(Parrot()) as client,
        await anyio.connect_tcp("127.0.0.1", client.base_url.port) as stream,
    ):
        await stream.send(b"GET /" + b"a" * 70_000)
        assert b" 400 " in await stream.receive()


class Wire:
    def __init__(self, unread=0, reads=0):
        self.unread, self.reads, self.aborted = unread, reads, False

    def get_write_buffer_size(self):
        self.unread -= self.reads
        return self.unread

    def abort(self):
        self.aborted = True


def ticks_until_aborted(*wires):
    watched, found = connections.Connections(None), {}
    for wire in wires:
        watched.opened(wire, wire)
    for tick in range(1, 200):
        watched.tick()
        found |= {wire: tick for wire in wires if wire.aborted and wire not in found}
    return [found.get(wire) for wire in wires]


def test_a_silent_client_and_one_that_stops_reading_are_dropped_but_a_slow_one_is_not():
    assert ticks_until_aborted(Wire(), Wire(5000), Wire(5000, reads=1)) == [11, 62, None]
    assert ticks_until_aborted(Wire(1 << 30), Wire(1 << 30, reads=1)) == [3, None]


@pytest.mark.parametrize(
    "fields", [{}, {"stream": True}, {"model": "other"}, {"stream": True, "top_p": 2}, {"n": "1"}]
)
async def test_a_request_is_released_when_it_ends_and_not_by_the_collector(fields):
    parrot = Parrot()
    body = json.dumps(HELLO | fields | {"stop": ["x"], "user": "u" * 1_000_000}).encode()

    async def sent():
        yield body

    async with serving(parrot) as client:
        await client.post(CHAT, content=sent())
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(5):
                await client.post(CHAT, content=sent())
            await client.get("/health")
            large = [
                each.size for each in tracemalloc.take_snapshot().traces if each.size > 900_000
            ]
        finally:
            tracemalloc.stop()
            gc.enable()
    assert large == []


async def test_whoever_comes_through_a_proxy_is_not_the_operator():
    async with serving(Parrot()) as client:
        proxied = {"x-forwarded-for": "127.0.0.1"}
        response = await client.post("/api/models", json={"model": "a"}, headers=proxied)
    assert response.status_code == 403
