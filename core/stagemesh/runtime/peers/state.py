"""What a node remembers across restarts.

Only the node writes there, and it holds the folder's lock. But `mesh invite --rotate` leaves a
record for it in `handed.json` at any time.
"""

import fcntl
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import structlog
from msgspec import Meta, Struct, field

from stagemesh.callers import Role
from stagemesh.errors import LinkError, UsageError
from stagemesh.placement.plans import Seat
from stagemesh.runtime import records
from stagemesh.runtime.peers.grants import (
    Bundle,
    Entry,
    Grant,
    Invitation,
    Joined,
    Key,
    Record,
    Removal,
    Statement,
    grant_id,
)
from stagemesh.runtime.peers.merging import merged
from stagemesh.runtime.peers.roster import Roster
from stagemesh.runtime.peers.token import Charter, MeshSecret, Ticket
from stagemesh.runtime.records import Versioned
from stagemesh.signatures import public_key

NODE_FILE = "node.json"
ROSTER_FILE = "roster.json"
HANDED_FILE = "handed.json"
SECRET_FILE = "mesh.json"
"""Where releases before grants kept the secret that all members shared."""
MODELS_FILE = "models.json"
KEPT_LAYOUTS = 32

log = structlog.get_logger()


class NodeRecord(Versioned, frozen=True, kw_only=True):
    key: Key
    ports: dict[str, Annotated[int, Meta(ge=0, le=65535)]] = field(default_factory=dict)
    """By transport, in order of preference."""
    addresses: tuple[str, ...] = ()
    members: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The addresses of each node that it has met, the most recent first."""
    invited: bool = False
    """It has been started with a token, and so does not serve the default model."""
    shut_out: bool = False
    """The last member that it heard from would not have its grant."""
    layouts: dict[str, tuple[Seat, ...]] = field(default_factory=dict)
    """For the models that it last headed in a split."""


class RosterRecord(Versioned, frozen=True, kw_only=True):
    mesh: Charter
    grant: Grant
    known: Bundle


class HandedRecord(Versioned, frozen=True, kw_only=True):
    records: tuple[Record, ...] = ()


class SecretRecord(Versioned, frozen=True, kw_only=True):
    mesh: MeshSecret


class Order(Struct, frozen=True):
    """A `mesh load` that has not been undone."""

    id: str
    model: str
    settings: dict[str, Any] = field(default_factory=dict)
    located: bool = False
    """False for one of version 0.1, whose `model` may be a relative path."""


class ModelsRecord(Versioned, frozen=True, kw_only=True):
    models: tuple[Order, ...] = ()


R = TypeVar("R", bound=Versioned)


class State:
    """`State()` lives in memory alone, for simulations. `open_state` gives one that lasts."""

    def __init__(self, key: bytes | None = None, mesh: MeshSecret | None = None) -> None:
        self.node = NodeRecord(key=key or secrets.token_bytes(32))
        self.folder: Path | None = None
        self.orders: tuple[Order, ...] = ()
        self.clock: Callable[[], float] = time.time
        """For the dates of invitations and records."""
        self.former: bytes | None = None
        """The secret by which members that have not been upgraded know each other."""
        self.on_trial = False
        """It has just taken a token, and no member has admitted it with that yet."""
        self._writer: Executor | None = None
        self._written: Roster | None = None
        self.take(mesh.ticket() if mesh else MeshSecret.new().ticket(), afresh=True)

    @property
    def id(self) -> str:
        return node_id(self.node.key)

    @property
    def role(self) -> Role:
        return self.grant.role

    def secret(self) -> bytes:
        return self.mesh.door

    def take(self, ticket: Ticket, afresh: bool) -> None:
        """Give this node a grant by that invitation. Nothing is saved."""
        self.mesh: Charter = ticket.mesh
        self.grant: Grant = ticket.grant(self.node.key)
        known = Roster(Invitation.founding(self.mesh.root)) if afresh else self.roster
        self.roster: Roster = merged(known, Bundle(), 0, vouched=False, wanted=[self.grant])

    def signed(self, says: Joined | Removal | Statement) -> Record:
        return Record.signed(self.node.key, Entry(self.grant.id, float(self.clock()), says))

    @contextmanager
    def in_the_background(self) -> Iterator[None]:
        """Until the block ends, a thread writes to the folder, and no caller waits for it."""
        with ThreadPoolExecutor(1) as writer:
            self._writer = writer if self.folder else None
            try:
                yield
            finally:
                self._writer = None

    def keep_roster(self) -> Future[None] | None:
        """The write, if it goes on in the background. Either may raise `UsageError`."""
        if self._writer:
            return self._writer.submit(self._write_roster)
        self._write_roster()
        return None

    def _write_roster(self) -> None:
        if self.folder and (roster := self.roster) is not self._written:
            known = Bundle(tuple(roster.grants.values()), tuple(roster.records.values()))
            record = RosterRecord(mesh=self.mesh, grant=self.grant, known=known)
            records.write(self.folder / ROSTER_FILE, record)
            self._written = roster

    def handed(self) -> Bundle:
        """What commands have signed for this node. It blocks."""
        if not self.folder or not (self.folder / HANDED_FILE).exists():
            return Bundle()
        return Bundle(records=_read(self.folder / HANDED_FILE, HandedRecord).records)

    def hand(self, record: Record) -> None:
        """For a command, whether or not the node is running."""
        assert self.folder
        records.write(
            self.folder / HANDED_FILE, HandedRecord(records=(*self.handed().records, record))
        )
        self.roster = self.roster.plus(records=[record])

    def remember(self, **fields: Any) -> None:
        """Change fields of `node`. A full disk is no reason for a running node to stop."""
        node = msgspec.structs.replace(self.node, **fields)
        changed, self.node = node != self.node, node
        try:
            if changed:
                self._save(NODE_FILE, node)
        except UsageError as error:
            log.warning("state not saved", reason=str(error))

    def keep_layout(self, model: str, layout: tuple[Seat, ...]) -> None:
        layouts = {model: layout} | self.node.layouts | {model: layout}
        self.remember(layouts=dict(islice(layouts.items(), KEPT_LAYOUTS)))

    def keep_orders(self) -> None:
        """It blocks, since the operator is told only of what will outlast a crash."""
        if self.folder:
            _write_or_warn(self.folder / MODELS_FILE, ModelsRecord(models=self.orders))

    def _save(self, name: str, record: Versioned) -> None:
        if self.folder and self._writer:
            self._writer.submit(_write_or_warn, self.folder / name, record)
        elif self.folder:
            records.write(self.folder / name, record)


def node_id(key: bytes) -> str:
    return public_key(key).hex()


def read_state(folder: Path, founding: bool = False) -> State:
    """The state of a node that has run in `folder`, and may be running now.

    If it is `founding` and has no mesh yet, it gets one of its own.
    """
    node = _read(folder / NODE_FILE, NodeRecord)
    shared = (folder / SECRET_FILE).exists()
    secret = _read(folder / SECRET_FILE, SecretRecord).mesh if shared else None
    state = State(node.key, secret)
    state.node, state.folder, founded = node, folder, state.mesh
    stored = (folder / ROSTER_FILE).exists() or not (shared or founding)
    record = _read(folder / ROSTER_FILE, RosterRecord) if stored else None
    try:
        if record and record.grant.node == public_key(node.key):  # or the key has been replaced
            state.mesh, state.grant, known = record.mesh, record.grant, record.known
            state.roster = Roster(Invitation.founding(state.mesh.root), known.grants, known.records)
        elif secret:
            # They are owners too, though they may be away until after someone has been removed.
            met = [bytes.fromhex(member) for member in node.members]
            joins = (Joined(grant_id(state.roster.founding, each), each, "") for each in met)
            state.roster = state.roster.plus(records=map(state.signed, joins))
        state.roster = merged(state.roster, state.handed(), state.clock(), vouched=True)
    except (ValueError, LinkError) as error:
        raise UsageError(
            f"The state folder {folder} is damaged: {error}. Restore it, or empty it and join "
            "the mesh again."
        ) from None
    state.former = secret.secret if secret and founded == state.mesh else None
    return state


@contextmanager
def open_state(folder: Path) -> Iterator[State]:
    """Own `folder` until the block ends. A new one gets a node key and a mesh of its own."""
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"The state folder {folder} is in use by another node. "
                "Stop that one, or give this one its own --state-dir."
            ) from None
        except OSError as error:
            raise UsageError(
                f"The state folder {folder} cannot be used: {error.strerror}. "
                "Name another with --state-dir."
            ) from None
        if not (folder / NODE_FILE).exists():
            records.write(folder / NODE_FILE, State().node)
        state = read_state(folder, founding=True)
        state.keep_roster()
        if (folder / MODELS_FILE).exists():
            state.orders = _read(folder / MODELS_FILE, ModelsRecord).models
        yield state


def _read(path: Path, kind: type[R]) -> R:
    again = "load the models again." if kind is ModelsRecord else "join the mesh again."
    if record := records.read(path, kind, f"Restore it, or delete it and {again}"):
        return record
    raise UsageError(
        f"No node has run with the state folder {path.parent}. Start `mesh serve` first, name "
        "its --state-dir, or use `mesh invite --new` for a mesh that does not run yet."
    )


def _write_or_warn(path: Path, record: Versioned) -> None:
    try:
        records.write(path, record)
    except UsageError as error:
        log.warning("a change will be lost at a restart", reason=str(error))
