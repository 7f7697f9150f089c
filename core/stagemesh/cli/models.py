"""`mesh models`: a model store, on this machine or a node's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated

from cyclopts import App, Parameter
from rich.table import Table

from stagemesh.cli.creating import create
from stagemesh.cli.flags import whole_ref
from stagemesh.cli.output import Json, out, print_json, printable, table
from stagemesh.cli.place import Place, at_a_store
from stagemesh.config.values import format_size
from stagemesh.runtime.managing.adding import Import, Imported, Pull, Pulled
from stagemesh.runtime.managing.listing import Details, List, Listing, Show, Verify
from stagemesh.runtime.managing.removing import Prune, Pruned, Remove, Removed
from stagemesh.runtime.weights.verifying import Verdict

models = App(name="models", help="Download, import, create, list, inspect and remove models.")
models.command(create, sort_key=0)

_OWN_FILE = "Get it again or, if you changed it, accept it with `mesh models pull`."


@models.command(sort_key=0)
@at_a_store()
async def pull(
    place: Place,
    ref: str,
    /,
    *,
    name: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: Json = False,
) -> None:
    """Download a model, and convert it if need be, so that it starts without the network.

    Parameters
    ----------
    ref
        A GGUF file, a safetensors folder, `org/repo[:QUANT][@rev]`, `org/repo/file.gguf`, a URL,
        or Ollama's `NAME:TAG`. A path is on the machine of the store.
    name
        The id to store it under, if not the REF's own.
    """
    pulled = await place.run(Pull(whole_ref(ref), name), Pulled)
    if json:
        print_json(pulled)
    else:
        _say(
            f"{pulled.name} is ready{place.on}: {format_size(pulled.weight_bytes)}.", *pulled.notes
        )


@models.command(name="import", sort_key=0)
@at_a_store()
async def import_(place: Place, folder: str | None = None, /, *, json: Json = False) -> None:
    """Use the models of Ollama, LM Studio, llama.cpp and the hub's cache, where they lie.

    Parameters
    ----------
    folder
        Where to look, if not in their usual folders. It is on the machine of the store.
    """
    found = await place.run(Import(None if folder is None else whole_ref(folder)), Imported)
    if json:
        print_json(found)
        return
    rows, noted = table("model", "from", ">size", "with"), defaultdict[str, list[str]](list)
    for each in found.imported:
        size = format_size(each.weight_bytes) if each.model == each.name else f"as {each.model}"
        rows.add_row(*map(printable, (each.name, each.source, size, ", ".join(each.parts))))
        for note in each.notes:
            noted[note].append(each.name)
    if found.imported:
        out.print(rows)
    _say(*(f"{', '.join(names)}: {note}" for note, names in noted.items()))
    _say(*(f"Skipped {each.name} ({each.source}): {each.problem}" for each in found.skipped))
    if found.imported or found.skipped:
        counts = f"{len(found.imported)} imported{place.on}, and {len(found.skipped)} skipped."
        _say(f"{counts} Nothing was copied.")
    elif folder:
        _say(f"There are no models in {folder}{place.on}.")
    else:
        _say(f"There are no models in the usual folders{place.on}. Name the one that has them.")


@models.command(name="list", sort_key=1)
@at_a_store()
async def list_(place: Place, *, json: Json = False) -> None:
    """List a store's models and presets, with the disk that each model takes."""
    held = await place.run(List(), Listing)
    if json:
        print_json(held)
        return
    rows = table(
        "model", "architecture", ">layers", ">size", ">in the store", ">elsewhere", ">from peers"
    )
    for each in held.models:
        size = format_size(each.weight_bytes) if each.present else "missing"
        disk = _sizes(each.stored_bytes, each.outside_bytes, each.peer_bytes)
        rows.add_row(*map(printable, (each.id, each.architecture, str(each.layers), size, *disk)))
    for lent in held.from_peers:
        disk = _sizes(lent.weight_bytes, 0, 0, lent.peer_bytes)
        rows.add_row(*map(printable, (lent.id, lent.architecture, str(lent.layers), *disk)))
    if rows.row_count:
        out.print(rows)
    elif held.folder:
        _say("No models yet. Get one with `mesh pull REF`, or `mesh models import`.")
    presets = table("preset", "of")
    for preset in (each for each in held.presets if each.name != each.model):
        presets.add_row(printable(preset.name), printable(preset.model))
    if presets.row_count:
        out.print("", presets, "")
    _say(
        f"{held.folder or 'The store'}{place.on} holds {format_size(held.disk_bytes)}, with "
        f"{format_size(held.peer_bytes)} of peers' weights."
    )


