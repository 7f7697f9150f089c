"""The three places where settings are given. Each value remembers where it came from."""

import re
import tomllib
from collections.abc import Container, Iterator, Mapping
from difflib import get_close_matches
from enum import IntEnum
from pathlib import Path
from typing import Any

import structlog
from msgspec import Struct

from stagemesh.config.options import Setting, variable
from stagemesh.config.presets import from_tables
from stagemesh.config.settings import MODEL_SETTINGS, NODE_SETTINGS, SETTINGS, SPECULATIVE_SETTINGS
from stagemesh.config.values import convert, read_text
from stagemesh.errors import UsageError
from stagemesh.presets import Preset

CONFIG_VERSION = 1

_SERVICE_LINK = re.compile("(tcp|udp|sctp)://")
_NODE_KEYS = {key: setting for setting in NODE_SETTINGS.values() for key in setting.keys}
_MODEL_KEYS = {
    key: setting
    for setting in (MODEL_SETTINGS | SPECULATIVE_SETTINGS).values()
    for key in setting.keys
}
_DEFAULT_KEYS = {key: setting for key, setting in _MODEL_KEYS.items() if setting.name != "model"}
_VARIABLES = {
    variable(flag): (setting, flag in setting.negative_flags)
    for setting in SETTINGS.values()
    for flag in setting.flags + setting.negative_flags
}


class Rank(IntEnum):
    """A higher one beats a lower."""

    FILE = 0
    MODEL_TABLE = 1
    ENVIRONMENT = 2
    FLAG = 3


class Given(Struct, frozen=True):
    value: Any
    origin: str
    """As the user wrote it: `--ctx-size`, `MESH_CTX_SIZE` or `models[0].model_fit.ctx_size`."""
    rank: Rank = Rank.FLAG


Layer = dict[str, Given]


def values_of(layer: Layer, among: Container[str]) -> dict[str, Any]:
    return {name: given.value for name, given in layer.items() if name in among}


class ConfigFile(Struct, frozen=True):
    common: Layer = {}
    """The node's keys and `[defaults]`."""
    models: list[Layer] = []
    plugins: dict[str, dict[str, Any]] = {}
    presets: list[Preset] = []
    notes: list[str] = []
    """What its presets ask for in vain."""


def from_flags(flags: Mapping[str, object]) -> Layer:
    """`flags` holds what was typed, by the setting's name."""
    return {
        name: _given(SETTINGS[name], raw, SETTINGS[name].flags[0], Rank.FLAG)
        for name, raw in flags.items()
        if raw is not None
    }


def from_environment(environ: Mapping[str, str], flags: Mapping[str, object]) -> Layer:
    """Every spelling of a flag has a variable. An empty one is unset, and a list has commas.

    `flags` are a command's own. A variable is not read at all if its flag was typed.
    """
    layer: Layer = {}
    for name, text in sorted(environ.items()):
        if name in _VARIABLES and text.strip():
            setting, negative = _VARIABLES[name]
            if flags.get(setting.name) is not None:
                continue
            if setting.kind is int and _SERVICE_LINK.match(text):
                if setting.name not in flags:
                    continue
                raise UsageError(
                    f"{name} is {text[:200]!r}, which Kubernetes or Docker sets for a service of "
                    f"that name. Pass {setting.flags[0]}, or set enableServiceLinks: false."
                )
            raw = text.split(",") if setting.many or setting.name == "model" else text
            given = _given(setting, raw, name, Rank.ENVIRONMENT)
            _put(layer, setting, Given(not given.value, name, given.rank) if negative else given)
    return layer


def warn_of_misspelt_variables(environ: Mapping[str, str]) -> None:
    """Other programs share the prefix, so an unknown variable cannot be refused."""
    known = [*_VARIABLES, "MESH_CONFIG", "MESH_API_KEY", "MESH_URL"]
    for name in sorted(environ.keys() - known):
        if name.startswith("MESH_") and (near := get_close_matches(name, known, 1, cutoff=0.85)):
            structlog.get_logger().warning(f"{name} is not a setting. Did you mean {near[0]}?")


