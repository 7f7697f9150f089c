"""Gives a command the flags of the settings that it uses."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import rich.console
import structlog
from cyclopts import Group, Parameter
from cyclopts.help import ColumnSpec, DefaultFormatter, DescriptionRenderer, HelpEntry
from rich.padding import Padding
from rich.text import Text

from stagemesh.config import sources
from stagemesh.config.loading import FIELDS
from stagemesh.config.merge import merge
from stagemesh.config.options import Setting, Topic
from stagemesh.config.settings import SETTINGS, SPECULATIVE_SETTINGS, NodeSettings
from stagemesh.config.values import convert
from stagemesh.requests import Adapter
from stagemesh.runtime.logs import configure_logs
from stagemesh.runtime.plugins import Plugins, load_plugins

Result = TypeVar("Result")


def _stacked(entry: HelpEntry) -> rich.console.Group:
    """A flag with its help below it. Side by side, a long flag would be broken in mid-word."""
    flags = Text(" ".join([*entry.all_options, entry.metavar or ""]), "cyan")
    return rich.console.Group(flags, Padding(DescriptionRenderer()(entry), (0, 0, 0, 4)))


_FORMATTERS = {Topic.SPECULATION: DefaultFormatter(column_specs=(ColumnSpec(_stacked),))}
_GROUPS = {
    topic: Group(topic.value, sort_key=order, help_formatter=_FORMATTERS.get(topic))
    for order, topic in enumerate(Topic)
}
_CONFIG = Annotated[
    Path | None,
    Parameter(
        help="A TOML file of settings.",
        metavar="FILE",
        env_var="MESH_CONFIG",
        group=_GROUPS[Topic.NODE],
    ),
]


def configure(flags: Mapping[str, object], config: Path | None) -> tuple[NodeSettings, Plugins]:
    """Read every source of settings, start logging as they say, and load the plugins."""
    file = sources.from_file(config) if config else sources.ConfigFile()
    overrides = sources.from_environment(os.environ, flags) | sources.from_flags(flags)
    given = sources.values_of(file.common | overrides, SETTINGS)
    configure_logs(*(given.get(n, SETTINGS[n].default) for n in ("log_format", "log_level")))
    sources.warn_of_misspelt_variables(os.environ)
    plugins = load_plugins(file.plugins)
    settings = merge(file, overrides, plugins, os.environ)
    for sentence in (*plugins.skipped, *file.notes):
        structlog.get_logger().warning(sentence)
    return settings, plugins


def configured(*names: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Add these settings' flags, and `--config`, to `command(settings, plugins, ...)`.

    The name `speculative` stands for every `--speculative-KEY`.
    """
    parameters = flags_for(*names)

    def decorate(command: Callable[..., Result]) -> Callable[..., Result]:
        def bind(*arguments: Any, config: Path | None = None, **keywords: Any) -> Any:
            flags = {name: keywords.pop(name, None) for name in parameters if name != "config"}
            return command(*configure(flags, config), *arguments, **keywords)

        async def bind_and_await(*arguments: Any, **keywords: Any) -> Any:
            return await bind(*arguments, **keywords)

        wrapper = bind_and_await if inspect.iscoroutinefunction(command) else bind
        return with_flags(wrapper, command, 2, parameters)

    return decorate


def flags_for(*names: str) -> dict[str, Any]:
    expanded = (SPECULATIVE_SETTINGS if name == "speculative" else [name] for name in names)
    parameters = {name: _annotation(SETTINGS[name]) for group in expanded for name in group}
    return parameters | {"config": _CONFIG}


def with_model_flags(
    command: Callable[..., Result], among: Iterable[str] = FIELDS
) -> Callable[..., Result]:
    """Add a model's flags to `command(fields, ...)`, which gets those typed, for a node to read."""
    settings = {name: FIELDS[name] for name in among}

    def bind(*arguments: Any, **keywords: Any) -> Result:
        fields = {}
        for name, setting in settings.items():
            if (raw := keywords.pop(name, None)) is not None:
                value = convert(setting, raw, setting.flags[0], Path.cwd())
                is_path = setting.kind is Path or setting.option.metavar == "REF"
                fields[name] = str(value) if is_path and not setting.many else raw
                if setting.kind is Adapter:
                    fields[name] = list(map(str, value))
        return command(fields, *arguments, **keywords)

    return with_flags(bind, command, 1, {n: _annotation(each) for n, each in settings.items()})


def with_flags(
    wrapper: Any, command: Callable[..., Result], given: int, flags: Mapping[str, Any]
) -> Callable[..., Result]:
    """Make `wrapper` look like `command`, with these flags in place of its first parameters."""
    own = list(inspect.signature(command).parameters.values())[given:]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in flags.items()
    ]
    functools.update_wrapper(wrapper, command)
    del wrapper.__wrapped__
    wrapper.__signature__ = inspect.Signature(own + added)
    wrapper.__annotations__ = {each.name: each.annotation for each in own + added}
    return wrapper  # type: ignore[no-any-return]


def describe(setting: Setting) -> str:
    """The sentences that `--help` and the manual give for a setting."""
    choices = ", ".join(f"`{choice}`" for choice in get_args(setting.kind))
    bounded = setting.option.high is not None and setting.option.metavar != "PORT"
    sentences = [
        setting.option.help,
        choices and f"One of {choices}.",
        bounded and f"{setting.bounds.capitalize()}.",
        setting.many and "Repeatable.",
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str) and sentence)


def _annotation(setting: Setting) -> Any:
    # Values stay text here, so that flags, variables and keys are all checked by one reader.
    many = setting.many or setting.name == "model"
    kind = bool if setting.kind is bool else list[str] if many else str
    parameter = Parameter(
        name=setting.flags,
        negative=setting.negative_flags,
        help=describe(setting),
        metavar=setting.option.metavar or None,
        show_default=setting.shown_default or False,
        group=_GROUPS[setting.option.topic],
        json_list=False,
        allow_leading_hyphen=setting.name == "join",
    )
    return Annotated[kind | None, parameter]


def whole_ref(ref: str) -> str:
    """A path that exists is made absolute, and so wins over a stored model's id."""
    return str(convert(SETTINGS["model"], ref, "REF"))
