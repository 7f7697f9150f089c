"""Every config key changes what a running node does.

A node reads the file, and answers one prompt twice. A worker `b` waits at `b:7000`. Each case
looks at what happened, with the key and without it. Keys that need a socket are in `tests/e2e`.
"""

import json
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import anyio
import pytest
from msgspec.structs import replace

from e2e.test_settings import PROCESS_KEYS
from stagemesh import (
    AttachedSpec,
    BatchSpec,
    Blob,
    Device,
    Draft,
    Generate,
    MeshError,
    NgramBounds,
    ProposerSpec,
    RequestError,
    Sampling,
)
from stagemesh.config.settings import NODE_SETTINGS, SETTINGS
from stagemesh.runtime.node import open_node
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.token import MeshSecret, Token
from stagemesh.runtime.plugins import Plugins
from stagemesh.testing import FakeBackend
from stagemesh.testing.network import Network

PROMPT, LENGTH = "one two three " * 3, 48
GREEDY = Sampling(temperature=0, ignore_eos=True)
MESH = MeshSecret.new()
TOKEN = Token(MESH, ("memory",), ("memory://b:7000",)).encode()
LOCK = {
    "version": 1,
    "model": "fake",
    "stages": [
        {"node": "a", "layer_start": 0, "layer_end": 1},
        {"node": "b", "layer_start": 1, "layer_end": 8},
    ],
}
FILES = {
    "token": TOKEN,
    "template": "{{ messages }}",
    "lock": json.dumps(LOCK),
    "tuning": "8 layers",
}
FILES["form"] = "root ::= .*"
BASE = {"name": "a", "model": "fake", "strategy": "suffix", "transport": "memory"}
SPLIT = {"peer": "b:7000", "split": True}


@dataclass(eq=False)
class Witness(FakeBackend):
    """Has a GPU, and keeps what it is told."""

    seen: SimpleNamespace = field(default_factory=SimpleNamespace)

    async def probe(self, hardware):
        machine = await super().probe(hardware)
        gpu = [Device("GPU0", "fake", True, 1 << 30, 1 << 30)] if hardware.devices else []
        return replace(machine, devices=(*machine.devices, *gpu))

    async def resolve(self, ref, store, progress):
        self.seen.resolved.append(self.identify(ref))
        return await super().resolve(ref, store, progress)

    async def tokenizer(self, model, chat_template=None):
        self.seen.template = chat_template
        return await super().tokenizer(model)

    async def attach_projector(self, model, ref, store, progress):
        self.seen.resolved.append(ref)
        return model

    @asynccontextmanager
    async def stage(self, model, layers, options, hardware, progress):
        self.seen.options, self.seen.hardware = options, hardware
        async with super().stage(model, layers, options, hardware) as stage:
            compute = stage.run

            async def run(windows, activations):
                self.seen.adapters = windows[0].adapters
                if windows[0].opening:
                    self.seen.sampling = windows[0].opening.sampling
                if windows[0].position >= len(PROMPT) and windows[0].tokens:
                    self.seen.widths.append(len(windows[0].tokens))
                return await compute(windows, activations)

            stage.run = run
            yield stage


class Oracle:
    """Knows the answer, but offers at most `most` tokens of it at a time."""

    def __init__(self, truth, most):
        self.truth, self.most, self.known = truth, most, 0

    def open(self, caller):
        return Oracle(self.truth, self.most)

    def extend(self, tokens):
        self.known += len(tokens)

    def propose(self, guessed, limit):
        tokens = self.truth[self.known + len(guessed) :][: min(limit, self.most)]
        return Draft(tokens, [1.0] * len(tokens))

    def unread(self, drafter, guessed):
        return 1

    async def propose_all(self, asks):
        return [ask.drafter.propose(ask.guessed, ask.limit) for ask in asks]


def toml(keys):
    lines = []
    for name, value in keys.items():
        prefix = "" if name in NODE_SETTINGS else "defaults."
        line = f"{prefix}{SETTINGS[name].keys[0]} = {json.dumps(value)}"
        lines.append(f"models = [{{model = '{value}'}}]" if name == "model" else line)
    return "\n".join(lines)


