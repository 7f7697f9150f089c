"""`mesh status`, `mesh load` and `mesh unload`."""

import time
from pathlib import Path
from urllib.parse import quote

import httpx
from rich.text import Text

from stagemesh import ModelStatus, Status, Transfer, UsageError
from stagemesh.cli.output import Json, out, print_json, printable, spinner, table
from stagemesh.cli.remote import DEFAULT_URL, Url, connect, read_status
from stagemesh.config.settings import SETTINGS
from stagemesh.config.values import convert, format_size

_COLOURS = {"ready": "green", "loading": "yellow", "waiting": "yellow", "failed": "red"}


def status(*, url: Url = DEFAULT_URL, json: Json = False) -> None:
    """Show the mesh's nodes, its models, and which node holds which layers."""
    with connect(url) as client:
        state = read_status(client)
    if json:
        print_json(state)
        return
    _print_nodes(state)
    for model in state.models:
        out.print()
        _print_model(model)
    if not state.models:
        out.print("\nNo model is loaded. Load one with `mesh load REF`.")


def load(ref: str, /, *, url: Url = DEFAULT_URL, detach: bool = False) -> None:
    """Have a running node serve a model, and wait until it is ready.

    Parameters
    ----------
    ref
        As for `mesh serve --model`. A path must exist on the node's machine.
    detach
        Return once the node has taken the request.
    """
    # A path is made absolute, since the node has a working folder of its own.
    ref = convert(SETTINGS["model"], ref, "REF", Path.cwd())
    with connect(url) as client:
        model_id = client.post("/api/models", json={"model": ref}).json()["id"]
        if detach:
            out.print(f"Loading {model_id}. `mesh status` shows how far it is.")
        else:
            _print_model(_wait_until_ready(client, model_id))


def unload(model_id: str, /, *, url: Url = DEFAULT_URL) -> None:
    """Have a running node stop serving a model. Its files stay in the store.

    Parameters
    ----------
    model_id
        As `mesh status` shows it.
    """
    with connect(url) as client:
        client.delete(f"/api/models/{quote(model_id, safe='')}")
    out.print(f"Unloaded {model_id}.")


def doing(model: ModelStatus) -> str:
    """What a model that is not ready is busy with, or waiting for."""
    transfers = [model.progress, *(stage.progress for stage in model.stages)]
    return printable(next((_transfer(t) for t in transfers if t), model.reason or model.state))


def _wait_until_ready(client: httpx.Client, model_id: str) -> ModelStatus:
    with spinner() as tell:
        while True:
            model = next((m for m in read_status(client).models if m.id == model_id), None)
            if not model or model.state == "failed":
                reason = printable(model.reason) if model else "It was unloaded meanwhile."
                raise UsageError(f"{model_id} was not loaded. {reason}")
            if model.state == "ready":
                return model
            tell(f"{model_id}: {doing(model)}")
            time.sleep(0.25)


def _print_nodes(state: Status) -> None:
    here = "draining" if state.draining else "stalled" if state.stalled else "this node"
    links = [peer.problem or f"{peer.transport}, {peer.rtt_ms:.1f} ms" for peer in state.peers]
    rows = table("node", "id", "version", "link", "free to lend")
    for node, link in zip((state.node, *state.peers), (here, *links), strict=True):
        lends = f"{format_size(node.memory_free)} RAM" if node.computes else "nothing: a client"
        lends += f", {format_size(node.vram_free)} VRAM" if node.vram_free else ""
        rows.add_row(*map(printable, (node.name, node.id[:8], node.version, link, lends)))
    out.print(rows)


def _print_model(model: ModelStatus) -> None:
    out.print(
        Text.assemble((printable(model.id), "bold"), "  ", (model.state, _COLOURS[model.state]))
    )
    for line in _facts(model) if model.state == "ready" else [doing(model)]:
        out.print(f"  {printable(line)}", soft_wrap=True)
    for stage in model.stages:
        layers = f"layers {stage.layer_start} to {stage.layer_end - 1}"
        out.print(f"  {layers} on {printable(stage.node)}, {format_size(stage.memory)}")


def _facts(model: ModelStatus) -> list[str]:
    exact = ", exact" if model.exact else ""
    drafts = f"drafts: {model.speculative_strategy}"
    if model.speculative_reason:
        drafts += f" ({model.speculative_reason})"
    if (counters := model.counters) and counters.drafted_tokens:
        drafts += f", {counters.accepted_tokens / counters.drafted_tokens:.0%} accepted"
    return [
        f"{model.active_requests} of {model.parallel} requests active, {model.queued_requests} "
        f"queued, {model.ctx_size:,} tokens each{exact}",
        drafts,
    ]


def _transfer(transfer: Transfer) -> str:
    share = f" of {format_size(transfer.total)}" if transfer.total else ""
    return f"{transfer.what}, {format_size(transfer.done)}{share}"
