"""A model's settings as `mesh load` and its route give them: flags' names, with underscores."""

from collections.abc import Mapping

from msgspec.structs import asdict, replace

from stagemesh.config import strategy
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import (
    MODEL_SETTINGS,
    SPECULATIVE_SETTINGS,
    ModelSettings,
    NodeSettings,
)
from stagemesh.config.sources import Given, Rank, from_flags, values_of
from stagemesh.config.spelling import suggest
from stagemesh.errors import UsageError

FIELDS = {
    setting.flags[0].removeprefix("--").replace("-", "_"): setting
    for setting in (MODEL_SETTINGS | SPECULATIVE_SETTINGS).values()
    if setting.name != "model"
}


def settings_for(
    ref: str, fields: Mapping[str, object], node: NodeSettings, plugins: Plugins
) -> ModelSettings:
    """What is not given is as the node's own defaults have it."""
    if (name := next((name for name in fields if name not in FIELDS), None)) is not None:
        raise UsageError(f"{name[:100]} is not a model's setting. {suggest(name, FIELDS)}")
    layer = from_flags({FIELDS[name].name: raw for name, raw in fields.items()})
    own = values_of(layer, MODEL_SETTINGS)
    if layer.keys() & SPECULATIVE_SETTINGS.keys():
        inherited = {
            name: Given(value, f"the node's speculative.{name}", Rank.FILE)
            for name, value in asdict(node.speculative).items()
            if value != SPECULATIVE_SETTINGS[name].default
        }
        own["strategy"] = strategy.resolve(inherited | layer, plugins)
    return replace(node.defaults, model=ref, **own)
