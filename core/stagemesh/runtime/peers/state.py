"""What a node remembers across restarts.

`node.json` and `models.json` are written only by the node, which holds the folder's lock. The
secret has its own file, `mesh.json`, because `mesh invite --rotate` replaces it at any time.
"""

import fcntl
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TypeVar

import msgspec
import structlog
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Meta, Struct

from stagemesh.errors import UsageError
from stagemesh.placement.plans import Seat
from stagemesh.runtime.peers.token import MeshSecret, Token
from stagemesh.runtime.writing import writing

VERSION = 1
NODE_FILE = "node.json"
MESH_FILE = "mesh.json"
MODELS_FILE = "models.json"
TOKEN_ADDRESSES = 8
KEPT_LAYOUTS = 32
READ_SECONDS = 0.1

log = structlog.get_logger()


class Versioned(Struct, frozen=True, kw_only=True):
    version: int = VERSION


class NodeRecord(Versioned, frozen=True, kw_only=True):
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]
    ports: dict[str, Annotated[int, Meta(ge=0, le=65535)]] = {}
    """By transport, in order of preference."""
    addresses: tuple[str, ...] = ()
    members: dict[str, tuple[str, ...]] = {}
    """The addresses of each node that it has met, the most recent first."""
    invited: bool = False
    """It has been started with a token, and so does not serve the default model."""
    layouts: dict[str, tuple[Seat, ...]] = {}
    """For the models that it last headed in a split."""


class MeshRecord(Versioned, frozen=True, kw_only=True):
    mesh: MeshSecret


class Order(Struct, frozen=True):
    """A `mesh load` that has not been undone."""

    id: str
    model: str
    settings: dict[str, Any] = {}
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
        self._mesh = mesh or MeshSecret.new()
        self._reader: Executor | None = None
        self._writer: Executor | None = None
        self._reading: Future[None] | None = None

    @property
    def id(self) -> str:
        return node_id(self.node.key)

    @property
    def mesh(self) -> MeshSecret:
        """`mesh invite --rotate` changes it in the folder, so it is read again for next time."""
        self._refresh(0)
        return self._mesh

    def secret(self) -> bytes:
        """For a new link. A rotation holds from the very next, unless the disk has stalled."""
        self._refresh(READ_SECONDS)
        return self._mesh.secret

    @contextmanager
    def in_the_background(self) -> Iterator[None]:
        """Until the block ends, threads read and write the folder, and no caller waits for them."""
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            self._reader, self._writer = (reader, writer) if self.folder else (None, None)
            try:
                yield
            finally:
                self._reader = self._writer = None

    def adopt(self, mesh: MeshSecret) -> None:
        self._mesh = mesh
        self._save(MESH_FILE, MeshRecord(mesh=mesh))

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
            _write(self.folder / name, record)

    def _refresh(self, patience: float) -> None:
        if not self._reader:
            self._read_mesh()
        elif not self._reading or self._reading.done():  # or else the last read has stalled
            self._reading = self._reader.submit(self._read_mesh)
            wait([self._reading], patience)

    def _read_mesh(self) -> None:
        with suppress(UsageError):  # a running node outlives the loss of its folder
            stored = _read(self.folder / MESH_FILE, MeshRecord).mesh if self.folder else self._mesh
            if stored.id == self._mesh.id and stored > self._mesh:
                self._mesh = stored

    def token(self, transports: tuple[str, ...] = ()) -> str:
        """Names other members too, so that it still works when this node has gone."""
        transports = transports or tuple(self.node.ports)
        known = dict.fromkeys(chain(self.node.addresses, *self.node.members.values()))
        addresses = tuple(each for each in known if each.partition("://")[0] in transports)
        return Token(self.mesh, transports, addresses[:TOKEN_ADDRESSES]).encode()


def node_id(key: bytes) -> str:
    return Ed25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw().hex()


def read_state(folder: Path) -> State:
    """The state of a node that has run in `folder`, and may be running now."""
    node = _read(folder / NODE_FILE, NodeRecord)
    state = State(node.key, _read(folder / MESH_FILE, MeshRecord).mesh)
    state.node, state.folder = node, folder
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
        if not (folder / MESH_FILE).exists():
            _write(folder / MESH_FILE, MeshRecord(mesh=MeshSecret.new()))
        if not (folder / NODE_FILE).exists():
            _write(folder / NODE_FILE, State().node)
        state = read_state(folder)
        if (folder / MODELS_FILE).exists():
            state.orders = _read(folder / MODELS_FILE, ModelsRecord).models
        yield state


def _read(path: Path, kind: type[R]) -> R:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=Versioned).version) > VERSION:
            raise UsageError(
                f"{path} has version {version}, but this stagemesh reads version {VERSION}. "
                "Upgrade stagemesh, or use another --state-dir."
            )
        return msgspec.json.decode(text, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(
            f"No node has run with the state folder {path.parent}. Start `mesh serve` first, name "
            "its --state-dir, or use `mesh invite --new` for a mesh that does not run yet."
        ) from None
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read: {error.strerror}. Run this as the user who runs the node."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{path} is damaged: {error}. Restore it, or delete it and "
            + ("load the models again." if kind is ModelsRecord else "join the mesh again.")
        ) from None


def _write_or_warn(path: Path, record: Versioned) -> None:
    try:
        _write(path, record)
    except UsageError as error:
        log.warning("a change will be lost at a restart", reason=str(error))


def _write(path: Path, record: Versioned) -> None:
    """Replace `path` whole or not at all, readable by the folder's owner alone."""
    try:
        # Under a name that nobody can foresee, since root must follow no link of that owner's.
        with TemporaryDirectory(dir=path.parent) as own, writing(path, Path(own)) as (_, file):
            file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
            if os.geteuid() == 0:  # `sudo mesh invite --rotate` must not lock the service out
                os.fchown(file.fileno(), path.parent.stat().st_uid, -1)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error.strerror}. Check the folder's owner and free space."
        ) from None
