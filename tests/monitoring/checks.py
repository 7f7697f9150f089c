"""Prometheus scrapes two nodes, and an OpenTelemetry Collector takes the head's traces.

`.ci/long monitoring` installs both, and runs this in a network namespace with no route out. The
Collector is that of otel-tui, which draws what it has received on a terminal.
"""

import os
import pty
import re
import subprocess
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from harness.lab import Lab, until

MANUAL = (Path(__file__).parents[2] / "docs/monitoring.md").read_text("utf-8")
KEY = {"authorization": "Bearer open-sesame"}
PROMETHEUS, COLLECTOR_METRICS = "127.0.0.1:9090", "localhost:8888"


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.kill()


def example(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def query(expression):
    with suppress(httpx.TransportError, httpx.HTTPStatusError):  # it is still starting
        url, asked = f"http://{PROMETHEUS}/api/v1/query", {"query": expression}
        reply = httpx.get(url, params=asked, trust_env=False).raise_for_status()
        return [float(each["value"][1]) for each in reply.json()["data"]["result"]]


def reaches(expression, value):
    until(lambda: query(expression) == [value], f"{expression} to be {value}", polls=600)


@pytest.fixture(scope="module")
def screen():
    """All that the Collector has drawn so far."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 200))
    os.set_blocking(ours, False)
    drawn = bytearray()

    def read():
        with suppress(BlockingIOError):
            while True:
                drawn.extend(os.read(ours, 1 << 16))
        return drawn.decode(errors="replace")

    command = "setsid", "--ctty", "otel-tui", "--host", "127.0.0.1"
    with running(*command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"}):
        yield read


@pytest.fixture(scope="module")
def head(fake, screen, tmp_path_factory):
    """Set up as the manual says. Its worker has the same name, and it has answered once."""
    folder = tmp_path_factory.mktemp("monitored")
    (keys := folder / "keys").write_text("open-sesame\n")
    (folder / "mesh.toml").write_text(example("toml"))
    flags = "--config", folder / "mesh.toml", "--api-key-file", keys, "--admin-key-file", keys
    with Lab(folder) as lab:
        head = lab.node("twin", "--model", "fake", "--split", *flags, env=fake)
        worker = lab.node("twin", "--join", head.token(), *flags, env=fake)
        (folder / "prometheus.yml").write_text(
            "global: {scrape_interval: 1s}\n"
            + example("yaml")
            .replace("/etc/prometheus/stagemesh.key", str(keys))
            .replace("study:9337", f"127.0.0.1:{head.port}")
            .replace("attic:9337", f"127.0.0.1:{worker.port}")
            + f"  - {{job_name: collector, static_configs: [targets: ['{COLLECTOR_METRICS}']]}}\n"
        )
        with running("prometheus", f"--web.listen-address={PROMETHEUS}", cwd=folder):
            head.wait()
            until(lambda: screen() and query("sum(up)") == [3], "three targets", polls=600)
            body = {"prompt": "one two one two one two", "max_tokens": 50, "temperature": 0}
            head.answer = worker.http("POST", "/v1/completions", json=body, headers=KEY).json()
            yield head


def test_prometheus_counts_an_answer_once(head):
    reaches("sum(stagemesh_generated_tokens_total)", head.answer["usage"]["completion_tokens"])
    reaches("sum(stagemesh_requests_total)", 1)
    reaches("sum(stagemesh_key_requests_total)", 1)
    reaches("count(stagemesh_stage_busy_seconds_total > 0)", 2)
    reaches("count(histogram_quantile(0.5, stagemesh_first_token_seconds_bucket) > 0)", 1)
    reaches("sum(stagemesh_model_ready)", 1)


def test_prometheus_has_every_metric_in_the_manual(head):
    section = MANUAL.partition("## Prometheus")[2].partition("\n## ")[0]
    names = re.findall(r"\w+", "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
    assert len(names) > 15
    for name in names:
        reaches(f'count(count({{__name__=~"stagemesh_{name}(_count)?"}}))', 1)


def test_the_collector_takes_a_span_for_the_request_and_one_for_each_stage(head, screen):
    until(lambda: "stagemesh" in screen() and "request" in screen(), "the trace", polls=600)
    reaches('sum({__name__=~"otelcol_receiver_accepted_spans(_total)?"})', 3)
