import json
import logging
import threading

import pytest
import structlog

from stagemesh.runtime.logs import configure_logs, logging_on_a_thread

pytestmark = pytest.mark.usefixtures("mesh")  # it puts logging back afterwards


def test_json_lines_carry_context_and_other_libraries_warnings(capsys):
    configure_logs("json")
    with structlog.contextvars.bound_contextvars(request="r1"):
        structlog.get_logger().info("started", slot=2)
    structlog.get_logger().debug("too quiet")
    logging.getLogger("httpx").info("too quiet")
    logging.getLogger("uvicorn").warning("odd %s", "request")
    out, err = capsys.readouterr()
    first, second = map(json.loads, err.splitlines())
    assert (first["event"], first["request"], first["slot"], out) == ("started", "r1", 2, "")
    assert (second["event"], second["level"]) == ("odd request", "warning")


def test_a_peers_name_cannot_forge_a_line_or_drive_the_terminal(capsys):
    configure_logs("console")
    structlog.get_logger().info("joined a\nb", peer="\x1b[2Jx")
    (line,) = capsys.readouterr().err.splitlines()
    assert "joined a" in line
    assert "\x1b" not in line


@pytest.mark.parametrize("log_format", ["console", "json"])
def test_a_traceback_shows_no_local_variable(capsys, log_format):
    configure_logs(log_format)
    prompt = "hush".upper()
    try:
        int(len(prompt) * "x")
    except ValueError:
        structlog.get_logger().exception("failed")
    err = capsys.readouterr().err
    assert "ValueError" in err
    assert prompt not in err


def test_a_log_that_nobody_reads_holds_up_nobody(monkeypatch):
    written, freed = [], threading.Event()

    class Pipe:
        def write(self, line):
            freed.wait()
            written.append(json.loads(line)["number"])

    configure_logs("json")
    monkeypatch.setattr("sys.stderr", Pipe())
    with logging_on_a_thread():
        for number in range(5):
            structlog.get_logger().info("counting", number=number)
        assert not written
        freed.set()
    assert written == [0, 1, 2, 3, 4]
