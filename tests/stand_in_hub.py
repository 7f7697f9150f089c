"""A stand-in for the Hugging Face hub on loopback: as much of its HTTP API as downloads use.

Give a process `hub.environment(folder)`, or call `hub.redirect(monkeypatch, folder)` for this one.
"""

import hashlib
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_standin"


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = defaultdict(dict)
        """By repository and commit, the files."""
        self.branches = defaultdict(dict)
        """By repository and branch, the commits, the latest last."""
        self.about = {}
        """What else it says of every repository, such as its `pipeline_tag`."""
        self.gated = set()
        self.status = None
        """With which it answers every request, if it has trouble."""
        self.requests = []
        """The method and path of each."""
        self.sent = 0
        """Bytes of files."""
        self.hang_up_after = None
        """Once it has sent this many bytes of files, it ends each answer early."""
        self.damages = False
        self.honours_ranges = True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up when they have read enough."""

    def publish(self, repo, files, revision="main"):
        """`files` maps each name to its bytes, or to a path that holds them."""
        history = self.branches[repo].setdefault(revision, [])
        history.append(commit_of(repo, revision, len(history)))
        self.repositories[repo][history[-1]] = {
            name: content.read_bytes() if isinstance(content, Path) else content
            for name, content in files.items()
        }

    def environment(self, folder):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder),
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }

    def redirect(self, monkeypatch, folder, offline=False):
        # huggingface_hub reads most of its variables once, when it is imported.
        from huggingface_hub import constants, file_download, utils

        for name, value in self.environment(folder).items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_HUB_OFFLINE": offline,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # 0.36 has copies
        if hasattr(utils, "reset_sessions"):  # and so have its sessions
            utils.reset_sessions()


def commit_of(repo, revision="main", number=0):
    return hashlib.sha1(f"{repo}@{revision} {number}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    server: StandInHub

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append((self.command, path))
        if hub.status:
            return self.answer(hub.status, {})
        if path == "/api/models":
            author = parse_qs(url.query)["author"][0]
            return self.json([{"id": r} for r in hub.repositories if r.startswith(f"{author}/")])
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(/refs)?(?:/(?:revision|resolve|commits)/([^/]+))?(?:/(.+))?",
            path,
        )
        if not route or route[1] not in hub.repositories:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        repo, refs, wanted, name = route.groups()
        revisions = hub.branches[repo]
        if refs:
            branches = [{"name": r, "ref": r, "targetCommit": ""} for r in revisions]
            return self.json({"branches": branches, "tags": [], "converts": []})
        commit = revisions.get(wanted or "main", [wanted])[-1]
        if commit not in hub.repositories[repo]:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.repositories[repo][commit]
        if "/commits/" in path:
            history = next(history for history in revisions.values() if commit in history)
            about = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
            return self.json([{"id": each, **about} for each in reversed(history)])
        if not name:
            siblings = [{"rfilename": name} for name in files]
            return self.json({"id": repo, "sha": commit, "siblings": siblings, **hub.about})
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        return self.file(name, files[name], commit)

    def do_HEAD(self):
        self.do_GET()

    def file(self, name, content, commit):
        hub = self.server
        digest = hashlib.sha256 if name.endswith((".gguf", ".safetensors")) else hashlib.sha1
        headers = {"ETag": f'"{digest(content).hexdigest()}"', "X-Repo-Commit": commit}
        if hub.damages:
            content = content[:-1] + bytes([content[-1] ^ 1])
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(asked[1]) if asked and hub.honours_ranges else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.answer(206 if start else 200, headers, len(content) - start)
        if self.command == "GET":
            room = None if hub.hang_up_after is None else max(0, hub.hang_up_after - hub.sent)
            body = content[start:][:room]
            hub.sent += len(body)
            self.wfile.write(body)

    def json(self, value):
        body = json.dumps(value).encode()
        self.answer(200, {"Content-Type": "application/json"}, len(body))
        self.wfile.write(body)

    def answer(self, status, headers, length=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()
