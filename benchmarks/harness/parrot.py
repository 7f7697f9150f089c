"""A node whose model says what a test tells it to, behind the real calls and HTTP server."""

from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import anyio
import httpx

from harness import upstream
from stagemesh import ModelStatus, NodeStatus, RequestError, Status
from stagemesh.config.settings import ModelSettings, NodeSettings, Strategy
from stagemesh.decoding.steps import Step
from stagemesh.runtime.accounts.book import Book
from stagemesh.runtime.accounts.keys import Keyring
from stagemesh.runtime.answering.calls import call
from stagemesh.runtime.answering.metering import as_asked_by
from stagemesh.runtime.http import Access, listen, serve_http
from stagemesh.runtime.managing.site import Site
from stagemesh.runtime.models.adapters import scales_of
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.plugins import load_plugins
from stagemesh.testing.language import FakeTokenizer
from stagemesh_llama.text.tokenizer import load_tokenizer


class _Adapters:
    def __init__(self, parrot):
        self.parrot = parrot

    async def mix(self, request):
        """Each one's REF is its key."""
        return tuple(scales_of(self.parrot.settings.lora, request.lora).items())


class Parrot:
    id = "parrot"
    context = 4096
    strategy = "suffix"
    purpose, causal, packs = "generate", True, 0
    projecting = None
    settings = ModelSettings(model="parrot", strategy=Strategy(sources=()))

    def __init__(self, says="Hello.", tokenizer=None, window=1):
        self.tokenizer = tokenizer or FakeTokenizer()
        self.adapters = _Adapters(self)
        self.says = says
        self.window = window
        """Tokens in each step, of which all but the last were drafted."""
        self.pause = 0
        """Seconds before each step."""
        self.fails_after = None
        self.ready = True
        self.book = Book("0")
        self.keys = Keyring(State())
        self.jobs, self.running, self.measured, self.loaded = [], 0, [], []

    @asynccontextmanager
    async def run(self, job):
        self.jobs.append(job)
        self.running += 1
        try:
            yield aiter(
                _Steps(self, job, await self.tokenizer.encode(self.says, parse_special=True))
            )
        finally:
            self.running -= 1

    def call(self, request, caller=None):
        request = as_asked_by(caller, request) if caller else request
        if request.model not in (None, self.id, f"{self.id}:latest"):
            raise RequestError(f"No model {request.model}.", status=404, code="model_not_found")
        return call(self, request, self.measured.append)

    def prompt(self):
        """The text of the last job's prompt."""
        return b"".join(map(self.tokenizer.piece, self.jobs[-1].prompt)).decode()

    def status(self):
        model = ModelStatus(id=self.id, state="ready", head="a", ctx_size=self.context)
        node = NodeStatus(id="0", name="a", version="0")
        return Status(node=node, peers=(), models=(model,), ready=self.ready)

    async def load(self, ref, settings=None, keep=True):
        self.loaded.append(ref)
        self.load_settings = settings
        return ModelStatus(id=ref, state="loading", head="a")

    async def refresh(self):
        pass

    async def unload(self, model):
        self.loaded.remove(model)

    async def manage(self, command, progress, node=None):
        return await command.run(Site(settings_with(), None, None, self), progress)

    async def plan(self, question):
        return ModelStatus(id=question.model, state="waiting", head="a")


class _Steps:
    queue_seconds = 0.0

    def __init__(self, parrot, job, tokens):
        self.parrot, self.job, self.sent = parrot, job, len(job.answered)
        self.tokens = [*tokens, min(parrot.tokenizer.ends)][: job.max_tokens]

    def __aiter__(self):
        return self

    async def __anext__(self):
        await anyio.sleep(self.parrot.pause)
        if self.job.embed:
            return Step(tokens=(), embedding=(3.0, 4.0 * len(self.job.prompt)), finish="stop")
        if self.parrot.fails_after is not None and self.sent >= self.parrot.fails_after:
            raise RequestError("A stage was lost.", status=503, code="unavailable")
        tokens = self.tokens[self.sent : self.sent + self.parrot.window]
        self.sent += len(tokens)
        top = self.job.sampling.logprobs
        ending = "stop" if tokens[-1] in self.job.ends else "length"
        return Step(
            tokens=tokens,
            accepted=len(tokens) - 1,
            drafted=self.parrot.window - 1,
            logprobs=() if top is None else [[(token, -0.5)] * (1 + top) for token in tokens],
            finish=ending if self.sent == len(self.tokens) else None,
        )


def settings_with(**fields):
    defaults = ModelSettings(model="", strategy=Strategy(sources=()))
    folders = {"state_dir": Path(), "cache_dir": Path()}
    return NodeSettings(name="a", defaults=defaults, **folders, **{"port": 0} | fields)


@asynccontextmanager
async def serving(node, **fields):
    """An httpx client of the node's API, on loopback."""
    settings = settings_with(**fields)
    sock = listen(settings_with())
    url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve_http, node, Access(settings), load_plugins().frontends, sock)
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120) as client:
            yield client
        tasks.cancel_scope.cancel()


READ = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
THINKS_AND_CALLS = (
    "<think>\nHm.\n</think>\n\nSure."
    '\n<tool_call>\n{"name": "read", "arguments": {"path": "a.py"}}\n</tool_call>'
    '\n<tool_call>\n{"name": "read", "arguments": {"path": "b.py"}}\n</tool_call>'
)


@cache
def _qwen_tokenizer(model):
    return load_tokenizer(model, upstream.template("Qwen-Qwen3-0.6B").read_text("utf-8"))


def qwen(model):
    """A parrot with the vocabulary of `model`, and a template that knows reasoning and tools."""
    return Parrot(THINKS_AND_CALLS, _qwen_tokenizer(model), window=3)
