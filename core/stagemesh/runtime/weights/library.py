"""The models of which this node has blobs, where those lie, and whether they can be trusted.

All of it blocks, but for `know` and `blobs_of`.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import structlog
from msgspec.structs import replace

from stagemesh.backend import Blob, Extent, Manifest, Model, Progress, StandIn
from stagemesh.errors import UsageError
from stagemesh.runtime.peers.adverts import Identity
from stagemesh.runtime.weights import naming
from stagemesh.runtime.weights.hashing import CHECKING, digests
from stagemesh.runtime.weights.records import Learnt, Record
from stagemesh.runtime.weights.slices import Slice
from stagemesh.runtime.weights.source import Source
from stagemesh.runtime.weights.stamps import Seal, stamp
from stagemesh.runtime.weights.store import ModelStore

log = structlog.get_logger()


class Weights:
    """One model's weights, wherever in the mesh its blobs are."""

    def __init__(self, model: str, manifest: Manifest, stand_in: StandIn | None = None) -> None:
        self.model = model
        self.identity = Identity(stand_in=stand_in)
        self.take(manifest)

    def take(self, manifest: Manifest) -> None:
        whole, own = manifest.sha256, manifest.sha256_without(manifest.ATTACHED)
        self.manifest = manifest
        self.identity = (
            Identity(own, self.identity.stand_in) if isinstance(own, str) else Identity(None, own)
        )
        self.sha256 = whole if isinstance(whole, str) else None
        """None until they are hashed. Only this node can use them until then."""


