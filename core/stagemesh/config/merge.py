"""Merges flags, environment and file, in that order of precedence, into a node's settings."""

import socket
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import platformdirs
from msgspec.structs import replace

from stagemesh.config import strategy
from stagemesh.config.installed import Plugins
from stagemesh.config.presets import flattened
from stagemesh.config.settings import (
    MODEL_SETTINGS,
    NODE_SETTINGS,
    SPECULATIVE_SETTINGS,
    ModelSettings,
    NodeSettings,
    Speculative,
)
from stagemesh.config.sources import ConfigFile, Layer, values_of
from stagemesh.config.values import read_text
from stagemesh.errors import UsageError

_FOLDERS: dict[str, tuple[str, Callable[[str], Path]]] = {
    "state_dir": ("STATE_DIRECTORY", platformdirs.user_state_path),
    "cache_dir": ("CACHE_DIRECTORY", platformdirs.user_cache_path),
}


def merge(
    file: ConfigFile, overrides: Layer, plugins: Plugins, environ: Mapping[str, str]
) -> NodeSettings:
    """`overrides` is the environment's layer, with the flags' over it."""
    layer = file.common | overrides
    node = values_of(layer, NODE_SETTINGS)
    node.setdefault("name", socket.gethostname())
    for name in _FOLDERS.keys() - node.keys():
        node[name] = _usual_folder(name, environ)
    node["join"] = _token(layer)
    _check_listing(layer)

    def model(ref: str, table: Layer) -> ModelSettings:
        merged = file.common | table | overrides
        values = values_of(merged, MODEL_SETTINGS)
        if lock := merged.get("split_topology_lock"):
            if values.get("split") is False and merged["split"].rank >= lock.rank:
                raise UsageError(
                    f"{lock.origin} splits the model, but {merged['split'].origin} is off."
                )
            values["split"] = True
        values["model"] = ref
        return ModelSettings(**values, strategy=strategy.resolve(merged, plugins))

    refs = [table["model"].value for table in file.models]
    tables = dict(zip(refs, file.models, strict=True))
    if "model" in overrides:
        refs = overrides["model"].value
    for ref, count in Counter(refs).items():
        if count > 1:
            raise UsageError(f"The model {ref} is listed {count} times. List it once.")
    if (own := layer.get("alias") or layer.get("lora")) and len(refs) != 1:
        raise UsageError(
            f"{own.origin} is for one model, but {len(refs)} are listed. Give it with one "
            "--model, in a [[models]] table, or to `mesh load`."
        )
    models = tuple(model(ref, tables.get(ref, {})) for ref in refs)
    return NodeSettings(
        **node,
        speculative=Speculative(**values_of(layer, SPECULATIVE_SETTINGS)),
        models=models,
        presets=flattened(file.presets, models),
        defaults=replace(model("", {}), alias=(), lora=()),
        plugins=file.plugins,
    )


def _usual_folder(name: str, environ: Mapping[str, str]) -> Path:
    variable, for_user = _FOLDERS[name]
    # systemd joins a unit's directories with colons.
    if folder := environ.get(variable, "").partition(":")[0]:
        return Path(folder)
    try:
        if (path := for_user("stagemesh")).is_absolute():
            return path
    except RuntimeError:
        pass
    raise UsageError(
        f"This user has no home folder. Set {NODE_SETTINGS[name].flags[0]} or ${variable}."
    )


def _check_listing(layer: Layer) -> None:
    given = {name: each.origin for name, each in layer.items() if each.value}
    for name, origin in given.items():
        needed = "public" if name == "listing" else name.startswith("publish_") and "publish"
        if needed and needed not in given:
            raise UsageError(f"{origin} has no effect without --{needed} RELAY.")
        if "public" in given and name in ("join", "join_file", "peer", "auto", "publish"):
            raise UsageError(
                f"{given['public']} joins a stranger's mesh, but {origin} is for your own. "
                "Keep one."
            )


def _token(layer: Layer) -> str | None:
    typed, filed = layer.get("join"), layer.get("join_file")
    if typed and filed and typed.rank == filed.rank:
        raise UsageError(f"{typed.origin} and {filed.origin} both give a token. Keep one.")
    if not filed or (typed and typed.rank > filed.rank):
        return typed.value if typed else None
    lines = read_text(filed.value, "join file").splitlines()
    if token := "".join(line.strip() for line in lines if not line.lstrip().startswith("#")):
        return token
    raise UsageError(f"The join file {filed.value} holds no token. `mesh invite` prints one.")
