"""Machines that are only described, in a file for `mesh plan --machines`."""

import math
import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from msgspec.structs import replace

from stagemesh.backend import Device
from stagemesh.config.values import parse_size
from stagemesh.placement.costs import ASSUMED_RATE, Candidate
from stagemesh.placement.offload import Gpus, lendable

VERSION = 1
MOST_MACHINES, MOST_CARDS = 64, 16
EFFICIENCY = 0.7
"""The share of its memory's rated speed at which a device is taken to read weights."""

_TOP = ("version", "rtt_ms", "mbit", "machines")
_MACHINE = ("name", "ram", "ram_gb_s", "vram", "vram_gb_s", "disk_gb_s", "shared_memory", "wifi")


def parse_machines(text: str) -> tuple[Candidate, ...]:
    """The first is the head. Raises `ValueError`, which names the key at fault."""
    top = _table(_document(text), _TOP, "")
    version = top.get("version", VERSION)
    if type(version) is not int:
        raise ValueError(f"version is {version!r}, but must be written as version = {VERSION}")
    if version != VERSION:
        raise ValueError(f"version is {version}, but this stagemesh reads version {VERSION}")
    tables = top.get("machines")
    if not isinstance(tables, list) or not 0 < len(tables) <= MOST_MACHINES:
        raise ValueError(f"it needs from 1 to {MOST_MACHINES} [[machines]] tables")
    rtt = _number(top, "rtt_ms", "", default=0.5, least=0) / 1000
    rtts = dict.fromkeys(map(str, range(len(tables))), rtt)
    nodes = tuple(_machine(table, index, rtts) for index, table in enumerate(tables))
    names = [node.name.casefold() for node in nodes]
    for index, name in enumerate(names):
        if names.index(name) != index:
            raise ValueError(f"machines[{index}].name is {nodes[index].name!r}, as another's is")
    rate, ids = _number(top, "mbit", "", default=ASSUMED_RATE / 125e3) * 125e3, frozenset(rtts)
    # Of a link that is not described at all, nothing shows that a stage could be shared across it.
    rates = dict.fromkeys(ids, rate) if top.keys() & {"rtt_ms", "mbit"} else {}
    return tuple(replace(node, rates=rates, wirables=ids) for node in nodes)


def _document(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line is shown with escapes, since its fault may be a character that looks like none.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1].strip(" ")[:100]
        cause = f"it is not valid TOML: {error}" + f", in {line!r}" * bool(line)
        if re.match(r"\w+\s*=\s*(True|TRUE|False|FALSE)\b", line):
            cause += ". Write true and false in lower case"
        raise ValueError(cause) from None


def _machine(given: object, index: int, rtts: Mapping[str, float]) -> Candidate:
    at = f"machines[{index}]."
    table = _table(given, _MACHINE, at)
    name, shared = table.get("name"), table.get("shared_memory", False)
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f'{at}name must be a quoted name, such as "desk"')
    for key in ("shared_memory", "wifi"):
        if not isinstance(table.get(key, False), bool):
            raise ValueError(f"{at}{key} must be true or false")
    ram, ram_speed = _size(table.get("ram"), f"{at}ram"), _number(table, "ram_gb_s", at)
    listed = table.get("vram", table["ram"] if shared else [])
    listed = listed if isinstance(listed, list) else [listed]
    cards = [size for each in listed if (size := _size(each, f"{at}vram"))]
    if len(cards) > MOST_CARDS:
        raise ValueError(f"{at}vram lists more than {MOST_CARDS} cards")
    if shared and sum(cards) > ram:
        raise ValueError(f"{at}vram is more than its ram, though shared_memory makes it a part")
    if "vram_gb_s" in table and "vram" not in table and not shared:
        raise ValueError(f"{at}vram_gb_s is given, but not its vram")
    speed = _number(table, "vram_gb_s", at, default=None if cards and not shared else ram_speed)
    return Candidate(
        id=str(index),
        name=name.strip(),
        ram=lendable(ram),
        gpus=Gpus(
            tuple(lendable(size, gpu=True) for size in cards), shared, overhead=Device.MOST_OVERHEAD
        ),
        speed=(speed if cards else ram_speed) * 1e9 * EFFICIENCY,
        cpu_speed=ram_speed * 1e9 * EFFICIENCY,
        disk_speed=_number(table, "disk_gb_s", at) * 1e9 if "disk_gb_s" in table else 0,
        rtts=rtts,
        wifis=frozenset(rtts if table.get("wifi") else ()),
    )


def _table(given: object, known: tuple[str, ...], at: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError("machines must be written as [[machines]] tables")
    for key in given:
        if key in _TOP and at:
            raise ValueError(f"{at}{key} belongs at the top of the file, before any [[machines]]")
        if key in _MACHINE and not at:
            raise ValueError(f"{key} belongs in a machine's table, after its [[machines]]")
        if key not in known:
            (nearest,) = get_close_matches(key.lower()[:100], known, 1, 0)
            raise ValueError(f"{at}{key[:100]} is not a known key. The nearest is {nearest}")
    return given


def _size(value: object, key: str) -> int:
    try:
        size = parse_size(value.strip() if isinstance(value, str) else "")
    except ValueError:
        size = -1
    # A bare number is bytes, which nobody means here.
    if size < 0 or (size and str(value).strip()[-1].isdigit()):
        shown = "missing" if value is None else repr(value)[:100]
        raise ValueError(f'{key} is {shown}, but must be a quoted size with a unit, such as "32G"')
    return size


def _number(
    table: Mapping[str, Any], key: str, at: str, default: float | None = None, least: float = 1e-3
) -> float:
    value = table.get(key, default)
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value < math.inf
    ):
        shown = "missing" if value is None else repr(value)[:100]
        kind = "an unquoted number" if isinstance(value, str) else "a number"
        raise ValueError(f"{at}{key} is {shown}, but must be {kind} of at least {least:g}")
    return float(value)