def plugins_of(seen, folder, network):
    backend = Witness(folder, seen=seen, mtp=True, divides=True)
    truth = [*PROMPT.encode(), *backend.plain(PROMPT, GREEDY, LENGTH)]

    def proposer(name, most, kind=None, **traits):
        def create(context):
            seen.context = context
            return Oracle(truth, most)

        return name, kind(name, create) if kind else ProposerSpec(
            name, create, inline=True, **traits
        )

    def transport(spec):
        def listen(context):
            seen.listened[spec.name] = context
            return spec.open(context)

        return spec.name, replace(spec, open=listen, relays=True)

    proposers = [
        proposer("suffix", 24, ngram=NgramBounds(3, 64, 5, 32), automatic=1),
        ("mtp", AttachedSpec("mtp", 3, automatic=1)),
        proposer("brief", 2),
        proposer("draft", 2, BatchSpec),
    ]
    transports = map(transport, [network.spec("a"), Network(name="other").spec("a")])
    return Plugins(backends=[backend], proposers=dict(proposers), transports=dict(transports))


async def observe(read, folder, keys):
    seen = SimpleNamespace(widths=[], resolved=[], listened={}, timings=[], waited=0)
    network = Network(delay=0.01)
    plugins = plugins_of(seen, folder, network)
    settings = read(toml(keys), plugins=plugins, cache_dir=str(folder / "a"))
    worker = read("name = 'b'\nbind_port = 7000", cache_dir=str(folder / "b"))
    its_plugins = Plugins(
        backends=[FakeBackend(folder, divides=True)], transports={"memory": network.spec("b")}
    )
    async with (
        open_node(worker, its_plugins, State(mesh=MESH)),
        open_node(settings, plugins, State(mesh=MESH)) as node,
    ):
        await anyio.sleep(20)
        seen.widths.clear()
        start = anyio.current_time()
        try:
            for _ in range(2):
                request = Generate(
                    prompt=PROMPT, sampling=GREEDY, max_tokens=LENGTH, chosen=frozenset()
                )
                async with node.call(request) as events:
                    seen.timings.append([event async for event in events][-1].timings)
        except RequestError:
            seen.waited = round(anyio.current_time() - start)
        status = node.status()
        seen.node, (seen.model,) = status.node, status.models
        seen.peers = [peer.name for peer in status.peers]
        seen.stages = [(stage.node, stage.layer_end) for stage in seen.model.stages]
        try:
            node.transfers.library.store.make_room([Blob("big", "0" * 64, 4096, ())], ())
        except MeshError as error:
            seen.refusal = str(error)
    return seen


class Case(NamedTuple):
    value: object
    look: Callable
    expected: object
    given: dict = {}  # noqa: RUF012


