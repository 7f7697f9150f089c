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
from stagemesh.config.sources import Given, Rank
from stagemesh.config.spelling import suggest
from stagemesh.config.values import convert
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
    layer = {}
    for name, raw in fields.items():
        if not (setting := FIELDS.get(name)):
            raise UsageError(f"{name[:100]} is not a model's setting. {suggest(name, FIELDS)}")
        if raw is not None:
            layer[setting.name] = Given(convert(setting, raw, setting.flags[0]), setting.flags[0])
    own = {name: given.value for name, given in layer.items() if name in MODEL_SETTINGS}
    if layer.keys() & SPECULATIVE_SETTINGS.keys():
        inherited = {
            name: Given(value, f"the node's speculative.{name}", Rank.FILE)
            for name, value in asdict(node.speculative).items()
            if value != SPECULATIVE_SETTINGS[name].default
        }
        own["strategy"] = strategy.resolve(inherited | layer, plugins)
    return replace(node.defaults, model=ref, **own)
