"""A stand-in for Ollama's registry on loopback, and a writer of stores in Ollama's layout."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def layered(**layers):
    """A manifest, and its blobs by digest. Each layer is a path, text, bytes or a JSON value."""
    listed, blobs = [], {}
    for kind, given in layers.items():
        content = given.read_bytes() if isinstance(given, Path) else given
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        blobs[digest := f"sha256:{hashlib.sha256(content).hexdigest()}"] = content
        media = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media, "digest": digest, "size": len(content)})
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "layers": listed or None}
    return json.dumps(manifest).encode(), blobs


def shelve(store, name, **layers):
    """As `ollama pull` leaves a model. Returns the path of its manifest."""
    manifest, blobs = layered(**layers)
    parts = re.split("[/:]", name)
    path = store.joinpath("manifests", *["registry.ollama.ai", "library"][: 4 - len(parts)], *parts)
    for folder in (path.parent, store / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(manifest)
    for digest, content in blobs.items():
        if not (blob := store / "blobs" / digest.replace(":", "-")).exists():
            blob.write_bytes(content)
    return path


class StandInRegistry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.manifests, self.blobs = {}, {}
        self.status = None
        """With which it answers every request, if it has trouble."""
        self.sent = 0
        """Bytes of blobs."""
        self.hang_up_after = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up when they have read enough."""

    def redirect(self, monkeypatch):
        """For this process, and those that it starts."""
        monkeypatch.setenv("STAGEMESH_OLLAMA_REGISTRY", self.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, ",".join(filter(None, [os.environ.get(name), "127.0.0.1"])))

    def publish(self, name, **layers):
        self.manifests[name if "/" in name else f"library/{name}"], blobs = layered(**layers)
        self.blobs |= blobs


class Handler(BaseHTTPRequestHandler):
    server: StandInRegistry

    def log_message(self, *_):
        pass

    def do_GET(self):
        registry = self.server
        route = re.fullmatch(r"/v2/(.+/.+)/(manifests|blobs)/(.+)", self.path)
        if registry.status:
            return self.answer(registry.status)
        if route and route[2] == "blobs":  # the real one sends its clients to a storage service
            return self.answer(307, Location=f"/storage/{route[3]}")
        if route and self.headers["Accept"] == MANIFEST:
            manifest = registry.manifests.get(f"{route[1]}:{route[3]}")
            return self.answer(200, manifest) if manifest else self.answer(404)
        if (blob := registry.blobs.get(self.path.removeprefix("/storage/"))) is None:
            return self.answer(404)
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        room = registry.hang_up_after and max(0, registry.hang_up_after - registry.sent)
        registry.sent += len(body := blob[start:][:room])
        return self.answer(206 if start else 200, body, len(blob) - start)

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length or len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
