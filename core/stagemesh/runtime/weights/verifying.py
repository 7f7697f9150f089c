"""Reads all that the store knows a hash for. It marks what is damaged, and deletes nothing."""

from pathlib import Path

from msgspec import Struct

from stagemesh.backend import Blob, Extent, Progress
from stagemesh.runtime.weights.hashing import digests
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import Seal, stamp
from stagemesh.runtime.weights.store import ModelStore


class Damage(Struct, frozen=True):
    path: str
    model: str
    """Empty if the store cannot tell."""
    problem: str
    stored: bool
    """The file is the store's own, so it is fetched again when it is next needed."""


class Verdict(Struct):
    checked_bytes: int = 0
    damaged: list[Damage] = []
    missing: list[str] = []
    """Models' files that have been moved or deleted."""
    first_hashed: list[str] = []
    """Models that had no hashes to be checked against, and have them now."""


def verify(store: ModelStore, progress: Progress) -> Verdict:
    verdict, records, sealed = Verdict(), list(store.records), dict(store.sealed())
    owners = {blob.sha256: each.id for each in store.learnt for blob in each.blobs}
    owners |= {path.name: record.id for record in records for path in paths_of(record.model)}

    stamps = {path: now for path in sealed if (now := stamp(path))}
    parts = [(Blob("", str(path), now.size, ()), Extent(str(path))) for path, now in stamps.items()]
    found = digests(parts, "Checking the store", progress)
    for path, before in stamps.items():
        sound = found[str(path)] == sealed[path]
        store.seals.put(path, Seal(sealed[path], before if sound else None))
        verdict.checked_bytes += before.size
        if not sound:
            problem = "its SHA-256 is wrong"
            verdict.damaged.append(Damage(str(path), owners.get(path.name, ""), problem, True))

    for record in records:
        verdict.missing += [str(path) for path in paths_of(record.model) if not path.exists()]
        others = [str(p) for p in paths_of(record.model) if p not in sealed and p.exists()]
        if record.model.manifest.hashed:
            _by_blobs(record, others, store, verdict, progress)
        elif changed := [path for path in record.changed() if path in others]:
            problem = "it has changed since it was last used, and had not been hashed"
            verdict.damaged += [Damage(path, record.id, problem, False) for path in changed]
        elif others and not record.changed():
            store.records.put(record.hashed(progress))
            verdict.first_hashed.append(record.id)
    return verdict


def _by_blobs(
    record: Record, paths: list[str], store: ModelStore, verdict: Verdict, progress: Progress
) -> None:
    placed = ((blob, record.model.extents[blob.sha256]) for blob in record.model.manifest.blobs)
    parts = [(blob, extent) for blob, extent in placed if extent.path in paths]
    found = digests(parts, f"Checking {record.id}", progress)
    verdict.checked_bytes += sum(blob.size for blob, _ in parts)
    for path in paths:
        if bad := [b.name for b, e in parts if e.path == path and found[b.sha256] != b.sha256]:
            more = f" and of {len(bad) - 1} more" if bad[1:] else ""
            problem = f"the SHA-256 of {bad[0]}{more} is wrong"
            verdict.damaged.append(Damage(path, record.id, problem, store.owns(path)))
            if store.owns(path):
                store.seals.put(Path(path), Seal("unknown", None))
