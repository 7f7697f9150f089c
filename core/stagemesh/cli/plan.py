"""`mesh plan`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import httpx
import msgspec
from cyclopts import Parameter
from msgspec.structs import asdict, replace

from stagemesh.cli.flags import configured, whole_ref
from stagemesh.cli.output import Json, err, out, print_json, printable, table
from stagemesh.cli.remote import DEFAULT_URL, Url, connect
from stagemesh.config.settings import SETTINGS, NodeSettings
from stagemesh.config.values import convert, format_size, read_text
from stagemesh.errors import UsageError
from stagemesh.placement.costs import Candidate
from stagemesh.placement.described import parse_machines
from stagemesh.placement.offload import Offload
from stagemesh.placement.plans import Placement
from stagemesh.runtime.models.preview import Preview, Question, preview_described
from stagemesh.runtime.node import open_node
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.progress import show_progress
from stagemesh.runtime.weights import naming
from stagemesh.runtime.weights.store import ModelStore


@configured(
    "split", "split_mode", "ctx_size", "parallel", "draft_model", "experts_on_disk", "cache_dir"
)
def plan(
    settings: NodeSettings,
    plugins: Plugins,
    ref: str,
    /,
    *,
    url: Url = DEFAULT_URL,
    machines: Annotated[Path | None, Parameter(metavar="FILE")] = None,
    lora: Annotated[list[str] | None, Parameter(metavar="FILE", negative=())] = None,
    lock: bool = False,
    json: Json = False,
) -> None:
    """Show which node would hold which layers or share of a model, and why.

    A running node plans for its mesh, with itself as the head. If none is running, the plan is
    for this machine alone. Either way the model is fetched first.

    Parameters
    ----------
    ref
        As for `mesh serve --model`.
    machines
        Plan for the machines that this TOML file describes. A GGUF model is not downloaded.
    lora
        Count this LoRA adapter too. Repeatable.
    lock
        Plan a split, and print it as a file for `--split-topology-lock`.
    """
    ref = whole_ref(ref)
    wanted = next((model for model in settings.models if model.model == ref), settings.defaults)
    wanted = replace(wanted, lora=wanted.lora + convert(SETTINGS["lora"], lora or (), "--lora"))
    mode = None if wanted.split_mode == "auto" else wanted.split_mode
    sizes = wanted.ctx_size, wanted.parallel
    question = Question(
        ref,
        wanted.splits or lock,
        *sizes,
        mode,
        wanted.strategy.draft_model,
        wanted.experts_on_disk,
        wanted.lora,
    )
    if machines and lock:
        raise UsageError("--lock pins a running mesh, so it cannot go with --machines.")
    if machines:
        described, store = _read_machines(machines), ModelStore(settings.cache_dir)
        with show_progress() as progress:
            name = partial(naming.named, plugins=plugins, store=store)
            arguments = name, replace(wanted, model=ref), described, store, progress
            preview = anyio.run(preview_described, *arguments)
    else:
        preview = _ask(url, replace(settings, defaults=wanted), plugins, question)
    if lock:
        print_json(preview.lock)
    elif json:
        stages, speed = list(map(_stage, preview.plan.stages)), 1 / preview.plan.seconds
        print_json({**asdict(preview), "stages": stages, "tokens_per_second": speed})
    else:
        _print(preview)


def _read_machines(path: Path) -> tuple[Candidate, ...]:
    try:
        return parse_machines(read_text(path, "file of machines"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The file of machines {path} cannot be used: {error}.") from error


def _ask(url: str, settings: NodeSettings, plugins: Plugins, question: Question) -> Preview:
    try:
        with connect(url) as client:
            answer = client.post("/api/plan", json=msgspec.to_builtins(question))
        return msgspec.json.decode(answer.content, type=Preview)
    except msgspec.DecodeError as error:
        raise UsageError(f"{url} is not a stagemesh node: {error}") from error
    except UsageError as error:
        absent = isinstance(error.__cause__, httpx.ConnectError)
        if not absent or url != DEFAULT_URL or question.split:
            raise
    err.print(f"No node answers at {url}, so this plan is for this machine alone.", soft_wrap=True)
    return anyio.run(plan_alone, settings, plugins, question)


async def plan_alone(settings: NodeSettings, plugins: Plugins, question: Question) -> Preview:
    """Ask a node that serves nothing and joins nobody."""
    hermit = NodeSettings(
        name=settings.name,
        state_dir=settings.state_dir,
        cache_dir=settings.cache_dir,
        defaults=settings.defaults,
        bind_ip="127.0.0.1",
        bind_port=0,
        **{name: getattr(settings, name) for name in _LENT},
    )
    with show_progress() as progress:
        async with open_node(hermit, plugins, State(), progress) as node:
            return await node.plan(question)


_LENT = ("threads", "max_memory", "max_vram", "device", "gpu_layers", "cpu_moe")


def _stage(stage: Placement) -> dict[str, object]:
    return {
        "node": stage.name,
        "nodes": [member.name for member in stage.members],
        "shares": [member.weight / _weight(stage) for member in stage.members],
        "layer_start": stage.start,
        "layer_end": stage.end,
        "gpu_layers": sum(stage.offload.layers),
        "cpu_expert_layers": stage.offload.cpu_expert_layers,
        "on_disk": sum(member.on_disk for member in stage.members),
    }


def _print(preview: Preview) -> None:
    plan = preview.plan
    out.print(
        f"{printable(preview.model)} {'runs' if preview.running else 'would run'} like this, with"
        f" --ctx-size {preview.ctx_size} and --parallel {preview.parallel}:\n"
    )
    gpus = any(member.offload.layers for member in plan.members)
    shares = [">share"] * plan.shares
    disks = [">on disk"] * bool(plan.on_disk)
    rows = table("node", "layers", *shares, ">memory", *disks, ">ms a token", *["on GPUs"] * gpus)
    for stage in plan.stages:
        for member in stage.members:
            rows.add_row(
                printable(member.name),
                f"{stage.start} to {stage.end - 1}",
                *[f"{member.weight / _weight(stage):.0%}"] * plan.shares,
                format_size(member.memory),
                *(format_size(member.on_disk) for _ in disks),
                f"{stage.seconds * 1000:.1f}" if member is stage.members[0] else "",
                *[_on_gpus(member.offload)] * gpus,
            )
    out.print(rows)
    out.print(f"\nAbout {1 / plan.seconds:.1f} tokens a second if no draft is right, by estimate.")
    faster = [
        f"Cables of {each.mbit:,.0f} Mbit and {each.rtt_ms:g} ms would give about"
        f" {each.tokens_per_second:.1f} tokens a second, on {each.nodes} nodes."
        for each in preview.faster or ()
    ]
    if preview.faster == ():
        faster = ["Faster links would not make a token much quicker."]
    for reason in filter(None, (*plan.reasons, *faster, preview.drafts)):
        out.print(printable(reason), soft_wrap=True)


def _weight(stage: Placement) -> int:
    return sum(member.weight for member in stage.members)


def _on_gpus(offload: Offload) -> str:
    if not offload.layers:
        return "nothing"
    text = f"{sum(offload.layers)} layers in {' + '.join(map(format_size, offload.memory))}"
    spilled = offload.cpu_expert_layers
    return f"{text}, less the experts of {spilled}" if spilled else text
