"""Run llama.cpp's server tests against a split model: python benchmarks/upstream_tests.py GGUF

Needs `requests`. Further arguments go to pytest. Checks on the text or token counts of llama.cpp's
own test models, and on routes and fields that only its server has, are expected to fail.
"""

import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import openai
import pytest

from harness import upstream
from harness.lab import Lab

TESTS = (
    "test_chat_completion.py",
    "test_compat_anthropic.py",
    "test_compat_oai_responses.py",
    "test_completion.py",
    "test_embedding.py",
    "test_security.py",
    "test_tokenize.py",
    "test_tool_call.py",
)
ONLY = {"test_security.py": ("public_endpoint", "correct_api_key")}
"""The rest of that file is for llama.cpp's own router, tools and proxy."""
DOWNLOADS = ("vision", "with_image")
UNVERSIONED = ("/chat/completions", "/embeddings", "/responses")


def opened(chunk: dict[str, Any]) -> dict[str, Any]:
    """OpenAI opens an answer with empty content, and llama-server with null."""
    for choice in chunk.get("choices", ()):
        if "role" in choice.get("delta", ()):
            choice["delta"]["content"] = None
    return chunk


class Adapter:
    """A pytest plugin that stands `mesh` in for `llama-server`."""

    def __init__(self, lab: Lab, model: Path) -> None:
        self._lab = lab
        self._model = model
        self._flags: list[object] = []
        self._port = 0
        self._server: Any = None

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [
            item
            for item in items
            if any(part in item.name for part in ONLY.get(item.path.name, ("",)))
            and not any(part in item.name for part in DOWNLOADS)
            and not item.get_closest_marker("slow")
        ]
        process = sys.modules["utils"].ServerProcess
        process.start = lambda server, *_, **__: self._start(server)
        process.stop = lambda server: None
        process.make_request = self._translating(process.make_request)
        stream = self._translating(process.make_stream_request)
        process.make_stream_request = lambda *args, **named: map(opened, stream(*args, **named))
        openai.OpenAI._prepare_options = lambda client, options: self._for_sdk(client, options)

    def _start(self, server: Any) -> None:
        """Nodes are started again only when a test needs other flags."""
        flags: list[object] = ["--ctx-size", 512 if server.n_ctx <= 512 else 4096]
        if server.chat_template_file:
            flags += ["--chat-template-file", Path(server.chat_template_file).resolve()]
        if server.api_key:
            (self._lab.folder / "keys").write_text(server.api_key)
            flags += ["--api-key-file", self._lab.folder / "keys"]
        if flags != self._flags:
            for node in self._lab.nodes:
                node.kill()
            self._port, self._flags = self._lab.split(self._model, *flags)[0].port, flags
        server.server_port, self._server = self._port, server

    def _translating(self, send: Any) -> Any:
        def translated(server: Any, method: str, path: str, data: Any = None, *more, **named):
            path = f"/v1{path}" if path in UNVERSIONED else path
            return send(server, method, path, self._body(data), *more, **named)

        return translated

    def _for_sdk(self, client: openai.OpenAI, options: Any) -> Any:
        options.url = "/v1" * ("/v1" not in client.base_url.path) + options.url
        options.json_data = self._body(options.json_data)
        return options

    def _body(self, body: Any) -> Any:
        """Adds what llama-server takes as flags, and sets the model name, which it ignores."""
        if not isinstance(body, dict):
            return body
        usual = {"temperature": self._server.temperature, "seed": self._server.seed}
        usual |= {"max_tokens": self._server.n_predict, "model_token_ids": True}
        return {**usual, **body, "model": self._model.stem}


def main(model: str, *arguments: str) -> int:
    path, folder = Path(model).absolute(), upstream.source() / "tools" / "server" / "tests"
    sys.modules["wget"] = types.ModuleType("wget")  # imported, but only used for downloads
    os.chdir(folder)
    options = ["--noconftest", "-p", "no:cacheprovider", "-o", "pythonpath=."]
    options += [f"unit/{name}" for name in TESTS]
    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch)) as lab:
        return pytest.main([*options, *arguments], plugins=[Adapter(lab, path)])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
