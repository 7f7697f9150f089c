"""Prints keys.json: the config file's keys and their types, for the NixOS module's options."""

import json
import re
from collections.abc import Iterable
from typing import Any, get_args

from stagemesh.config.options import Setting
from stagemesh.config.settings import MODEL_SETTINGS, NODE_SETTINGS, SPECULATIVE_SETTINGS


def type_of(setting: Setting) -> list[str]:
    if choices := get_args(setting.kind):
        one = ["enum", *choices]
    elif setting.option.metavar == "SIZE":
        one = ["size"]
    elif setting.option.metavar == "TIME":
        one = ["str"]
    else:
        one = [{bool: "bool", int: "int", float: "number"}.get(setting.kind, "str")]
    return ["list", *one] if setting.many else one


def tree(settings: Iterable[Setting]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for setting in settings:
        *tables, name = setting.keys[0].split(".")
        table = root
        for each in tables:
            table = table.setdefault(each, {})
        table[name] = type_of(setting)
    return root


keys = {
    "node": tree(NODE_SETTINGS.values()),
    "model": tree((MODEL_SETTINGS | SPECULATIVE_SETTINGS).values()),
}
print(re.sub(r"\[[^]]+]", lambda row: json.dumps(json.loads(row[0])), json.dumps(keys, indent=2)))