CASES = {
    "model": Case("fake:other", lambda s: s.model.id, "other"),
    "ctx_size": Case(256, lambda s: s.options.context, 256),
    "parallel": Case(7, lambda s: s.model.parallel, 7),
    "cache_type_k": Case("q8_0", lambda s: s.options.cache_type_k, "q8_0"),
    "cache_type_v": Case("Q4_0", lambda s: s.options.cache_type_v, "q4_0"),
    "activation_type": Case(
        "BF16", lambda s: (s.options.activation_type, s.options.exact), ("bf16", False)
    ),
    "prefix_cache": Case(False, lambda s: s.timings[1].cache_n, 0),
    "exact": Case(False, lambda s: s.options.exact, False),
    "split": Case(True, lambda s: len(s.stages), 2, {"peer": "b:7000"}),
    "split_mode": Case("Tensor", lambda s: s.model.stages[0].nodes, ("a", "b"), {"peer": "b:7000"}),
    "chat_template_file": Case("template", lambda s: s.template, FILES["template"]),
    "mmproj": Case("eyes", lambda s: "eyes" in s.resolved, True),
    "lora": Case("tuning:0.5", lambda s: [scale for _, scale in s.adapters], [0.5]),
    "rope_scaling": Case("YaRN", lambda s: s.options.rope_scaling, "yarn"),
    "rope_scale": Case(2, lambda s: (s.options.rope_scale, s.options.context), (2, 8192)),
    "yarn_orig_ctx": Case(512, lambda s: s.options.yarn_orig_ctx, 512),
    "temperature": Case(0.5, lambda s: s.sampling.temperature, 0.5),
    "top_k": Case(20, lambda s: s.sampling.top_k, 20),
    "top_p": Case(0.9, lambda s: s.sampling.top_p, 0.9),
    "min_p": Case(0.1, lambda s: s.sampling.min_p, 0.1),
    **{
        name: Case(value, lambda s, name=name: getattr(s.sampling, name), value)
        for name, value in {
            **dict.fromkeys(("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold"), 0.3),
            **dict.fromkeys(("dynatemp_range", "dynatemp_exponent", "repeat_penalty"), 0.3),
            **dict.fromkeys(("frequency_penalty", "presence_penalty", "dry_multiplier"), 0.3),
            **dict.fromkeys(("repeat_last_n", "dry_penalty_last_n"), -1),
            **dict.fromkeys(("dry_base", "dry_allowed_length"), 3),
            "grammar": FILES["form"],
            "json_schema": "{}",
        }.items()
    },
    "dry_sequence_breakers": Case(
        ["\n", "\\n.", " "], lambda s: s.sampling.dry_sequence_breakers, ("\n", "\n.", " ")
    ),
    "grammar_file": Case("form", lambda s: s.sampling.grammar, FILES["form"]),
    "json_schema_file": Case("lock", lambda s: s.sampling.json_schema, FILES["lock"]),
    "reasoning_budget": Case(5, lambda s: s.sampling.reasoning_budget, 5),
    "strategy": Case("disabled", lambda s: s.timings[0].draft_n, 0),
    "ngram_proposer": Case(
        "brief",
        lambda s: s.timings[0].speculative_strategy,
        "native-mtp+brief",
        {"strategy": "auto"},
    ),
    "ngram_min": Case(7, lambda s: s.context.ngram_min, 7),
    "ngram_max": Case(9, lambda s: s.context.ngram_max, 9),
    "draft_model": Case(
        "fake:y", lambda s: "y" in s.resolved, True, {"strategy": "draft", "draft_model": "fake:x"}
    ),
    "history_scope": Case("request", lambda s: s.context.history_scope, "request"),
    "ngram_max_proposal_tokens": Case(3, lambda s: max(s.widths), 1 + 3),
    "extension_max_tokens": Case(
        1, lambda s: max(s.widths) <= 1 + s.options.attached_tokens + 1, True, {"strategy": "auto"}
    ),
    "verify_window_min_tokens": Case(3, lambda s: s.timings[0].draft_n, 0, {"strategy": "brief"}),
    "verify_window_max_tokens": Case(2, lambda s: max(s.widths), 1 + 2),
    "verify_window_pipeline_depth": Case(
        1, lambda s: s.model.counters.windows_refilled, 0, SPLIT | {"verify_window_max_tokens": 4}
    ),
    "join": Case(TOKEN, lambda s: s.peers, ["b"]),
    "join_file": Case("token", lambda s: s.peers, ["b"]),
    "peer": Case(["b:7000"], lambda s: s.peers, ["b"]),
    "auto": Case(True, lambda s: s.peers, ["b"]),
    "bind_ip": Case("127.0.0.2", lambda s: s.listened["memory"].bind_ip, "127.0.0.2"),
    "bind_port": Case(7001, lambda s: s.listened["memory"].bind_port, 7001),
    "advertise": Case("c:1", lambda s: s.listened["memory"].advertise, "c:1"),
    "transport": Case(["other"], lambda s: list(s.listened), ["other"]),
    "relay": Case(["default"], lambda s: s.listened["memory"].relays, ("default",)),
    "split_topology_lock": Case("lock", lambda s: s.stages, [("a", 1), ("b", 8)], SPLIT),
    "max_rtt_ms": Case(5, lambda s: s.model.state, "waiting", SPLIT | {"failover_seconds": 0}),
    "failover_seconds": Case(3, lambda s: s.waited, 3, {"split": True}),
    "threads": Case(99, lambda s: s.hardware.threads, 99),
    "max_memory": Case("1K", lambda s: s.model.state, "waiting", {"failover_seconds": 0}),
    "max_vram": Case("0", lambda s: s.node.vram_free, 0, {"device": "GPU0"}),
    "max_peer_cache": Case("1K", lambda s: hasattr(s, "refusal"), True),
    "device": Case(["GPU0"], lambda s: s.hardware.devices, ("GPU0",)),
    "gpu_layers": Case(3, lambda s: s.hardware.gpu_layers, 3),
    "cpu_moe": Case(True, lambda s: s.hardware.cpu_moe, True),
}


def test_no_key_is_left_out():
    saving = "prefix_cache_ram", "prefix_cache_disk"  # in core/mesh/test_saved_prefixes.py
    disks = ["experts_on_disk"]  # in core/mesh/test_disks.py
    assert sorted([*CASES, *saving, *disks, *PROCESS_KEYS]) == sorted(SETTINGS)


@pytest.mark.anyio
@pytest.mark.virtual_clock
@pytest.mark.parametrize("name", CASES)
async def test_a_key_has_its_effect(name, read, tmp_path, monkeypatch):
    async def browse(state, bind_ip, found):
        found(("memory://b:7000",))

    monkeypatch.setattr("stagemesh.runtime.peers.mdns.browse", browse)  # real mDNS would multicast
    for file, text in FILES.items():
        (tmp_path / file).write_text(text)
    value, look, expected, given = CASES[name]
    assert look(await observe(read, tmp_path, BASE | given | {name: value})) == expected
    assert look(await observe(read, tmp_path, BASE | given)) != expected