class Library:
    def __init__(self, store: ModelStore) -> None:
        self.store = store
        self.known: dict[tuple[str, str], Weights] = {}
        """By hash and by id, since neither determines the other."""
        self._in_use: Counter[str] = Counter()
        """The hashes of the blobs of stages that are loading or running. They are not evicted."""
        self._sources: list[Source] = []
        """The newest first."""
        self._slices = defaultdict[str | StandIn, dict[str, Blob]](dict)
        """By their manifest's hash and their own. Some may have been evicted."""
        self._adapters = defaultdict[str | StandIn, dict[str, Blob]](dict)
        """Likewise, the blobs of the adapters that a model has had since this node started."""
        self._changing, self._checking = threading.Lock(), threading.Lock()
        held = store.peer_hashes()
        for learnt in store.learnt:
            # The blobs that every stage needs may be shared with another model.
            if learnt.ref or any(b.layers and b.sha256 in held for b in learnt.blobs):
                self.know(learnt.id, learnt.manifest)
                self._slices[learnt.manifest.sha256] |= {b.sha256: b for b in learnt.slices}
            else:
                store.learnt.remove(learnt.key)
        store.sweep_slice_hashes()

    @contextmanager
    def using(self, blobs: Sequence[Blob]) -> Iterator[None]:
        hashes = Counter(blob.sha256 for blob in blobs)
        with self._changing:
            self._in_use += hashes
        try:
            with self.pinned(blobs) if self._holding(blobs) else self.store.lending():
                yield
        finally:
            with self._changing:
                self._in_use -= hashes
            for blob in (blob for blob in blobs if not self._holding([blob])):
                self.store.seals.use(Path(blob.sha256))

    @contextmanager
    def pinned(self, blobs: Sequence[Blob]) -> Iterator[None]:
        """Until the block ends, they stay within reach if their files are replaced or deleted."""
        with ExitStack() as stack:
            for source in self._holding(blobs):
                stack.enter_context(source.pinned())
            yield

    def make_room(self, missing: Sequence[Blob], beside: Sequence[Blob], reserve: int) -> None:
        with self._changing:
            keep = {*self._in_use, *(blob.sha256 for blob in beside)}
            self.store.make_room(missing, keep, reserve)

    def discard(self, hashes: Collection[str]) -> None:
        """Those of these peers' blobs that no stage is using."""
        with self._changing:
            self.store.discard_peers({*hashes} - self._in_use.keys())

    def know(self, model_id: str, manifest: Manifest) -> Weights:
        if manifest.adapters:
            added = {b.name: b for b in manifest.blobs if b.name.startswith(manifest.ADAPTERS)}
            name = manifest.sha256
            self._adapters[name] = self._adapters[name] | {b.sha256: b for b in added.values()}
            manifest = replace(
                manifest, blobs=tuple(b for b in manifest.blobs if b.name not in added)
            )
        weights = Weights(model_id, manifest)
        return (
            self.known.setdefault((key, model_id), weights) if (key := weights.sha256) else weights
        )

    def learn(self, weights: Weights, coming: Sequence[Blob]) -> None:
        """Record whose these blobs are, so that they are offered as that model's."""
        manifest = weights.manifest
        new = (Blob(b.name, b.sha256, b.size, b.layers) for b in coming if isinstance(b, Slice))
        with self._changing:
            earlier = self._slices[manifest.sha256].values()
            kept = (b for b in earlier if b.sha256 in self._in_use or self.store.locate(b))
            self._slices[manifest.sha256] = slices = {b.sha256: b for b in (*kept, *new)}
            self.store.learnt.put(Learnt(weights.model, manifest, slices=(*slices.values(),)))

    def blobs_of(self, manifest: Manifest) -> tuple[Blob, ...]:
        """With the slices of them that have come here, and its adapters'."""
        name = manifest.sha256
        return (*manifest.blobs, *self._slices[name].values(), *self._adapters[name].values())

    def add(self, model_id: str, record: Record) -> Weights:
        """A model that was resolved here, and so is whole."""
        self.add_source(record)
        self.know(model_id, manifest := record.model.manifest)
        return Weights(model_id, manifest, record.stand_in)

    def add_source(self, record: Record) -> None:
        """Its files may have replaced others."""
        manifest = record.model.manifest
        same = [source for source in self._sources if source.record.model.manifest == manifest]
        for path, then in (item for source in same for item in source.damaged.items()):
            if record.stamps.get(path, False) == then:
                raise UsageError(f"{path} is damaged: its hashes have changed. Replace it.")
        if not any(source.record == record and source.whole for source in same):
            source, gone = Source(record), [each for each in self._sources if not each.extents()]
            with self._changing:
                self._sources = [source, *(each for each in self._sources if each not in gone)]

    def hash(self, weights: Weights, progress: Progress) -> bool:
        """So that peers can have them. False if their files have changed or gone."""
        for source in [] if weights.sha256 else self._holding(weights.manifest.blobs[-1:]):
            with source.hashing:
                if source.record.model.manifest.hashed or source.hash(progress):
                    manifest = naming.remember(source.record, self.store).model.manifest
                    self.know(weights.model, manifest)
                    weights.take(manifest)
                    break
        return bool(weights.sha256)

    def located(self, blobs: Sequence[Blob]) -> dict[str, Extent]:
        """Those that are on this node, by hash. `check` them before computing with them."""
        found = self.in_sources(blobs)
        rest = (blob for blob in blobs if blob.sha256 not in found)
        return found | {b.sha256: extent for b in rest if (extent := self.store.locate(b))}

    def in_sources(self, blobs: Sequence[Blob]) -> dict[str, Extent]:
        """Those that lie in the files of a model that was resolved here."""
        found: dict[str, Extent] = {}
        for source in reversed(self._holding(blobs)):
            found |= source.extents()
        return {blob.sha256: found[blob.sha256] for blob in blobs if blob.sha256 in found}

    def missing(self, blobs: Sequence[Blob]) -> list[Blob]:
        found = self.located(blobs)
        return list({blob.sha256: blob for blob in blobs if blob.sha256 not in found}.values())

    def model(self, manifest: Manifest, layers: range) -> Model:
        return Model(manifest, self.located(manifest.needed(layers)))

    def doubt(self, blobs: Sequence[Blob]) -> None:
        """Have them checked, whatever their stamps say: at the next `check`."""
        for source in self._holding(blobs):
            source.doubted.update(source.files)
        for path in self._kept(blobs).values():
            self.store.seals.doubt(path)

    def distrust(self, blobs: Sequence[Blob]) -> None:
        """Before they are loaded again: a write may have had its time set back."""
        for source in self._holding(blobs):
            source.give_up_touched()

    def check(self, blobs: Sequence[Blob], progress: Progress) -> None:
        """Hash those that may have changed. A bad one is missing afterwards."""
        if not any(source.suspect for source in self._holding(blobs)) and not self._unsealed(blobs):
            return
        with self._checking:
            for source in self._holding(blobs):
                self._check_source(source, progress)
            unsealed = self._unsealed(blobs)
            stamps = [stamp(path) for path in unsealed.values()]
            parts = [(blob, Extent(str(path))) for blob, path in unsealed.items()]
            found = digests(parts, CHECKING, progress)
            for (blob, path), before in zip(unsealed.items(), stamps, strict=True):
                if found[blob.sha256] == blob.sha256:
                    self.store.seals.put(path, Seal(blob.sha256, before))
                else:
                    about = log.bind(blob=blob.name, path=str(path))
                    about.warning("a stored blob is damaged, and will be fetched again")
                    self.store.discard(path)

    def _check_source(self, source: Source, progress: Progress) -> None:
        store = self.store
        if not source.record.model.manifest.hashed:  # but the store knows its own files' hashes
            for path in filter(store.owns, sorted(source.doubted)):
                store.seals.doubt(Path(path))
                if not store.intact(Path(path)):
                    source.give_up(path)
        for path in source.check(progress):
            if store.owns(path):
                store.discard_damaged(Path(path))
            else:
                log.warning("weights have changed on disk", path=path)

    def _holding(self, blobs: Sequence[Blob]) -> list[Source]:
        return [source for source in self._sources if any(blob in source for blob in blobs)]

    def _kept(self, blobs: Sequence[Blob]) -> dict[Blob, Path]:
        """Those that are read from the store's copies of peers' blobs."""
        own = self.in_sources(blobs)
        rest = {blob.sha256: blob for blob in blobs if blob.sha256 not in own}.values()
        return {blob: Path(extent.path) for blob in rest if (extent := self.store.locate(blob))}

    def _unsealed(self, blobs: Sequence[Blob]) -> dict[Blob, Path]:
        return {
            b: path for b, path in self._kept(blobs).items() if not self.store.seals.holds(path)
        }
