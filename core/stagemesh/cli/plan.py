"""`mesh plan`."""

from pathlib import Path

import anyio
import httpx
import msgspec
from msgspec.structs import replace

from stagemesh.cli.flags import configured
from stagemesh.cli.output import Json, err, out, print_json, printable, table
from stagemesh.cli.remote import DEFAULT_URL, Url, connect
from stagemesh.config.settings import SETTINGS, NodeSettings
from stagemesh.config.values import convert, format_size
from stagemesh.errors import UsageError
from stagemesh.runtime.models.preview import Preview, Question
from stagemesh.runtime.node import open_node
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.progress import show_progress


@configured("split", "ctx_size", "parallel", "cache_dir")
def plan(
    settings: NodeSettings,
    plugins: Plugins,
    ref: str,
    /,
    *,
    url: Url = DEFAULT_URL,
    lock: bool = False,
    json: Json = False,
) -> None:
    """Show which node would hold which layers of a model, and why.

    A running node plans for its mesh, with itself as the head. If none is running, the plan is
    for this machine alone. Either way the model is fetched first.

    Parameters
    ----------
    ref
        As for `mesh serve --model`.
    lock
        Plan a split, and print it as a file for `--split-topology-lock`.
    """
    ref = convert(SETTINGS["model"], ref, "REF", Path.cwd())
    wanted = next((model for model in settings.models if model.model == ref), settings.defaults)
    question = Question(ref, wanted.split or lock, wanted.ctx_size, wanted.parallel)
    try:
        with connect(url) as client:
            answer = client.post("/api/plan", json=msgspec.to_builtins(question))
        preview = msgspec.json.decode(answer.content, type=Preview)
    except msgspec.DecodeError as error:
        raise UsageError(f"{url} is not a stagemesh node: {error}") from error
    except UsageError as error:
        absent = isinstance(error.__cause__, httpx.ConnectError)
        if not absent or url != DEFAULT_URL or question.split:
            raise
        err.print(
            f"No node answers at {url}, so this plan is for this machine alone.", soft_wrap=True
        )
        preview = anyio.run(_alone, replace(settings, defaults=wanted), plugins, question)
    if lock or json:
        print_json(preview.lock if lock else preview)
    else:
        _print(preview)


async def _alone(settings: NodeSettings, plugins: Plugins, question: Question) -> Preview:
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


def _print(preview: Preview) -> None:
    seconds = preview.plan.seconds
    out.print(
        f"{printable(preview.model)} {'runs' if preview.running else 'would run'} like this, with"
        f" --ctx-size {preview.ctx_size} and --parallel {preview.parallel}:\n"
    )
    rows = table("node", "layers", ">memory", ">ms a token")
    for stage in preview.plan.stages:
        layers, memory = f"{stage.start} to {stage.end - 1}", format_size(stage.memory)
        rows.add_row(printable(stage.name), layers, memory, f"{stage.seconds * 1000:.1f}")
    out.print(rows)
    out.print(f"\nAbout {1 / seconds:.1f} tokens a second without drafts, by estimate.")
    for reason in preview.plan.reasons:
        out.print(printable(reason), soft_wrap=True)
