"""Reads one value, as a user writes it."""

import ipaddress
import math
import os
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from stagemesh.config.options import Setting
from stagemesh.errors import UsageError
from stagemesh.requests import Adapter

MAX_FILE_CHARACTERS = 1 << 20
MAX_ADAPTER_SCALE = 100

_UNITS = "BKMGT"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19}"
_TERM = f"({_NUMBER})({'|'.join(_SECONDS)})"
_SCALED = re.compile(rf"(.+): ?([+-]?(?:{_NUMBER})(?:[eE][+-]?[0-9]+)?)$")
_SWITCH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def parse_size(text: str) -> int:
    """Bytes, from `8G`, `1.5 GiB` or `512mb`. Units are powers of 1024, as in systemd."""
    found = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,19})?) ?(?:([KMGT])I?)?B?", text.upper())
    size = int(Fraction(found[1]) * 1024 ** _UNITS.index(found[2] or "B")) if found else -1
    if not 0 <= size < 1 << 63:
        raise ValueError("a size such as 512M or 8G")
    return size


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `500ms` or `1h30m`. `never`, or a time below zero, is for ever."""
    text = text.lower().replace(" ", "")
    if text in ("never", "inf"):
        return math.inf
    if not re.fullmatch(f"[+-]?(?:{_NUMBER}|(?:{_TERM}){{1,7}})", text):
        raise ValueError("a time such as 90s, 30m or 1h30m, or never")
    terms = re.findall(_TERM, text) or [(text.lstrip("+-"), "s")]
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in terms)
    return math.inf if seconds and text.startswith("-") else seconds


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f} {_UNITS[power]}iB" if power else f"{size:.0f} B"


def parse_ip(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise ValueError("an IP address of this machine") from None


def parse_endpoint(text: str) -> str:
    found = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", text)
    if not found or not 0 < int(found[1]) < 1 << 16:
        raise ValueError("HOST:PORT, such as 192.168.1.20:9338 or [fd00::2]:9338")
    return text


def parse_origin(text: str) -> str:
    """The form in which a browser sends it."""
    if text == "*":
        return text
    if not re.fullmatch(r"[A-Za-z][\w+.-]*://[^/?#\s]+/?", text):
        raise ValueError("a page's scheme and host, such as http://localhost:3000")
    url = urlsplit(text.lower())
    usual_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(usual_port)}"


def parse_adapter(text: str, folder: Path = Path()) -> Adapter:
    """From `REF` or `REF:SCALE`. A relative path starts at `folder`."""
    found = _SCALED.fullmatch(text)
    ref, scale = (found[1], float(found[2])) if found else (text, 1.0)
    if abs(scale) > MAX_ADAPTER_SCALE:
        raise ValueError(f"FILE or FILE:SCALE, with a scale within ±{MAX_ADAPTER_SCALE}")
    return Adapter(str(_parse_path(ref, folder, must_be_local=False)), scale)


def read_text(path: Path, what: str) -> str:
    """A small file that a user wrote."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"The {what} {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text) > MAX_FILE_CHARACTERS:
        limit = format_size(MAX_FILE_CHARACTERS)
        raise UsageError(f"The {what} {path} is larger than {limit}. Is it the right file?")
    return text


def read_template(path: Path | None) -> str | None:
    """Any other file would become the prompt, and the model would read it out."""
    text = read_text(path, "chat template") if path else None
    if text is not None and not re.search(r"\{[{%]", text):
        raise UsageError(f"The chat template {path} has no Jinja in it. Is it the right file?")
    return text


def convert(setting: Setting, raw: object, origin: str, folder: Path = Path()) -> Any:
    """Check a flag's text or a file's value. Relative paths start at `folder`."""
    if setting.many:
        items = raw if isinstance(raw, list | tuple) else [raw]
        if setting.kind is Adapter:
            items = [part for item in items for part in _adapters_in(item, folder)]
        return tuple(dict.fromkeys(_convert_one(setting, item, origin, folder) for item in items))
    return _convert_one(setting, raw, origin, folder)


def _adapters_in(raw: object, folder: Path) -> Sequence[object]:
    """As in llama.cpp, commas part them. But one may be in a file's name."""
    if not isinstance(raw, str) or os.path.lexists(folder / _SCALED.sub(r"\1", raw)):
        return [raw]
    return raw.split(",")


def _convert_one(setting: Setting, raw: object, origin: str, folder: Path) -> Any:
    if not isinstance(raw, str | int | float):
        raise UsageError(f"{origin} takes a single value, such as a number or a quoted string.")
    text = str(raw) if setting.option.metavar == "STRING" else str(raw).strip()
    if not text or "\0" in text:
        raise UsageError(f"{origin} is {'not text' if text else 'empty'}. Give it a value.")
    try:
        return _parse(setting, text, folder, quoted=isinstance(raw, str))
    except ValueError as error:
        shown = repr(raw) if isinstance(raw, str) else text.lower()
        raise UsageError(f"{origin} is {shown[:200]}, but must be {error}.") from error


def _parse(setting: Setting, text: str, folder: Path, *, quoted: bool) -> Any:
    kind, option = setting.kind, setting.option
    if kind in (str, Path, Adapter) and not quoted:
        raise ValueError("a quoted string")
    if option.parse:
        return option.parse(text)
    if kind is Adapter:
        return parse_adapter(text, folder)
    if kind is bool:
        if text.lower() not in _SWITCH:
            raise ValueError("true or false")
        return _SWITCH[text.lower()]
    if get_origin(kind) is Literal:
        if text.lower() not in get_args(kind):
            raise ValueError(f"one of {', '.join(get_args(kind))}")
        return text.lower()
    if kind in (int, float):
        return _parse_number(setting, text)
    if kind is Path or option.metavar == "REF":
        return _parse_path(text, folder, must_be_local=kind is Path)
    return text


def _parse_number(setting: Setting, text: str) -> float:
    low, high = setting.option.low, setting.option.high
    noun = "a whole number" if setting.kind is int else "a number"
    expected = ValueError(f"{noun}, {setting.bounds}")
    try:
        number: float = setting.kind(text)
    except ValueError:
        raise expected from None
    if not (low or 0) <= number <= (high or 2**31 - 1):
        raise expected
    return number


def _parse_path(text: str, folder: Path, *, must_be_local: bool) -> Path | str:
    try:
        path = folder / Path(text).expanduser()
        if must_be_local:
            return path.absolute()
        return str(path.absolute()) if text.startswith((".", "~")) or path.exists() else text
    except (RuntimeError, OSError) as error:
        raise ValueError(f"a usable path ({error})") from error
