"""`mesh doctor --report`: one file that tells of a machine which we cannot run on."""

import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from heapq import nlargest
from pathlib import Path

import httpx
import msgspec
from anyio import to_thread
from msgspec.structs import replace

import stagemesh
from stagemesh.cli.plan import plan_alone
from stagemesh.cli.remote import DEFAULT_URL, connect, read_status
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import MeshError, UsageError, first_error
from stagemesh.runtime.models.preview import Preview, Question
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.resources import hardware_of
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.status import ModelStatus

VERSION = 1
MOST_PLANS = 3

_SETTINGS = "threads", "max_memory", "max_vram", "device", "gpu_layers", "cpu_moe"
_OF_A_MODEL = (
    *("id", "state", "reason", "architecture", "weight_bytes", "ctx_size", "parallel", "exact"),
    *("speculative_strategy", "latest_speed", "counters"),
)
_OF_A_PEER = "name", "version", "memory_free", "vram_free", "transport", "rtt_ms", "mbit"
"""Fields are named one by one, so that a new one is not published unseen."""


async def gather(
    settings: NodeSettings, plugins: Plugins, findings: Sequence[object]
) -> dict[str, object]:
    machines = {}
    for backend in plugins.backends:
        with suppress(MeshError):  # which is among the findings
            machines[backend.name] = await backend.probe(hardware_of(settings))
    try:
        mesh = await to_thread.run_sync(_running, settings.state_dir)
    except MeshError as error:
        mesh = {"node": str(error), "models": await _stored(settings, plugins)}
    return {
        "stagemesh": stagemesh.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "settings": _fields(settings, _SETTINGS),
        "findings": findings,
        "machines": machines,
        **mesh,
    }


def write(path: Path, report: Mapping[str, object]) -> None:
    text = msgspec.json.format(msgspec.json.encode({"version": VERSION, **report})).decode()
    text = re.sub(r"\w+://[^\s\"\\]+", "URL", text)  # one may hold a password or a signature
    if (home := Path.home()).name:
        text = text.replace(f"{home}/", "~/")
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--report {path} cannot be written: {error.strerror}.") from None


def _running(state_dir: Path) -> dict[str, object]:
    with connect(DEFAULT_URL, state_dir) as client:
        client.timeout = httpx.Timeout(60)
        status = read_status(client)

        def describe(model: ModelStatus) -> dict[str, object]:
            fields = _fields(model, _OF_A_MODEL)
            if model.state != "ready" or model.head_id != status.node.id:
                return fields
            answer = client.post("/api/plan", json={"model": model.id})
            return fields | _plan(msgspec.json.decode(answer.content, type=Preview))

        peers = [_fields(peer, _OF_A_PEER) for peer in status.peers]
        return {"node": "running", "peers": peers, "models": list(map(describe, status.models))}


async def _stored(settings: NodeSettings, plugins: Plugins) -> list[dict[str, object]]:
    """How the largest would run on this machine alone, as `mesh plan` says."""
    try:
        stored = list(ModelStore(settings.cache_dir).records)
    except UsageError:  # which is among the findings
        return []
    models = []
    for record in nlargest(MOST_PLANS, stored, key=lambda each: each.model.manifest.size):
        manifest = record.model.manifest
        wanted = next((m for m in settings.models if m.model == record.ref), settings.defaults)
        fields: dict[str, object] = {"id": record.id, "architecture": manifest.architecture}
        try:
            own = replace(settings, defaults=wanted)
            fields |= _plan(await plan_alone(own, plugins, Question(record.id)))
        except* MeshError as errors:
            fields["reason"] = str(first_error(errors))
        models.append(fields | {"weight_bytes": manifest.size})
    return models


def _plan(preview: Preview) -> dict[str, object]:
    stages = [
        {"layer_start": stage.start, "layer_end": stage.end, "seconds": stage.seconds}
        | {"nodes": [_fields(each, ("name", "weight", "ram", "offload")) for each in stage.members]}
        for stage in preview.plan.stages
    ]
    plan = {"stages": stages, "tokens_per_second": 1 / preview.plan.seconds}
    return _fields(preview, ("ctx_size", "parallel")) | {"plan": plan}


def _fields(value: object, names: Sequence[str]) -> dict[str, object]:
    return {name: getattr(value, name) for name in names}
