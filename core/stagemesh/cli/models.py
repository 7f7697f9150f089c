"""`mesh models`: the model store."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from msgspec import Struct
from msgspec.structs import asdict
from rich.table import Table

from stagemesh.backend import StageOptions
from stagemesh.cli.flags import configured, whole_ref
from stagemesh.cli.output import Json, out, print_json, printable, table
from stagemesh.config.settings import NodeSettings
from stagemesh.config.spelling import match, suggest
from stagemesh.config.values import format_size
from stagemesh.errors import UsageError
from stagemesh.placement.costs import Sizes
from stagemesh.placement.fit import choices
from stagemesh.runtime.models.fitting import CPU_WIDTH, with_projector
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.progress import show_progress
from stagemesh.runtime.weights import naming, resolving, verifying
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.store import ModelStore

models = App(name="models", help="Download, list, inspect, verify and remove models.")

_OWN_FILE = "Get it again or, if you changed it, accept it with `mesh models pull`."


class Summary(Struct, frozen=True):
    id: str
    ref: str
    architecture: str
    layers: int
    weight_bytes: int
    files: list[Path]
    present: bool
    """False if one of the files has since been moved or deleted."""


class Details(Summary, frozen=True):
    manifest_sha256: str
    trained_context: int
    cuts: tuple[int, ...]
    rewind: int
    pipelined: bool
    mtp: bool
    ctx_size: int
    parallel: int
    cache_bytes: int
    memory_bytes: int


@models.command(sort_key=0)
@configured("cache_dir")
async def pull(
    settings: NodeSettings,
    plugins: Plugins,
    ref: str,
    /,
    *,
    name: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: Json = False,
) -> None:
    """Download a model, and import it if need be, so that it starts without the network.

    Parameters
    ----------
    ref
        A GGUF file, a safetensors folder, `org/repo[:QUANT][@rev]`, `org/repo/file.gguf` or a URL.
    name
        The id to store it under, if not the REF's own.
    """
    if name is not None and not (name.strip() == name != "" and name.isprintable() and name != "*"):
        raise UsageError(
            f"--name is {name!r}, but must be text with no space around it, and not *."
        )
    store = ModelStore(settings.cache_dir)
    named = naming.named(whole_ref(ref), plugins, store, name or "")
    with show_progress() as progress:
        record = await resolving.pull(named, store, progress)
        summary = _summary(store.records.put(record.hashed(progress)))
    if json:
        print_json(summary)
    else:
        out.print(f"{summary.id} is ready: {format_size(summary.weight_bytes)}.", soft_wrap=True)


@models.command(name="list", sort_key=1)
@configured("cache_dir")
def list_(settings: NodeSettings, plugins: Plugins, *, json: Json = False) -> None:
    """List the models that were pulled or served here."""
    store = ModelStore(settings.cache_dir)
    summaries, peer_bytes = [_summary(record) for record in store.records], store.peer_bytes()
    if json:
        print_json({"folder": store.folder, "models": summaries, "peer_bytes": peer_bytes})
        return
    rows = table("model", "architecture", ">layers", ">size")
    for each in summaries:
        size = format_size(each.weight_bytes) if each.present else "missing"
        rows.add_row(each.id, each.architecture, str(each.layers), size)
    out.print(rows if summaries else "No models yet. Get one with `mesh models pull REF`.")
    out.print(f"{store.folder} holds {format_size(peer_bytes)} of peers' weights.", soft_wrap=True)


@models.command(sort_key=2)
@configured("cache_dir", "ctx_size", "parallel", "cache_type_k", "cache_type_v")
async def show(
    settings: NodeSettings, plugins: Plugins, ref: str, /, *, json: Json = False
) -> None:
    """Show a model's layers, its memory for a context size, and how it can be split.

    Parameters
    ----------
    ref
        An id from `mesh models list`, or a REF, which is pulled first.
    """
    store, asked = ModelStore(settings.cache_dir), settings.defaults
    named = naming.named(whole_ref(ref), plugins, store)
    record, backend = store.records.get(named.id), named.backend
    with show_progress() as progress:
        if not (record and record.ref == named.ref and record.present and not record.changed()):
            record = await resolving.resolve(named, store, progress)
        naming.remember(record := record.hashed(progress), store)
    manifest = record.model.manifest
    context, slots, _ = choices(manifest, asked.ctx_size, asked.parallel or 1)[0]
    options = StageOptions(
        context=context,
        slots=slots,
        width=min(CPU_WIDTH, context),
        cache_type_k=asked.cache_type_k,
        cache_type_v=asked.cache_type_v,
        drafts=True,
    )
    traits = await backend.assess(record.model, options)
    details = Details(
        **asdict(_summary(record)),
        manifest_sha256=str(manifest.sha256),
        trained_context=manifest.context,
        cuts=manifest.cuts,
        rewind=traits.rewind,
        pipelined=traits.pipelined,
        mtp=bool(manifest.attached),
        ctx_size=context,
        parallel=slots,
        cache_bytes=sum(traits.cache_bytes),
        memory_bytes=Sizes(manifest, with_projector(traits, manifest)).memory(0, manifest.layers),
    )
    if json:
        print_json(details)
    else:
        out.print(_sheet(details))


@models.command(sort_key=3)
@configured("cache_dir")
def remove(settings: NodeSettings, plugins: Plugins, model: str, /) -> None:
    """Forget a model, and delete what the store made for it. Files elsewhere are left.

    Parameters
    ----------
    model
        An id from `mesh models list`, or the REF that it was pulled by.
    """
    store = ModelStore(settings.cache_dir)
    records = {record.id: record for record in store.records}
    refs = {backend.locate(whole_ref(model)) for backend in plugins.backends} | {model}
    by_ref = (each for each in records.values() if each.ref in refs)
    record = records.get(match(model, records) or "") or next(by_ref, None)
    names = {*refs, *(backend.identify(model) for backend in plugins.backends)}
    if record is None and (learnt := [e for e in store.learnt if {e.id, e.ref} & names]):
        for each in learnt:
            store.learnt.remove(each.key)
        out.print(f"Forgot which weights peers served as {learnt[0].id}.", soft_wrap=True)
        return
    if record is None:
        raise UsageError(f"{store.folder} has no model {model}. {suggest(model, list(records))}")
    left = store.forget(
        record, lambda ref: [p for b in plugins.backends for p in b.files(ref, store)]
    )
    out.print(f"Removed {record.id}.", soft_wrap=True)
    for path in filter(Path.exists, left):
        out.print(f"Left {path}, which is outside the store.", soft_wrap=True)


@models.command(sort_key=4)
@configured("cache_dir")
def verify(settings: NodeSettings, plugins: Plugins, *, json: Json = False) -> int:
    """Check the store, and its models' files, against their hashes. Exit 1 if any is damaged."""
    with show_progress() as progress:
        verdict = verifying.verify(ModelStore(settings.cache_dir), progress)
    if json:
        print_json(verdict)
        return int(bool(verdict.damaged))
    lines = [f"{path} has been moved or deleted." for path in verdict.missing]
    lines += [f"{model} had not been hashed yet, and now is." for model in verdict.first_hashed]
    for each in verdict.damaged:
        of = f", of {each.model}," if each.model else ""
        step = "It is fetched again at its next load." if each.stored else _OWN_FILE
        lines.append(f"{each.path}{of} is damaged: {each.problem}. {step}")
    lines.append(f"Checked {format_size(verdict.checked_bytes)}: {len(verdict.damaged)} damaged.")
    out.print(printable("\n".join(lines)), soft_wrap=True)
    return int(bool(verdict.damaged))


