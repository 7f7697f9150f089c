"""Finds the installed plugins, and asks each once for what it provides."""

from collections.abc import Iterable, Mapping
from importlib.metadata import EntryPoint, entry_points
from itertools import chain
from typing import Any, get_args

import msgspec
import pluggy
from msgspec import Struct

from stagemesh.config.installed import Installed, Plugins
from stagemesh.config.spelling import suggest
from stagemesh.errors import UsageError
from stagemesh.frontend import FrontendSpec, ServiceSpec
from stagemesh.hooks import Hooks
from stagemesh.listings import BoardSpec
from stagemesh.proposer import SourceSpec
from stagemesh.telemetry import SinkSpec
from stagemesh.transport import TransportSpec

__all__ = ["HOOKS", "Installed", "Plugins", "load_plugins"]

# Each kind's hook, and the class of what it returns. A backend is a protocol, so any class will do.
HOOKS: dict[str, tuple[str, Any]] = {
    "transport": ("stagemesh_transports", TransportSpec),
    "proposer": ("stagemesh_proposers", SourceSpec),
    "backend": ("stagemesh_backends", object),
    "sink": ("stagemesh_telemetry", SinkSpec),
    "frontend": ("stagemesh_frontends", FrontendSpec),
    "service": ("stagemesh_services", ServiceSpec),
    "board": ("stagemesh_boards", BoardSpec),
}


class _NoSettings(Struct):
    pass


def load_plugins(tables: Mapping[str, Mapping[str, Any]] | None = None) -> Plugins:
    """`tables` holds each `[plugins.NAME]`. A plugin that has one must load."""
    tables = tables or {}
    points = sorted(entry_points(group="stagemesh"), key=lambda point: point.name)
    _refuse_clashes("plugin", [(point.name, _package(point)) for point in points])
    names = [point.name for point in points]
    for name in tables.keys() - names:
        raise UsageError(f"[plugins.{name}] names no installed plugin. {suggest(name, names)}")

    installed = []
    found: dict[str, list[tuple[Any, str]]] = {kind: [] for kind in HOOKS}
    for point in points:
        try:
            settings, offered = _ask(point, tables.get(point.name, {}))
            provides = tuple(f"{kind} {spec.name}" for kind, spec in offered)
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}".rstrip(".")
            if point.name not in tables:
                installed.append(Installed(point.name, _package(point), problem=problem))
                continue
            if isinstance(error, UsageError):
                raise
            raise UsageError(
                f"[plugins.{point.name}] is set, but that plugin cannot be loaded: {problem}."
            ) from error
        installed.append(Installed(point.name, _package(point), provides, settings))
        for kind, spec in offered:
            found[kind].append((spec, f"the {point.name} plugin"))

    for kind, offers in found.items():
        _refuse_clashes(
            kind,
            [
                (name, owner)
                for spec, owner in offers
                for name in {spec.name, *(spec.aliases if isinstance(spec, SourceSpec) else ())}
            ],
        )
    specs = {kind: [spec for spec, _ in offers] for kind, offers in found.items()}
    return Plugins(
        transports={spec.name: spec for spec in specs["transport"]},
        proposers={spec.name: spec for spec in specs["proposer"]},
        backends=specs["backend"],
        sinks=specs["sink"],
        frontends=specs["frontend"],
        services=specs["service"],
        boards=specs["board"],
        installed=installed,
    )


def _ask(
    point: EntryPoint, table: Mapping[str, Any]
) -> tuple[tuple[str, ...], list[tuple[str, Any]]]:
    """One plugin's setting names, and what it offers of each kind."""
    # A manager for each plugin keeps one's settings and failures from every other.
    manager = pluggy.PluginManager("stagemesh")
    manager.add_hookspecs(Hooks)
    plugin = point.load()
    manager.register(plugin, point.name)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise TypeError(f"{point.value} has no function that is marked with @hookimpl")

    (shape,) = manager.hook.stagemesh_settings() or [_NoSettings]
    keys = shape.__struct_encode_fields__
    for key in table.keys() - keys:
        raise UsageError(f"plugins.{point.name}.{key} is not a known key. {suggest(key, keys)}")
    try:
        settings = msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        raise UsageError(f"[plugins.{point.name}] is not valid: {error}.") from error
    offered = []
    for kind, (hook, expected) in HOOKS.items():
        for spec in chain.from_iterable(getattr(manager.hook, hook)(settings=settings)):
            if not isinstance(spec, expected):
                wanted = " or ".join(each.__name__ for each in get_args(expected) or [expected])
                raise TypeError(f"{hook} gave a {type(spec).__name__}, not a {wanted}")
            offered.append((kind, spec))
    return keys, offered


def _package(point: EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version}" if point.dist else point.module


def _refuse_clashes(kind: str, claims: Iterable[tuple[str, str]]) -> None:
    owners: dict[str, str] = {}
    for name, owner in claims:
        if name in owners:
            raise UsageError(
                f"Both {owners[name]} and {owner} provide a {kind} named {name}. "
                "Uninstall one of them."
            )
        owners[name] = owner
