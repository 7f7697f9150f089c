"""All that a program may rely on, as data. Run it on a release to write that one's surface.json."""

import inspect
import json
import typing

import msgspec
from starlette.routing import BaseRoute

import stagemesh
import stagemesh.testing
from stagemesh.cli.main import application
from stagemesh.config.settings import SETTINGS
from stagemesh.hooks import Hooks
from stagemesh.runtime.http.routes import own_routes
from stagemesh.runtime.plugins import load_plugins

stagemesh.frontend.BaseRoute = BaseRoute  # a struct's signature needs its annotations


def parameters(function):
    """Each one's name, whether it can be given by position, and whether it must be given."""
    return [
        [each.name, each.kind is not each.KEYWORD_ONLY, each.default is each.empty]
        for each in inspect.signature(function).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def of_class(name, kind):
    protocol = typing.Protocol in kind.__bases__
    yield name, "protocol" if protocol else "class"
    if issubclass(kind, msgspec.Struct) or (inspect.isfunction(kind.__init__) and not protocol):
        yield f"{name}()", parameters(kind)
    for base in kind.__mro__[1:]:
        if base.__name__ in stagemesh.__all__:
            yield f"{name} is a {base.__name__}", "base"
    for member, value in vars(kind).items():
        if not member.startswith("_"):
            yield f"{name}.{member}", parameters(value) if inspect.isfunction(value) else "value"


def of_commands(app, words):
    for name in app:
        if not name.startswith("-"):
            command = application([*words[1:], name])
            for word in [*words[1:], name]:
                command = command[word]
            yield " ".join([*words, name]), "command"
            yield from of_commands(command, [*words, name])
            for argument in (
                command.assemble_argument_collection() if command.default_command else ()
            ):
                for flag in (flag for flag in argument.names if flag.startswith("-")):
                    yield " ".join([*words, name, flag]), "flag"


def surface():
    found = dict(of_class("Hooks", Hooks)) | dict(of_commands(application([]), ["mesh"]))
    for module in (stagemesh, stagemesh.testing):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                found |= of_class(name, value)
            else:
                found[name] = parameters(value) if inspect.isfunction(value) else "value"
    found |= {f"key {key}": "setting" for setting in SETTINGS.values() for key in setting.keys}
    for frontend in (own_routes(None), *load_plugins().frontends):
        # What lies under /console/ is for the console's own page.
        for route in (r for r in frontend.routes(None) if not r.path.startswith("/console/")):
            for method in getattr(route, "methods", None) or ["ANY"]:
                found[f"{method} {route.path}"] = "route"
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(surface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
