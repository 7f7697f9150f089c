"""A backend with no threads and no model, so that a whole mesh can run on a virtual clock."""

import hashlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from io import FileIO
from pathlib import Path
from typing import TypeVar

import anyio
from msgspec.structs import replace

from stagemesh.backend import (
    Backend,
    Blob,
    Device,
    Extent,
    Hardware,
    Machine,
    Manifest,
    Model,
    Progress,
    ProjectorNeeds,
    StageOptions,
    Store,
    Traits,
)
from stagemesh.errors import UsageError
from stagemesh.hooks import hookimpl
from stagemesh.requests import Adapter, Chat, Sampling
from stagemesh.sharing import Crew, DividedLayer, Division, Share, Slicing
from stagemesh.testing import language
from stagemesh.testing.share import UNITS, FakeShare
from stagemesh.testing.stage import FakeStage

S = TypeVar("S", bound=FakeStage)


@dataclass(eq=False)
class FakeBackend(Backend):
    """Serves the REFs `fake` and `fake:ID`, and is its own plugin. Give each node one.

    Each token depends on the weights and on every stage's cache of the whole history, so a gap, a
    stale cache or a bad rollback changes the text. `plain` gives the right text.
    """

    folder: Path
    """Where `resolve` writes weights."""
    _: KW_ONLY
    layers: int = 8
    layer_bytes: int = 1024
    context: int = 4096
    mean_length: int = 1000
    """One token in this many ends the answer."""
    rewind: int | None = None
    """None: any distance."""
    pipelined: bool = True
    drafts_only: bool = False
    activation_types: tuple[str, ...] = ("f32", "bf16", "q8")
    """Those that it accepts. Its rows are the same in each."""
    copies: bool = True
    divides: bool = False
    """Whether several nodes can compute one stage."""
    mtp: bool = False
    arithmetic: str = "fake"
    speed: float = 1e6

    frame_seconds: float = 0.008
    """With `token_seconds`, what a frame costs in the whole model. A stage takes its share."""
    token_seconds: float = 0.001
    download_seconds: float = 0.0

    crash_token: int | None = None
    """The last stage raises `StageError` on seeing it, and ever after."""
    error_token: int | None = None
    """Fails the sequence that holds it, and no other."""
    hang_token: int | None = None
    """The last stage never finishes a frame that holds it."""
    hung: bool = False
    """A call to `run` that finds this set never returns."""
    broken: bool = False
    """Stages load, but cannot run."""

    stages: list[FakeStage] = field(default_factory=list, init=False)
    """Those that are open now."""
    computed: int = field(default=0, init=False)
    """Tokens, summed over all stages."""
    resolves: int = field(default=0, init=False)
    downloads: int = field(default=0, init=False)
    """Models that it has had to write."""
    crashes: int = field(default=0, init=False)
    misuses: list[str] = field(default_factory=list, init=False)
    """Malformed frames that reached a stage, which the core should have refused."""

    name = "fake"
    version = "1"

    @hookimpl
    def stagemesh_backends(self) -> Iterable[Backend]:
        return [self]

    def identify(self, ref: str) -> str | None:
        return ref.removeprefix("fake:") if ref.partition(":")[0] == "fake" else None

    def model(self, ref: str = "fake") -> Model:
        """What `resolve` returns, at once and with no store."""
        contents = self._contents(ref)
        path = self.folder / f"{hashlib.sha256(b''.join(contents.values())).hexdigest()}.fake"
        if not path.exists():
            self.downloads += 1
            self.folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(contents.values()))
        owners = [(), (0, self.layers - 1), *((n,) for n in range(self.layers))]
        blobs, extents, offset = [], {}, 0
        for (name, data), layers in zip(contents.items(), owners, strict=True):
            blobs.append(Blob(name, hashlib.sha256(data).hexdigest(), len(data), layers))
            extents[blobs[-1].sha256] = Extent(str(path), offset)
            offset += len(data)
        manifest = Manifest(
            backend=self.name,
            architecture="fake",
            layers=self.layers,
            cuts=tuple(range(1, self.layers)),
            context=self.context,
            vocabulary=language.FakeTokenizer.size,
            attached="mtp" * self.mtp,
            blobs=tuple(blobs),
        )
        return Model(manifest, extents)

    async def resolve(self, ref: str, store: Store, progress: Progress) -> Model:
        self.resolves += 1
        await anyio.sleep(self.download_seconds)
        model = self.model(ref)
        size = model.manifest.size
        progress(f"Writing {ref}", size, size)
        return model

    async def attach_projector(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model:
        """Any REF will do."""
        data = hashlib.shake_128(ref.encode()).digest(16)
        blob = Blob(Manifest.PROJECTOR, hashlib.sha256(data).hexdigest(), len(data), (0,))
        if not (path := self.folder / f"{blob.sha256}.fake").exists():
            path.write_bytes(data)
        blobs, needs = (*model.manifest.blobs, blob), ProjectorNeeds(blob.size)
        manifest = replace(model.manifest, blobs=blobs, projector=needs)
        return Model(manifest, {**model.extents, blob.sha256: Extent(str(path))})

    async def read_adapter(self, model: Model, ref: str, store: Store, progress: Progress) -> Model:
        """Any file will do that divides evenly among the layers."""
        return _adapter(model.manifest, Path(ref))

    async def probe(self, hardware: Hardware) -> Machine:
        return Machine((Device("CPU", "fake", False, 2**30, 2**30),), self.arithmetic, self.speed)

    async def assess(self, model: Model, options: StageOptions) -> Traits:
        _read(model, range(0))
        cache_bytes = options.context * options.slots // 16
        return Traits(
            cache_bytes=(cache_bytes,) * self.layers,
            work_bytes=(self.layer_bytes,) * self.layers,
            scratch_bytes=options.width,
            rewind=options.context if self.rewind is None else self.rewind,
            pipelined=self.pipelined,
            drafts_only=self.drafts_only,
            exact_is_free=True,
            activation_types=self.activation_types,
            copies=self.copies,
            division=self._division(cache_bytes) if self.divides else None,
        )

    def _division(self, cache_bytes: int) -> Division:
        layer = DividedLayer({UNITS: self.layer_bytes}, {UNITS: cache_bytes}, 1, 8)
        return Division(
            layers=(layer,) * self.layers,
            sliced={f"layer.{n}": Slicing(UNITS, (self.layer_bytes,)) for n in range(self.layers)},
            led=frozenset({"embeddings", Manifest.PROJECTOR}),
        )

    async def tokenizer(
        self, model: Model, chat_template: str | None = None
    ) -> language.FakeTokenizer:
        _read(model, range(0))
        return language.FakeTokenizer()

    @asynccontextmanager
    async def stage(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        progress: Progress = lambda what, done, total: None,
    ) -> AsyncIterator[FakeStage]:
        weights = _weights(_read(model, layers), layers)
        with self._open(model, layers, partial(FakeStage, self, layers, weights, options)) as stage:
            yield stage

    @asynccontextmanager
    async def shared_stage(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        crew: Crew,
        progress: Progress,
    ) -> AsyncIterator[FakeShare]:
        if not self.divides:
            raise UsageError("This fake model does not divide.")
        division, slices = self._division(0), []
        for blob in model.manifest.needed(layers):
            if division.needs_whole(blob.name, crew.share):
                _extent(model, blob)
            elif slicing := division.sliced.get(blob.name):
                slices.append(_slice(model, blob, slicing, crew.share))
        make = partial(FakeShare, self, layers, slices, options, crew=crew)
        with self._open(model, layers, make) as stage:
            yield stage

    @contextmanager
    def _open(self, model: Model, layers: range, make: Callable[[list[int]], S]) -> Iterator[S]:
        blobs = model.manifest.needed(layers)
        extents = (model.slices.get(b.name) or model.extents.get(b.sha256) for b in blobs)
        with ExitStack() as stack:
            paths = {extent.path for extent in extents if extent}
            stage = make([stack.enter_context(FileIO(path)).fileno() for path in paths])
            for blob in (blob for blob in blobs if blob.name.startswith(Manifest.ADAPTERS)):
                key = blob.name.split("/")[1]
                own = _bytes(_extent(model, blob), blob.size)
                stage.adapters[key] = stage.adapters.get(key, b"") + own
            self.stages.append(stage)
            stack.callback(self.stages.remove, stage)
            yield stage

    def plain(
        self,
        prompt: Chat | str | Sequence[int],
        sampling: Sampling,
        n: int,
        ref: str = "fake",
        adapters: Sequence[Adapter] = (),
    ) -> list[int]:
        """At most `n` tokens, decoded one at a time with no cache. An end token is included."""
        weights = _weights(self._contents(ref), range(self.layers))
        for adapter in adapters:
            weights = language.adapted(weights, Path(adapter.ref).read_bytes(), adapter.scale)
        inputs = language.inputs_of(prompt)
        history, states = "", [0] * self.layers
        answer: list[int] = []
        while len(answer) < n and (sampling.ignore_eos or language.END not in answer[-1:]):
            for token, value in [(token, token) for token in answer[-1:]] or inputs:
                history += chr(token)
                states = language.advance(weights, states, value)
            answer.append(
                language.pick(history, states[-1], sampling, len(answer), self.mean_length)
            )
        return answer

    def plain_text(
        self,
        prompt: Chat | str | Sequence[int],
        sampling: Sampling,
        n: int,
        ref: str = "fake",
        adapters: Sequence[Adapter] = (),
    ) -> str:
        tokens = self.plain(prompt, sampling, n, ref, adapters)
        return bytes(token for token in tokens if token != language.END).decode(errors="replace")

    def _contents(self, ref: str) -> dict[str, bytes]:
        sizes = {"header": 64, "embeddings": self.layer_bytes // 4}
        sizes |= {f"layer.{n}": self.layer_bytes for n in range(self.layers)}
        return {
            name: hashlib.shake_128(f"{self.identify(ref)}/{name}".encode()).digest(size)
            for name, size in sizes.items()
        }


def _adapter(manifest: Manifest, path: Path) -> Model:
    if not path.is_file() or len(data := path.read_bytes()) % manifest.layers:
        raise UsageError(f"{path} is no adapter of this model.")
    size, blobs, extents = len(data) // manifest.layers, [], {}
    for n in range(manifest.layers):
        sha256 = hashlib.sha256(data[n * size :][:size]).hexdigest()
        blobs.append(Blob(f"layer.{n}", sha256, size, (n,)))
        extents[sha256] = Extent(str(path), n * size)
    return Model(replace(manifest, blobs=tuple(blobs), hashed=True), extents)


def _read(model: Model, layers: range) -> dict[str, bytes]:
    return {b.name: _bytes(_extent(model, b), b.size) for b in model.manifest.needed(layers)}


def _extent(model: Model, blob: Blob) -> Extent:
    if (extent := model.extents.get(blob.sha256)) is None:
        raise UsageError(f"The blob {blob.name} is not on this machine.")
    return extent


def _slice(model: Model, blob: Blob, slicing: Slicing, share: Share) -> bytes:
    if extent := model.slices.get(blob.name):
        return _bytes(extent, slicing.size(share))
    return b"".join(_bytes(_extent(model, blob), len(r), r.start) for r in slicing.ranges(share))


def _bytes(extent: Extent, size: int, start: int = 0) -> bytes:
    with Path(extent.path).open("rb") as file:
        file.seek(extent.offset + start)
        return file.read(size)


def _weights(contents: dict[str, bytes], layers: range) -> list[int]:
    return [language.weight(contents[f"layer.{n}"]) for n in layers]