@models.command(sort_key=2)
@at_a_store("ctx_size", "parallel", "cache_type_k", "cache_type_v")
async def show(place: Place, ref: str, /, *, json: Json = False) -> None:
    """Show a model's layers, its memory for a context size, and how it can be split.

    Parameters
    ----------
    ref
        An id from `mesh models list`, or a REF, which is pulled first.
    """
    asked = place.settings.defaults
    sizes = asked.ctx_size, asked.parallel, asked.cache_type_k, asked.cache_type_v
    details = await place.run(Show(whole_ref(ref), *sizes), Details)
    if json:
        print_json(details)
    else:
        out.print(_sheet(details))


@models.command(sort_key=3)
@at_a_store()
async def remove(place: Place, model: str, /, *, json: Json = False) -> None:
    """Forget a model or a preset, and delete what the store has of it. Files elsewhere are left.

    Parameters
    ----------
    model
        A name from `mesh models list`, or the REF that it was pulled by.
    """
    removed = await place.run(Remove(model, whole_ref(model)), Removed)
    if json:
        print_json(removed)
        return
    _say(f"Removed {removed.id}{place.on}.", *removed.notes)
    for left in removed.left:
        size = f"{left.files} files, " * (left.files > 1) + format_size(left.bytes)
        _say(f"Left {left.path} ({size}), which is outside the store.")


@models.command(sort_key=3)
@at_a_store()
async def prune(place: Place, *, json: Json = False) -> None:
    """Delete what no model needs: idle weights from peers, and unfinished or unused downloads."""
    pruned = await place.run(Prune(), Pruned)
    if json:
        print_json(pruned)
    else:
        freed, peers = format_size(pruned.freed_bytes), format_size(pruned.peer_bytes)
        _say(f"Freed {freed}{place.on}, with {peers} of peers' weights.", *pruned.notes)


@models.command(sort_key=4)
@at_a_store()
async def verify(place: Place, *, json: Json = False) -> int:
    """Check the store, and its models' files, against their hashes. Exit 1 if any is damaged."""
    verdict = await place.run(Verify(), Verdict)
    if json:
        print_json(verdict)
        return int(bool(verdict.damaged))
    lines = [f"{path} has been moved or deleted." for path in verdict.missing]
    lines += [f"{model} had not been hashed yet, and now is." for model in verdict.first_hashed]
    for each in verdict.damaged:
        of = f", of {each.model}," if each.model else ""
        step = "It is fetched again at its next load." if each.stored else _OWN_FILE
        lines.append(f"{each.path}{of} is damaged: {each.problem}. {step}")
    _say(*lines, f"Checked {format_size(verdict.checked_bytes)}: {len(verdict.damaged)} damaged.")
    return int(bool(verdict.damaged))


def _say(*lines: str) -> None:
    for line in lines:
        out.print(printable(line), soft_wrap=True)


def _sizes(*sizes: int) -> Iterable[str]:
    return (format_size(size) if size else "" for size in sizes)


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
        "files": "\n".join(model.files),
    }.items():
        sheet.add_row(*map(printable, row))
    return sheet


def _ranges(numbers: Sequence[int]) -> str:
    runs = (list(run) for _, run in groupby(numbers, lambda n: n - numbers.index(n)))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