def from_file(path: Path) -> ConfigFile:
    text = read_text(path, "config file")
    try:
        return _read_document(tomllib.loads(text), path.absolute().parent)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _read_document(document: dict[str, Any], folder: Path) -> ConfigFile:
    version = document.pop("version", CONFIG_VERSION)
    if type(version) is not int or version != CONFIG_VERSION:
        newer = type(version) is int and version > CONFIG_VERSION
        raise UsageError(
            f"version is {version!r}, but this stagemesh reads version {CONFIG_VERSION}. "
            + ("Upgrade stagemesh." if newer else f"Write version = {CONFIG_VERSION}.")
        )
    defaults = _table(document.pop("defaults", {}), "defaults")
    plugins = _table(document.pop("plugins", {}), "plugins")
    presets = from_tables(document.pop("presets", []), folder)
    entries = document.pop("models", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError('models must be written as [[models]] tables, each with model = "REF".')

    common = _read_table(document, "", _NODE_KEYS, folder)
    common |= _read_table(defaults, "defaults.", _DEFAULT_KEYS, folder)
    models = []
    for index, entry in enumerate(entries):
        models.append(
            _read_table(entry, f"models[{index}].", _MODEL_KEYS, folder, Rank.MODEL_TABLE)
        )
        if "model" not in models[-1]:
            raise UsageError(f'models[{index}] names no model. Add model = "REF".')
    tables = {name: _table(table, f"plugins.{name}") for name, table in plugins.items()}
    return ConfigFile(common, models, tables, *presets)


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a table. Write [{name}], with its keys below.")
    return value


def _read_table(
    table: Mapping[str, Any],
    prefix: str,
    known: Mapping[str, Setting],
    folder: Path,
    rank: Rank = Rank.FILE,
) -> Layer:
    def flatten(inner: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any]]:
        for name, value in inner.items():
            key = path + name
            is_section = any(other.startswith(f"{key}.") for other in known)
            if key not in known and isinstance(value, dict) and (value or is_section):
                yield from flatten(value, f"{key}.")
            else:
                yield key, value

    layer: Layer = {}
    for key, raw in flatten(table, ""):
        if key not in known:
            raise UsageError(f"{prefix}{key} is not a known key. {_nearest_key(prefix, key)}")
        _put(
            layer,
            known[key],
            Given(convert(known[key], raw, prefix + key, folder), prefix + key, rank),
        )
    return layer


def _nearest_key(prefix: str, key: str) -> str:
    """A key is as often in the wrong table as misspelt, so its last word counts most."""
    paths = {
        name: f"{name} at the top of the file" if prefix or "." in key else name
        for name in _NODE_KEYS
    }
    paths |= {name: name for name in ("version", "defaults", "models", "presets", "plugins")}
    paths |= {name: (prefix or "defaults.") + name for name in _DEFAULT_KEYS}
    paths["model"] = "model in a [[models]] table"
    words = {name.removesuffix(".enabled").rpartition(".")[2]: path for name, path in paths.items()}
    key = key.lower().replace("-", "_")[:100]
    for wanted, among, cutoff in ((key.rpartition(".")[2], words, 0.75), (key, paths, 0)):
        if nearest := get_close_matches(wanted, among, 1, cutoff):
            break
    return f"Did you mean {among[nearest[0]]}?"


def _given(setting: Setting, raw: object, origin: str, rank: Rank) -> Given:
    if setting.name == "model" and isinstance(raw, list | tuple):
        return Given(tuple(convert(setting, ref, origin) for ref in raw), origin, rank)
    return Given(convert(setting, raw, origin), origin, rank)


def _put(layer: Layer, setting: Setting, given: Given) -> None:
    earlier = layer.setdefault(setting.name, given)
    if earlier.value != given.value:
        raise UsageError(
            f"{earlier.origin} and {given.origin} are one setting, but differ. Keep one."
        )
