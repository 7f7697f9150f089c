"""What a request's name means, from when it is let in until a head takes it."""

from typing import NamedTuple

from msgspec.structs import replace

from stagemesh.presets import Preset, plain
from stagemesh.requests import Description, Embedding, Event, Generate, Request, Started
from stagemesh.runtime.answering.directory import Directory
from stagemesh.runtime.answering.encoding import made_for
from stagemesh.runtime.answering.relay import Emit


class Meant(NamedTuple):
    directory: Directory
    preset: Preset
    loose: bool
    """It was chosen only for its purpose."""

    def passing_on(self, emit: Emit) -> Emit:
        """An answer has its preset's name, unless that is only an alias."""
        preset = self.preset
        is_alias = preset.does_as(plain(preset.model, self.directory.presets))

        def as_called(event: Event) -> None:
            if isinstance(event, Description):
                asked = Generate(prompt="", sampling=event.sampling, chosen=frozenset())
                event = replace(event, sampling=preset.applied(asked).sampling)
            if isinstance(event, Started | Embedding | Description) and not is_alias:
                event = replace(event, model=preset.name)
            emit(event)

        return emit if is_alias and preset.changes_nothing else as_called


def same_or_better(directory: Directory, request: Request, model: str) -> tuple[str, bool]:
    """A model that turns out to be made for something else does not get the request."""
    entries = (a.models[model] for a in directory.present.values() if model in a.models)
    if (wanted := made_for(request)) and any(e.purpose not in (None, wanted) for e in entries):
        preset, loose = directory.name(request.model, wanted)
        return preset.model, loose
    return model, True
