"""Commands that read a store: its models and their disk, one model's sizes, and its hashes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from stagemesh.backend import Progress, StageOptions
from stagemesh.placement.costs import Sizes
from stagemesh.placement.fit import choices
from stagemesh.presets import Preset
from stagemesh.runtime import disk
from stagemesh.runtime.managing.site import Errand, Site
from stagemesh.runtime.models.assessing import CPU_WIDTH, with_projector
from stagemesh.runtime.weights import naming, resolving, verifying
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import stamp
from stagemesh.runtime.weights.store import ModelStore

Count = Annotated[int, Meta(ge=1, lt=2**31)]


class Summary(Struct, frozen=True):
    id: str
    ref: str
    architecture: str
    layers: int
    weight_bytes: int
    files: list[str]
    present: bool
    """False if one of the files has since been moved or deleted."""


class Listed(Summary, frozen=True):
    stored_bytes: int
    """Of its files, those that the store has made."""
    outside_bytes: int
    """The others, such as the user's own or another program's."""
    peer_bytes: int


class Lent(Struct, frozen=True):
    """A model of which the store has only what peers have sent."""

    id: str
    architecture: str
    layers: int
    weight_bytes: int
    peer_bytes: int


class Listing(Struct, frozen=True):
    folder: str
    """Empty for a worker's store, as seen by an owner."""
    models: list[Listed]
    from_peers: list[Lent]
    presets: list[Preset]
    disk_bytes: int
    """All that the store holds."""
    peer_bytes: int


class List(Errand, frozen=True):
    FOR_WORKERS = True

    async def run(self, site: Site, progress: Progress) -> Listing:
        return await disk.run(_listing, site, abandon=True)


def _listing(site: Site) -> Listing:
    store, models = site.store, []
    sent = {key: size_of(paths) for key, paths in from_peers(store).items()}
    for record in () if site.lent_only else store.records:
        paths = {*paths_of(record.model), *files_of(site, record.ref)}
        own = set(filter(store.owns, paths))
        models.append(
            Listed(
                **asdict(summary(record)),
                stored_bytes=size_of(own),
                outside_bytes=size_of(paths - own),
                peer_bytes=sent.pop(record.id, 0),
            )
        )
    manifests = {each.id: each.manifest for each in store.learnt if sent.get(each.id)}
    lent = [Lent(key, m.architecture, m.layers, m.size, sent[key]) for key, m in manifests.items()]
    peer_bytes = store.peer_bytes()
    if site.lent_only:
        return Listing("", [], lent, [], peer_bytes, peer_bytes)
    return Listing(str(store.folder), models, lent, [*store.presets], store.size(), peer_bytes)


class Details(Summary, frozen=True):
    manifest_sha256: str
    trained_context: int
    cuts: tuple[int, ...]
    rewind: int
    pipelined: bool
    mtp: bool
    ctx_size: int
    parallel: int
    cache_bytes: int
    memory_bytes: int


class Show(Errand, frozen=True):
    ref: str
    ctx_size: Count | None = None
    parallel: Count | None = None
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"

    async def run(self, site: Site, progress: Progress) -> Details:
        store = site.store
        named = await disk.run(naming.named, self.ref, site.plugins, store)
        record = await disk.run(_unchanged, named, store)
        async with disk.within(store.adding()):
            record = record or await resolving.resolve(named, store, progress)
            record = await disk.run_long(record.hashed, progress)
            await disk.run(naming.remember, record, store)
        manifest = record.model.manifest
        context, slots, _ = choices(manifest, self.ctx_size, self.parallel or 1)[0]
        options = StageOptions(
            context=context,
            slots=slots,
            width=min(CPU_WIDTH, context),
            cache_type_k=self.cache_type_k,
            cache_type_v=self.cache_type_v,
            drafts=True,
        )
        traits = await named.backend.assess(record.model, options)
        sizes = Sizes(manifest, with_projector(traits, manifest))
        return Details(
            **asdict(await disk.run(summary, record)),
            manifest_sha256=str(manifest.sha256),
            trained_context=manifest.context,
            cuts=manifest.cuts,
            rewind=traits.rewind,
            pipelined=traits.pipelined,
            mtp=bool(manifest.attached),
            ctx_size=context,
            parallel=slots,
            cache_bytes=sum(traits.cache_bytes),
            memory_bytes=sizes.memory(0, manifest.layers),
        )


def _unchanged(named: naming.Named, store: ModelStore) -> Record | None:
    record = store.records.get(named.id)
    fresh = record and record.ref == named.ref and record.present and not record.changed()
    return record if fresh else None


class Verify(Errand, frozen=True):
    async def run(self, site: Site, progress: Progress) -> verifying.Verdict:
        return await disk.run_long(partial(verifying.verify, site.store), progress)


def summary(record: Record) -> Summary:
    manifest, files = record.model.manifest, [*map(str, paths_of(record.model))]
    return Summary(
        record.id,
        record.ref,
        manifest.architecture,
        manifest.layers,
        manifest.size,
        files,
        record.present,
    )


def files_of(site: Site, ref: str) -> Sequence[Path]:
    return [path for backend in site.plugins.backends for path in backend.files(ref, site.store)]


def from_peers(store: ModelStore) -> dict[str, set[Path]]:
    """By model, the files that peers have sent."""
    found = defaultdict[str, set[Path]](set)
    for each in store.learnt:
        found[each.id].update(Path(e.path) for blob in each.blobs if (e := store.locate(blob)))
    return found


def size_of(paths: Iterable[Path]) -> int:
    """Links to one file count once."""
    return sum(found.size for path in {each.resolve() for each in paths} if (found := stamp(path)))