def _summary(record: Record) -> Summary:
    manifest, files = record.model.manifest, paths_of(record.model)
    return Summary(
        record.id,
        record.ref,
        manifest.architecture,
        manifest.layers,
        manifest.size,
        files,
        record.present,
    )


def _sheet(model: Details) -> Table:
    if model.rewind >= model.ctx_size:
        rewinds = "to any position"
    elif model.pipelined:
        rewinds = f"by up to {model.rewind} tokens, which may be in many drafts in flight"
    elif model.rewind:
        rewinds = f"by up to {model.rewind} tokens, so one draft is in flight at a time"
    else:
        rewinds = "only to a checkpoint, so it takes no drafts"
    sheet = Table.grid(padding=(0, 2))
    sheet.add_column(style="bold")
    sheet.add_column(overflow="fold")
    for row in {
        "model": model.id,
        "architecture": model.architecture,
        "layers": str(model.layers),
        "cuts": f"before layers {_ranges(model.cuts)}" if model.cuts else "none: it runs whole",
        "rewinds": rewinds,
        "MTP head": "yes" if model.mtp else "no",
        "trained context": str(model.trained_context),
        "weights": format_size(model.weight_bytes),
        "cache": format_size(model.cache_bytes),
        "memory": f"{format_size(model.memory_bytes)} on one node, "
        f"with --ctx-size {model.ctx_size} --parallel {model.parallel}",
        "manifest": model.manifest_sha256,
        "files": "\n".join(map(str, model.files)),
    }.items():
        sheet.add_row(*row)
    return sheet


def _ranges(numbers: Sequence[int]) -> str:
    runs = (list(run) for _, run in groupby(numbers, lambda n: n - numbers.index(n)))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
