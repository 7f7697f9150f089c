"""`mesh status` and `mesh ps`."""

from rich.padding import Padding
from rich.text import Text

from stagemesh import ModelStatus, PeerStatus, StageStatus, Status, Transfer
from stagemesh.cli.output import Json, out, print_json, printable, table
from stagemesh.cli.remote import DEFAULT_URL, Url, connect, read_status
from stagemesh.config.values import format_size

BAR = 24
_COLOURS = {"ready": "green", "loading": "yellow", "waiting": "yellow", "failed": "red"}


def status(*, url: Url = DEFAULT_URL, json: Json = False) -> None:
    """Show the mesh's nodes, its models, and which node holds which layers."""
    with connect(url) as client:
        state = read_status(client)
    if json:
        print_json(state)
        return
    if state.redacted:
        out.print("Only the operator sees the mesh's nodes.")
    else:
        _print_nodes(state)
    for model in state.models:
        out.print()
        print_model(model)
    for name, node in state.lost.items():
        out.print(printable(f"{name} was served by {node}, which is down."), soft_wrap=True)
    if not state.models:
        out.print("\nNo model is loaded. Load one with `mesh load REF`.")
    if state.stored:
        out.print(f"\nLoaded on request: {printable(', '.join(state.stored))}", soft_wrap=True)
    if names := [f"{p.name} ({p.model})" for p in state.presets if p.name != p.model]:
        out.print(f"\nPresets and aliases: {printable(', '.join(names))}", soft_wrap=True)


def ps(*, url: Url = DEFAULT_URL, json: Json = False) -> None:
    """List the models that are loaded, where they are, and how long they will stay."""
    with connect(url) as client:
        models = read_status(client).models
    if json:
        print_json(models)
        return
    rows = table("model", "state", ">memory", "nodes", ">context", "until")
    for model in models:
        memory = format_size(sum(stage.memory for stage in model.stages))
        name = " ".join([model.id, *(f"({alias})" for alias in model.aliases)])
        nodes = ", ".join(" + ".join(stage.nodes) for stage in model.stages if stage.nodes)
        rows.add_row(
            *map(
                printable, (name, model.state, memory, nodes, f"{model.ctx_size:,}", _until(model))
            )
        )
    out.print(rows if models else "No model is loaded.")


def _until(model: ModelStatus) -> str:
    if model.expires_in is None:
        return "its memory is needed" if model.on_request else "it is unloaded"
    minutes, seconds = divmod(round(model.expires_in), 60)
    return f"{minutes} min from now" if minutes else f"{seconds} s from now"


def doing(model: ModelStatus, bar: bool = False) -> str:
    """What a model that is not ready is busy with, or waiting for."""
    transfers = [model.progress, *(stage.progress for stage in model.stages)]
    return printable(next((_transfer(t, bar) for t in transfers if t), model.reason or model.state))


def _link(peer: PeerStatus) -> str:
    rate = f", {peer.mbit:,.{int(peer.mbit < 10)}f} Mbit/s" if peer.mbit else ""
    return f"{peer.transport}, {peer.rtt_ms:.{1 + (peer.rtt_ms < 1)}f} ms{rate}"


def _print_nodes(state: Status) -> None:
    here = "draining" if state.draining else "stalled" if state.stalled else "this node"
    links = [peer.problem or _link(peer) for peer in state.peers]
    rows = table("node", "id", "role", "version", "link", "free to lend")
    for node, link in zip((state.node, *state.peers), (here, *links), strict=True):
        lends = f"{format_size(node.memory_free)} RAM" if node.computes else "nothing"
        lends += f", {format_size(node.vram_free)} VRAM" if node.vram_free else ""
        rows.add_row(
            *map(printable, (node.name, node.id[:8], node.role, node.version, link, lends))
        )
    out.print(rows)


def print_model(model: ModelStatus) -> None:
    out.print(
        Text.assemble((printable(model.id), "bold"), "  ", (model.state, _COLOURS[model.state]))
    )
    for line in _facts(model) if model.state == "ready" else [doing(model)]:
        out.print(f"  {printable(line)}", soft_wrap=True)
    for stage in model.stages:
        if stage.node:  # only the operator is told
            _print_stage(stage)


def _print_stage(stage: StageStatus) -> None:
    layers = f"layers {stage.layer_start} to {stage.layer_end - 1}"
    if len(stage.shares) < 2:
        out.print(f"  {layers} on {printable(stage.node)}, {format_size(stage.memory)}")
        return
    out.print(f"  {layers} shared by {len(stage.shares)} nodes")
    rows = table("node", ">share", ">memory", ">computing", ">waiting")
    for each in stage.shares:
        times = (f"{seconds:,.1f} s" for seconds in (each.computing_seconds, each.waiting_seconds))
        rows.add_row(printable(each.node), f"{each.share:.0%}", format_size(each.memory), *times)
    out.print(Padding.indent(rows, 4))


def _facts(model: ModelStatus) -> list[str]:
    exact = ", exact" if model.exact else ""
    drafts = f"drafts: {model.speculative_strategy}"
    if model.speculative_draft_model:
        drafts += f" with {model.speculative_draft_model}"
    if model.speculative_reason:
        drafts += f" ({model.speculative_reason})"
    if (counters := model.counters) and counters.drafted_tokens:
        drafts += f", {counters.accepted_tokens / counters.drafted_tokens:.0%} accepted"
    return [
        f"{model.active_requests} of {model.parallel} requests active, {model.queued_requests} "
        f"queued, {model.ctx_size:,} tokens each{exact}",
        drafts,
        *_speed(model),
        *(
            f"{format_size(share.on_disk)} of its experts are on the disk of {share.node}"
            for stage in model.stages
            for share in stage.shares
            if share.on_disk and share.node
        ),
    ]


def _speed(model: ModelStatus) -> list[str]:
    speeds = {
        "now": sum(model.speeds),
        "in the latest answer": 0 if model.speeds else model.latest_speed,
        "for one answer with no drafts": model.plain_speed,
    }
    said = ", ".join(f"{speed:,.1f} tokens/s {when}" for when, speed in speeds.items() if speed)
    return [f"speed: {said}"] * bool(said) + [f"bound by {model.bound}"] * bool(model.bound)


def _transfer(transfer: Transfer, bar: bool) -> str:
    share = f" of {format_size(transfer.total)}" if transfer.total else ""
    if bar and transfer.total:
        share += f" [{'#' * (BAR * transfer.done // transfer.total):.<{BAR}.{BAR}}]"
    return f"{transfer.what}, {format_size(transfer.done)}{share}"
