"""What the benchmarks share: a model store that is kept, a mesh of even stages, and tables."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import anyio
import httpx
import msgspec
import platformdirs

from stagemesh import Model
from stagemesh.cli.remote import connect
from stagemesh.cli.trial.node import LocalNode
from stagemesh.placement.lock import Lock, LockedStage
from stagemesh.runtime.plugins import load_plugins
from stagemesh.runtime.weights.store import ModelStore

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORE = platformdirs.user_cache_path("stagemesh-benchmarks")

Row = Sequence[object]


def resolve(ref: str, store: Path = STORE) -> Model:
    backend = load_plugins().backend_for(ref)
    return anyio.run(backend.resolve, ref, ModelStore(store), lambda *_: None)


def smol(size: str) -> Path:
    extents = resolve(f"HuggingFaceTB/SmolLM2-{size}-Instruct").extents
    return next(Path(each.path) for each in extents.values() if each.path.endswith(".gguf"))


def print_table(rows: Iterable[Row]) -> None:
    """In Markdown, each row as it comes. The first is the header."""
    for number, row in enumerate(rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if number == 0:
            print("|---" * len(row) + "|")
    print()


def write_even_lock(folder: Path, ref: str, names: Sequence[str], store: Path = STORE) -> Path:
    manifest = resolve(ref, store).manifest
    cuts = [manifest.cuts[len(manifest.cuts) * n // len(names)] for n in range(1, len(names))]
    ranges = zip(names, pairwise([0, *cuts, manifest.layers]), strict=True)
    lock = Lock(version=1, model=ref, stages=tuple(LockedStage(n, *ends) for n, ends in ranges))
    (path := folder / "lock.json").write_bytes(msgspec.json.encode(lock))
    return path


@contextmanager
def mesh(ref: str, stages: int, *flags: object) -> Iterator[tuple[httpx.Client, list[LocalNode]]]:
    """The flags are the head's, which is the first node. Each worker has one thread."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        head, *workers = nodes = [LocalNode(f"n{n}", Path(folder, str(n))) for n in range(stages)]
        head.cache_dir = STORE
        if workers:
            lock = write_even_lock(Path(folder), ref, [node.name for node in nodes])
            flags += ("--split-topology-lock", lock)
        head.serve_within(stack, "--model", ref, *flags)
        for worker in workers:
            worker.serve_within(stack, "--threads", 1, token=head.token())
        head.wait("/readyz")
        yield stack.enter_context(connect(head.url)), nodes
