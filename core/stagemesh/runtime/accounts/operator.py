"""Whoever can read a node's state folder is its operator, by a key that the node leaves there."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from stagemesh.callers import Caller
from stagemesh.errors import UsageError
from stagemesh.runtime import records

FILE = "operator.json"
OPERATOR = Caller(id="operator", name="operator", account="operator", operator=True)

log = structlog.get_logger()


class OperatorRecord(records.Versioned, frozen=True, kw_only=True):
    key: str
    host: str
    """With `port`, where the API listens. The key is for no other address."""
    port: int


@contextmanager
def operator_key(folder: Path, host: str, port: int) -> Iterator[str]:
    """It is new at each start, so one that reaches whoever takes the port later is worthless."""
    record = OperatorRecord(key=secrets.token_hex(32), host=host, port=port)
    try:
        records.write(folder / FILE, record)
    except UsageError as error:
        log.warning("commands will need an admin key", reason=str(error))
    try:
        yield record.key
    finally:
        with suppress(OSError):
            (folder / FILE).unlink()


def read_operator(folder: Path) -> OperatorRecord | None:
    return records.read(folder / FILE, OperatorRecord, "Restart the node.")
