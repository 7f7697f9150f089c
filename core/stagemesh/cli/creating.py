"""`mesh models create`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from stagemesh.cli.flags import with_model_flags
from stagemesh.cli.output import Json, err, out, print_json, printable
from stagemesh.cli.place import Place, at_a_store
from stagemesh.config.presets import Described
from stagemesh.config.sampling import SAMPLING_SETTINGS, SamplingSettings
from stagemesh.config.sources import from_flags, values_of
from stagemesh.errors import RequestError, UsageError
from stagemesh.runtime.managing.creating import Create, Created


@at_a_store()
@partial(with_model_flags, among=("lora", *SAMPLING_SETTINGS))
async def create(
    fields: Mapping[str, object],
    place: Place,
    name: str,
    /,
    *,
    source: Annotated[str, Parameter(name="--from", metavar="REF", show_default=False)] = "",
    file: Annotated[str, Parameter(name=("--file", "-f"), metavar="FILE", show_default=False)] = "",
    system: Annotated[
        str, Parameter(metavar="TEXT", show_default=False, allow_leading_hyphen=True)
    ] = "",
    stop: Annotated[
        list[str] | None, Parameter(metavar="TEXT", json_list=False, allow_leading_hyphen=True)
    ] = None,
    seed: Annotated[int | None, Parameter(metavar="N")] = None,
    max_tokens: Annotated[int | None, Parameter(metavar="N")] = None,
    json: Json = False,
) -> None:
    """Store a preset: a name for a model, with a system prompt, sampling and adapters.

    All of a model's presets share one loaded copy of it. What a request says itself comes first.

    Parameters
    ----------
    name
        What requests call it. It replaces a preset of that name.
    source
        A model or preset to start from, or a REF, which is pulled first.
    file
        A Modelfile, as Ollama reads it. Flags win over it.
    system
        The system prompt.
    stop
        Text that ends an answer. Repeatable.
    seed
        For the same answer each time.
    max_tokens
        The most tokens in one answer.
    """
    if not (source or file):
        raise UsageError(f"Say what {name} starts from, with --from REF or --file Modelfile.")
    sampling = SamplingSettings(**values_of(from_flags(fields), SAMPLING_SETTINGS)).read().chosen()
    described = Described(
        name=name,
        model=source,
        file=file,
        system=system,
        lora=msgspec.convert(fields.get("lora", ()), tuple[str, ...]),
        sampling=sampling | {"stop": stop, "seed": seed, "max_tokens": max_tokens},
    )
    preset, notes = described.preset(Path.cwd())
    try:
        created = await place.run(Create(preset), Created)
    except RequestError as error:
        raise UsageError(str(error)) from None
    created = Created(created.preset, (*notes, *created.notes))
    if json:
        print_json(created)
        return
    for note in created.notes:
        err.print(printable(note), soft_wrap=True)
    done = f"{created.preset.name} is a preset of {created.preset.model}{place.on}."
    out.print(printable(done), soft_wrap=True)
