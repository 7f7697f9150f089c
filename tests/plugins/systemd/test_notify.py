import os
import socket
import sys
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from stagemesh import ModelStatus, NodeStatus, Status, Transfer
from stagemesh_systemd import stagemesh_services
from stagemesh_systemd.notify import message

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_clock]

WAITING = ModelStatus(id="smol", state="waiting", head="a", reason="needs a second node")
STATUS = Status(
    node=NodeStatus(id="1", name="a", version="0"), peers=(), models=(WAITING,), ready=False
)


@pytest.fixture
def systemd(monkeypatch, tmp_path):
    """systemd's end of the socket. Calling it gives the messages since the last call."""
    monkeypatch.chdir(tmp_path)  # a socket's whole path may be too long
    name = f"stagemesh-test-{os.getpid()}"
    abstract = sys.platform == "linux"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("\0" * abstract + name)
        listener.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" * abstract + name)

        def received():
            messages = []
            with suppress(BlockingIOError):
                while True:
                    messages.append(listener.recv(4096).decode().split("\n"))
            return messages

        yield received


@asynccontextmanager
async def running():
    mesh = SimpleNamespace(now=STATUS, status=lambda: mesh.now)
    (service,) = stagemesh_services()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(service.run, mesh)
        await anyio.sleep(0.01)
        yield mesh
        tasks.cancel_scope.cancel()


def test_there_is_no_service_outside_systemd(monkeypatch):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    assert stagemesh_services() == []


async def test_a_head_that_waits_for_peers_has_started(systemd):
    async with running():
        assert systemd() == [
            ["READY=1", "STATUS=smol waiting (needs a second node); 0 peers", "WATCHDOG=1"]
        ]


async def test_the_watchdog_is_fed_in_time_but_not_while_a_stage_is_stalled(systemd, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "1000000")
    async with running() as mesh:
        for stalled, fed in [(False, 4), (True, 0), (False, 4)]:
            systemd()
            mesh.now = replace(STATUS, stalled=stalled)
            await anyio.sleep(1)
            assert sum("WATCHDOG=1" in lines for lines in systemd()) == fed


async def test_draining_is_reported_as_stopping(systemd):
    async with running() as mesh:
        mesh.now = replace(STATUS, draining=True)
        await anyio.sleep(1)
        assert systemd()[-1][0] == "STOPPING=1"


@pytest.mark.parametrize(
    ("draining", "stalled", "asks"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_a_node_that_finishes_its_answers_asks_for_more_time(draining, stalled, asks):
    lines = message(replace(STATUS, draining=draining, stalled=stalled)).split("\n")
    assert ("EXTEND_TIMEOUT_USEC=30000000" in lines) == asks


async def test_a_missing_socket_is_logged_once_and_the_node_goes_on(monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", "/no/such/socket")
    with capture_logs() as logs:
        async with running():
            await anyio.sleep(10)
    assert ["/no/such/socket" in entry["event"] for entry in logs] == [True]


def test_the_status_line_shows_a_download():
    model = replace(WAITING, state="loading", reason="", progress=Transfer("downloading", 1, 4))
    assert "smol loading (downloading 25%)" in message(replace(STATUS, models=(model,)))


@pytest.mark.parametrize("name", ["a\nMAINPID=1", "a\0b", "\N{SNOWMAN}" * 5000], ids=len)
def test_a_models_name_stays_text(name):
    text = message(replace(STATUS, models=(replace(WAITING, id=name),)))
    assert [line.partition("=")[0] for line in text.split("\n")] == ["READY", "STATUS", "WATCHDOG"]
    assert "\0" not in text
    assert len(text.encode()) < 4096
