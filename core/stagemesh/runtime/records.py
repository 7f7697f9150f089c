"""The state folder's files: JSON with a version, for the folder's owner alone. All of it blocks."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec
from msgspec import Struct

from stagemesh.errors import UsageError
from stagemesh.runtime.writing import writing


class Versioned(Struct, frozen=True, kw_only=True):
    """A kind of record states the newest version that it reads as this field's default."""

    version: int = 1


R = TypeVar("R", bound=Versioned)


def read(path: Path, kind: type[R], advice: str) -> R | None:
    """None if there is no such file. `advice` is what to do if it is damaged."""
    (newest,) = (each.default for each in msgspec.structs.fields(kind) if each.name == "version")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=Versioned).version) > newest:
            raise UsageError(
                f"{path} has version {version}, but this stagemesh reads version {newest}. "
                "Upgrade stagemesh, or use another --state-dir."
            )
        return msgspec.json.decode(text, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read: {error.strerror}. Run this as the user who runs the node."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is damaged: {error}. {advice}") from None


def write(path: Path, record: Versioned) -> None:
    """Replace `path` whole or not at all."""
    try:
        # Under a name that nobody can foresee, since root must follow no link of that owner's.
        with TemporaryDirectory(dir=path.parent) as own, writing(path, Path(own)) as (_, file):
            file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
            if os.geteuid() == 0:  # a command under `sudo` must not lock the service out
                os.fchown(file.fileno(), path.parent.stat().st_uid, -1)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error.strerror}. Check the folder's owner and free space."
        ) from None
