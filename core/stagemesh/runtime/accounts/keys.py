"""Keys with names. Their digests are facts in the mesh's roster, so every owner has them."""

import hashlib
import secrets
import unicodedata
from collections.abc import Mapping
from typing import Protocol

import anyio
import msgspec
import structlog
from msgspec import Struct

from stagemesh.callers import Caller, Limits, Role
from stagemesh.config.spelling import match, suggest
from stagemesh.errors import RequestError
from stagemesh.runtime.peers.roster import Fact, Roster

KEY = "key"
LOCK = "key requirement"
"""Outlasts the keys, so that revoking the last one does not open the API to everybody."""
VERSION = 1
PREFIX = "sk-mesh-"
MAX_KEYS = 1000
MAX_NAME_CHARACTERS = 64
RESERVED = ("anonymous", "operator")

log = structlog.get_logger()


class KeyRecord(Struct, frozen=True, kw_only=True):
    version: int
    name: str
    sha256: bytes
    """A key has 192 random bits, so its digest needs no salt and no stretching."""
    admin: bool
    limits: Limits


class KeyStatus(Struct, frozen=True, kw_only=True):
    name: str
    admin: bool
    limits: Limits
    created: float
    """Unix seconds."""
    void: bool
    """The node that made it has been removed, and may have kept it. So it admits nobody."""


class Member(Protocol):
    @property
    def role(self) -> Role: ...

    @property
    def roster(self) -> Roster: ...


class Facts(Member, Protocol):
    async def publish(self, kind: str, subject: str, body: bytes) -> None: ...

    async def withdraw(self, kind: str, subject: str) -> None: ...


def known(member: Member, kind: str = KEY) -> Mapping[str, Fact]:
    """Only an owner takes them, or another's mesh could send a client a key to its own API."""
    return member.roster.facts(kind) if member.role is Role.OWNER else {}


class Keyring:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._changing = anyio.Lock()
        self._roster: Roster | None = None
        self._records: dict[str, KeyRecord | None] = {}
        """By id, all that this process has seen. None for one that it cannot read."""
        self._keys: dict[str, KeyStatus] = {}
        """By id, those that have not been revoked."""
        self._callers: dict[bytes, Caller] = {}
        """By digest, those that admit."""

    @property
    def has_keys(self) -> bool:
        return bool(known(self._facts))

    @property
    def had_keys(self) -> bool:
        return bool(known(self._facts, LOCK))

    def find(self, key: bytes) -> Caller | None:
        self._read()
        return self._callers.get(hashlib.sha256(key).digest())

    def check(self, caller: Caller) -> None:
        """For a request under way. It passes any caller that did not come by a named key."""
        self._read()
        if caller.id in self._records and ((key := self._keys.get(caller.id)) is None or key.void):
            raise RequestError("The API key has been revoked.", status=401, code="invalid_api_key")

    def listed(self) -> list[KeyStatus]:
        self._read()
        return sorted(self._keys.values(), key=lambda each: (each.name.casefold(), each.created))

    async def add(self, name: str, admin: bool, limits: Limits) -> str:
        """Returns the key, which nothing keeps. It replaces a void one of that name."""
        name = _checked(name)
        if admin and limits != Limits():
            message = "An admin key can make itself another, so it takes no limits."
            raise RequestError(message, param="admin")
        async with self._changing:
            same = self._named(name)
            if taken := [key.name for key in same.values() if not key.void]:
                message = f"There is a key named {taken[0]!r}. Revoke it, or choose another name."
                raise RequestError(message, status=409, code="key_exists", param="name")
            if len(self._keys) - len(same) >= MAX_KEYS:
                message = f"The mesh has its limit of {MAX_KEYS:,} keys. Revoke one first."
                raise RequestError(message, code="limit_exceeded")
            key = PREFIX + secrets.token_hex(24)
            digest = hashlib.sha256(key.encode()).digest()
            record = KeyRecord(
                version=VERSION, name=name, sha256=digest, admin=admin, limits=limits
            )
            await self._facts.publish(KEY, secrets.token_hex(8), msgspec.json.encode(record))
            for subject in same:
                await self._facts.withdraw(KEY, subject)
        log.info("key added", key=name, admin=admin)
        return key

    async def revoke(self, name: str) -> None:
        """Two owners that could not hear each other may each have made a key of that name."""
        async with self._changing:
            if not (subjects := self._named(unicodedata.normalize("NFC", name))):
                advice = suggest(name, [key.name for key in self._keys.values()])
                message = f"There is no key named {name!r}. {advice}"
                raise RequestError(message, status=404, code="key_not_found", param="name")
            if not self.had_keys:
                await self._facts.publish(LOCK, "", msgspec.json.encode({"version": VERSION}))
            for subject in subjects:
                await self._facts.withdraw(KEY, subject)
        log.info("key revoked", key=name)

    def _named(self, name: str) -> dict[str, KeyStatus]:
        self._read()
        return {subject: key for subject, key in self._keys.items() if match(name, [key.name])}

    def _read(self) -> None:
        if (roster := self._facts.roster) is self._roster:
            return
        self._roster, self._keys, self._callers = roster, {}, {}
        for subject, fact in known(self._facts).items():
            if subject not in self._records:
                self._records[subject] = _decoded(fact)
            if not (record := self._records[subject]):
                continue
            name, admin, limits = record.name, record.admin, record.limits
            self._keys[subject] = KeyStatus(
                name=name, admin=admin, limits=limits, created=fact.at, void=fact.orphaned
            )
            if not fact.orphaned:
                self._callers[record.sha256] = Caller(
                    id=subject, name=name, account=name, operator=admin, limits=limits
                )


def _decoded(fact: Fact) -> KeyRecord | None:
    """A newer release's key may have limits that this one would not apply, so it admits nobody."""
    try:
        record = msgspec.json.decode(fact.body, type=KeyRecord)
        problem = "" if record.version <= VERSION else f"it has version {record.version}"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = str(error)
    if not problem:
        return record
    log.warning("a key does not work at this node: upgrade it", reason=problem)
    return None


def _checked(name: str) -> str:
    """The names of key files' keys and of client nodes have a slash."""
    name = unicodedata.normalize("NFC", name)
    if not 1 <= len(name) <= MAX_NAME_CHARACTERS:
        problem = f"must have from 1 to {MAX_NAME_CHARACTERS} characters"
    elif "/" in name or not name.isprintable() or name != name.strip() or not name.strip("."):
        problem = "must be printable, with no slash, no space at either end, and more than dots"
    elif match(name, RESERVED):
        problem = f"cannot be {name!r}, which `mesh usage` gives to those who have no key"
    else:
        return name
    raise RequestError(f"A key's name {problem}.", param="name")
