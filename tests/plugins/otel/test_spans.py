import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.lab import until
from stagemesh import UsageError
from stagemesh.runtime.plugins import load_plugins


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def attribute(span, key):
    return next(each.value.string_value for each in span.attributes if each.key == key)


def test_a_request_is_one_trace_with_a_span_for_each_stage(lab, fake, collector, tmp_path):
    config = tmp_path / "mesh.toml"
    address = f"http://127.0.0.1:{collector.server_port}"
    config.write_text(f'version = 1\n[plugins.otel]\nendpoint = "{address}"\n')
    head, _ = lab.split("fake", "--config", config, env=fake)
    body = {"messages": [{"role": "user", "content": "marmalade"}], "max_tokens": 8}
    response = head.http("POST", "/v1/chat/completions", json=body).raise_for_status()

    until(lambda: len(collector.spans) >= 3, "three spans")
    *stages, root = collector.spans
    assert attribute(root, "stagemesh.request") == response.headers["x-request-id"]
    assert [attribute(span, "stagemesh.node") for span in stages] == ["a", "b"]
    assert {(s.trace_id, s.parent_span_id) for s in stages} == {(root.trace_id, root.span_id)}
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in stages)
    assert "marmalade" not in str(collector.spans)


def test_it_is_off_until_it_has_an_endpoint():
    assert "otel" not in [sink.name for sink in load_plugins().sinks]
    with pytest.raises(UsageError, match="no endpoint"):
        load_plugins({"otel": {"service_name": "mine"}})
    with pytest.raises(UsageError, match="endpoint"):
        load_plugins({"otel": {"endpoint": "localhost:4318"}})


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "stagemesh_otel.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(UsageError, match=r"stagemesh\[otel\]"):
        load_plugins({"otel": {"endpoint": "http://127.0.0.1:1"}})
