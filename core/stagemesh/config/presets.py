"""A preset as the operator describes it: by flags or a `[[presets]]` table, over a Modelfile."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.config.modelfile import read_modelfile
from stagemesh.config.settings import SETTINGS, ModelSettings
from stagemesh.config.spelling import match, suggest
from stagemesh.config.values import convert
from stagemesh.errors import RequestError, UsageError
from stagemesh.presets import Preset, look_up


class Described(Struct, frozen=True, kw_only=True):
    name: str
    model: str = ""
    file: str = ""
    system: str = ""
    lora: str | tuple[str, ...] = ()
    sampling: dict[str, Any] = {}

    def preset(self, folder: Path) -> tuple[Preset, list[str]]:
        """Its `model` is a REF. The sentences name what cannot be honoured."""
        filed, notes = Preset(name="", model=""), list[str]()
        if self.file:
            filed, notes = read_modelfile(folder / Path(self.file).expanduser())
        model = convert(SETTINGS["model"], self.model, "model", folder) if self.model else ""
        if not (model := model or filed.model):
            raise UsageError(
                f"{self.name} names no model. Give it one, or a Modelfile with a FROM line."
            )
        adapters = convert(SETTINGS["lora"], self.lora, "lora", folder)
        own = Preset(name=self.name, model=model, system=self.system, adapters=adapters)
        try:
            own, unused = own.tuned(self.sampling)
            return replace(own.over(filed), model=model).checked(), notes + unused
        except RequestError as error:
            raise UsageError(str(error)) from None


def from_tables(tables: object, folder: Path) -> tuple[list[Preset], list[str]]:
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        raise UsageError("presets must be written as [[presets]] tables, each with a name.")
    presets, notes = list[Preset](), list[str]()
    for index, table in enumerate(tables):
        try:
            preset, unused = _described(table).preset(folder)
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"presets[{index}]: {error}") from None
        presets.append(preset)
        notes += (f"presets[{index}]: {sentence}" for sentence in unused)
    return presets, notes


def _described(table: Mapping[str, object]) -> Described:
    keys = Described.__struct_fields__
    for key in (key for key in table if key not in keys):
        raise UsageError(f"{key[:100]} is not a known key. {suggest(key[:100], keys)}")
    return msgspec.convert(table, Described)


def flattened(presets: Iterable[Preset], models: Sequence[ModelSettings]) -> tuple[Preset, ...]:
    """One may start from a model's alias, or from a preset before it."""
    aliases = [Preset(name=name, model=each.model) for each in models for name in each.alias]
    done: list[Preset] = []
    for preset in presets:
        if match(preset.name, (each.name for each in (*aliases, *done))):
            raise UsageError(f"Two presets or aliases are named {preset.name}. Rename one.")
        base = look_up(preset.model, (*aliases, *done))
        done.append(preset.over(base) if base else preset)
    return tuple(done)
