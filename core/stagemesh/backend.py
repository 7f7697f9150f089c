"""A backend knows a model format and computes its layers. The core sees only hashed blobs."""

import hashlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from pathlib import Path
from typing import ClassVar, Literal, NoReturn, Protocol

import msgspec
from msgspec import Struct

from stagemesh.errors import UsageError
from stagemesh.presets import Preset
from stagemesh.sharing import Crew, Division, Share
from stagemesh.tokenizer import Tokenizer
from stagemesh.windows import AnyWindow, Move, Outcome, Tile

Progress = Callable[[str, int, int], None]
"""Told what is being done, and its bytes done and in all. It may be called from any thread."""

Purpose = Literal["generate", "embed", "rerank"]
"""What a model is for. One that generates can embed too. The others are *encoders*."""


class Blob(Struct, frozen=True):
    name: str
    sha256: str
    size: int
    layers: tuple[int, ...]
    """A stage needs this blob if it holds any of these layers. Empty: every stage needs it."""


class StandIn(Struct, frozen=True):
    """Names weights that have not been hashed, by their files' places and stamps on one machine."""

    digest: str


class ProjectorNeeds(Struct, frozen=True):
    memory: int
    """Bytes, with its weights."""
    width: int = 0
    """The most rows of an image that must share a frame."""
    ram: int = 0
    """The part of `memory` that stays in RAM if it runs on a GPU."""


class Manifest(Struct, frozen=True, kw_only=True):
    """What a model is made of. Equal weights give equal manifests, on any machine."""

    ATTACHED: ClassVar[str] = "drafter/"
    """What the names of an attached drafter's blobs start with."""
    PROJECTOR: ClassVar[str] = "projector"
    """The name of a projector's blob, which goes with the first layer."""
    ADAPTERS: ClassVar[str] = "adapter/"
    """The names of an adapter's blobs start with this, its key and a slash. Adapters come and go,
    so they are no part of any hash that names the weights."""

    backend: str
    architecture: str
    layers: int
    cuts: tuple[int, ...]
    """The layers at which a stage after the first may start."""
    context: int
    """The context that the model was trained for."""
    vocabulary: int
    purpose: Purpose = "generate"
    causal: bool = True
    """False if tokens attend to later ones too, so that an input must be whole in one window."""
    attached: str = ""
    """The kind of its attached drafter: `mtp` for an MTP head, or that of a side file."""
    projector: ProjectorNeeds | None = None
    """Set if it takes images."""
    blobs: tuple[Blob, ...]
    hashed: bool = True
    """False if each blob's `sha256` is a stand-in, which changes whenever its file does. The core
    then serves the model at once, and hashes it only when a peer or a lock needs that."""

    @property
    def sha256(self) -> str | StandIn:
        """Names the weights: once hashed, it depends on the blobs' names and contents alone."""
        return self.sha256_without()

    def sha256_without(self, *sides: str) -> str | StandIn:
        """The same, less the blobs whose names start so, such as `ATTACHED`."""
        sides += (self.ADAPTERS,)
        contents = sorted((b.name, b.sha256) for b in self.blobs if not b.name.startswith(sides))
        digest = hashlib.sha256(msgspec.json.encode(contents)).hexdigest()
        return digest if self.hashed else StandIn(digest)

    @property
    def bare_sha256(self) -> str | StandIn:
        """Less any drafter or projector, which cannot change an answer to text."""
        return self.sha256_without(self.ATTACHED, self.PROJECTOR)

    @property
    def has_side_file(self) -> bool:
        """Whether its attached drafter came as one."""
        return any(blob.name.startswith(self.ATTACHED) for blob in self.blobs)

    @property
    def adapters(self) -> list[str]:
        """Their keys."""
        names = (blob.name for blob in self.blobs if blob.name.startswith(self.ADAPTERS))
        return sorted({name.split("/")[1] for name in names})

    @property
    def size(self) -> int:
        """The bytes of all its blobs."""
        return sum(blob.size for blob in self.blobs)

    def needed(self, layers: range) -> list[Blob]:
        """The blobs of a stage. With no layers, those of the tokenizer."""
        return [b for b in self.blobs if not b.layers or any(n in layers for n in b.layers)]


class Extent(Struct, frozen=True):
    """Where a blob's bytes lie on this machine."""

    path: str
    offset: int = 0


class Model(Struct, frozen=True):
    """A manifest, and those of its blobs that are on this machine, by hash."""

    manifest: Manifest
    extents: Mapping[str, Extent]
    side_files: Mapping[str, str] = {}
    """The REFs of drafters and projectors that were published beside it, by kind."""
    slices: Mapping[str, Extent] = {}
    """For a shared stage: this node's slice of each blob that is not here whole, by name."""


class Found(Struct, frozen=True, kw_only=True):
    """A model as another program keeps or publishes it."""

    ref: str
    preset: Preset
    """Its name there, and what requests by that name get. The core fills in the `model`."""
    source: str
    """That program."""
    notes: tuple[str, ...] = ()
    """A sentence for each of its parts that is of no use here."""
    problem: str = ""
    """Why it cannot be used at all, if it cannot."""


class Store(Protocol):
    """The node's model store, as a backend sees it. Other processes may share it.

    Removing a model deletes those of its files that the store made: see `Backend.files`.
    """

    def find(self, key: str) -> Path | None:
        """The file that was made under this key."""

    def make(self, key: str, *, resume: bool = False) -> AbstractContextManager[Path]:
        """A file to write to. `find` returns it once the block has ended without an error.

        Makers of one key take turns: one that then finds the file made may write nothing. With
        `resume`, the file starts with whatever an interrupted maker left in it.
        """


class StageOptions(Struct, frozen=True, kw_only=True):
    """The head's choices, which bind every stage."""

    context: int
    """Tokens in one slot."""
    slots: int
    width: int
    """The most tokens in one frame."""
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    activation_type: str = "f32"
    """How rows cross links. It must be among the `activation_types` of the traits."""
    rope_scaling: str | None = None
    """`none`, `linear` or `yarn`. Here and in the next two, None means the model's own."""
    rope_scale: float | None = None
    yarn_orig_ctx: int | None = None
    exact: bool = False
    drafts: bool = False
    """Whether windows will be rolled back."""
    attached_tokens: int = 0
    """How long a draft the last stage makes with the attached drafter."""
    images: bool = False
    """Whether the first stage opens the model's projector."""
    notes: bytes = b""
    """`Traits.notes`, if the head has assessed the model."""


class Hardware(Struct, frozen=True, kw_only=True):
    """A node's own choices about how it computes."""

    threads: int
    devices: tuple[str, ...] | None = None
    gpu_layers: int | None = None
    cpu_moe: bool = False
    max_vram: int | None = None
    gpu_shares: tuple[int, ...] | None = None
    """For a stage, how many layers each GPU of the `Machine` holds. The first has the last ones."""
    cpu_expert_layers: int = 0
    """How many of those layers, from the first, keep their experts in RAM."""
    on_disk: int = 0
    """Bytes of a stage's experts that get no memory. It caches as many as it has memory for."""
    folder: str = ""
    """Where the backend may keep what it learns of the devices. It may have to make it."""


class Device(Struct, frozen=True):
    name: str
    description: str
    gpu: bool
    free: int
    total: int
    shared: bool = False
    """Whether a GPU's memory is part of the RAM."""

    MOST_OVERHEAD: ClassVar[int] = 512 << 20

    @property
    def overhead(self) -> int:
        """What a GPU's driver takes for each process. It is among what the probe found in use."""
        return min(self.total - self.free, self.MOST_OVERHEAD)


class Verdict(Struct, frozen=True):
    """How a device did in a test."""

    device: str
    passed: bool
    text: str
    """It names the device and, after a failure, the cause and the next step."""


class Machine(Struct, frozen=True):
    """What a backend finds on this node."""

    devices: tuple[Device, ...]
    arithmetic: str
    """Names the vector instructions. Exactness holds only among nodes where this is equal,
    and not where it is empty."""
    speed: float
    """Bytes of weights that one token passes through in a second, as measured."""
    cpu_speed: float | None = None
    """The same for layers that overflow from a GPU to the CPU."""
    lean_speed: float = 0.0
    """The CPU's, if memory were no limit, for weights of few bits that are slow to unpack."""
    left_out: tuple[Verdict, ...] = ()
    """Of the devices that it would have used, had they passed."""


class DiskNeeds(Struct, frozen=True):
    blobs: tuple[str, ...]
    """The names of those that can stay on disk, unless they are on a GPU."""
    least: int
    """The bytes of them that a stage must have memory for. A share needs its part of that."""


class Traits(Struct, frozen=True, kw_only=True):
    """How a model behaves under given options."""

    cache_bytes: tuple[int, ...]
    """For each layer, over all slots."""
    ram_bytes: tuple[int, ...] = ()
    """The part of each that stays in RAM if the layer is on a GPU."""
    work_bytes: tuple[int, ...]
    """For each layer, the weights that one token reads. The last includes the output layer."""
    lean_parts: tuple[tuple[float, float], ...] = ()
    """Each fraction of those that is slow to unpack, and its time over that at `lean_speed`."""
    scratch_bytes: int
    """For each stage."""
    rewind: int
    """How far a window may start behind the furthest position computed. Unknown means 0."""
    pipelined: bool = True
    """False if only the last window can be rolled back, and so only one may be in flight. That
    window's first token then stays, and it may have no more than `rewind` others."""
    drafts_only: bool = False
    """True if a pipelined model keeps only what takes drafts back. Nothing can then be rolled back
    before a window that went back, or before the end of one that has no outputs, or that has more
    than `rewind` tokens after its first."""
    inexact: str = ""
    """Why `exact` cannot hold, if it cannot."""
    exact_is_free: bool = False
    activation_types: tuple[str, ...] = ("f32",)
    copies: bool = False
    """Whether stages can `Fork`, `Save` and `Load`."""
    packs: int = 0
    """For an encoder, how many inputs a `Pack` may hold."""
    ram_blobs: tuple[str, ...] = ()
    """The names of those that never go to a GPU."""
    expert_blobs: tuple[str, ...] = ()
    """The names of those that can stay in RAM while the rest of their layer is on a GPU."""
    disk: DiskNeeds | None = None
    """Set if it can read experts as tokens are routed to them."""
    row_bytes: int = 0
    """The most that crosses a cut for one token."""
    division: Division | None = None
    """Set if several nodes can compute one stage."""
    notes: bytes = b""
    """What the backend has learnt, for each of its stages, so that they need not learn it again."""


class Footprint(Struct, frozen=True):
    """The most bytes that a stage takes, with any projector."""

    ram: int
    vram: tuple[int, ...]
    """Of each GPU of the `Machine`."""


class StageOutput(Struct, frozen=True, array_like=True):
    activations: bytes = b""
    """From a stage before the last: one row of equal length for each token, in order."""
    outcomes: Sequence[Outcome] = ()
    """From the last stage: one for each window."""
    computing: Sequence[float] = ()
    """From a shared stage: by rank, the seconds in which each node was not waiting for another."""


class Projector(Protocol):
    """Turns images' files into rows. Its calls may overlap its stage's, but not each other.

    They raise `RequestError` with a cause, such as "it is damaged".
    """

    async def lay_out(self, image: bytes) -> Sequence[int | Tile]:
        """The tokens and tiles that stand for an image, wherever it is in a prompt."""

    async def encode(self, image: bytes, tile: int) -> bytes:
        """The rows of the image's tile of this number, all of one length."""


class Stage(Protocol):
    @property
    def row_bytes(self) -> int:
        """The length of each row of activations that it takes. 0 for the first stage."""

    @property
    def projector(self) -> Projector | None:
        """With `StageOptions.images`, the first stage has one."""
        return None

    async def run(self, windows: Sequence[AnyWindow], activations: bytes) -> StageOutput:
        """Compute windows of different slots, or raise `StageError`. Calls never overlap.

        They are all `Window`s, or one `TileWindow`, or `Pool`s and `Pack`s, and have the same
        adapters. It raises sooner than return what it has computed from a file that was written to.
        """

    async def move(self, move: Move) -> str:
        """Empty, or why it could not be made. That costs only computing again."""


class SharedStage(Stage, Protocol):
    """The leader's `run` has all compute. It raises `LinkError` if one is lost, or stays silent.

    Each node makes every move on its own share, between two of the leader's runs.
    """

    async def follow(self) -> NoReturn:
        """For the others: raises as `run` would, once their share can no longer be computed."""


class Backend(Protocol):
    """Inherit from it to get the members that have a body.

    Its methods raise `UsageError` for a bad model or option. Those that are async never block.
    """

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    def identify(self, ref: str) -> str | None:
        """The model id for a REF, without a download. None if it is not this backend's kind."""

    def presumes(self, ref: str) -> bool:
        """Whether it identifies this REF only for want of another backend that does."""
        return False

    def locate(self, ref: str) -> str:
        """The one spelling of a REF that means the same in every working folder."""
        return ref

    def files(self, ref: str, store: Store) -> Sequence[Path]:
        """Beside those that hold its blobs, all that it keeps for a REF. It blocks."""
        return [path] if (path := store.find(ref)) else []

    def find(self, folder: Path | None, store: Store) -> Sequence[Found]:
        """Other programs' models, in that folder or else in the usual ones. It blocks."""
        return ()

    def published(self, ref: str, store: Store) -> Found | None:
        """For a REF that has been resolved, what its source says beyond weights. It blocks."""
        return None

    async def resolve(self, ref: str, store: Store, progress: Progress) -> Model:
        """Download and import as needed, so that every blob is on this machine."""

    @asynccontextmanager
    async def outline(self, ref: str, store: Store, progress: Progress) -> AsyncIterator[Model]:
        """For a plan for described machines, which needs only the tokenizer's blobs."""
        yield await self.resolve(ref, store, progress)

    async def attach(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model | None:
        """The model with the drafter's side file at REF as more blobs. None: REF is a model."""
        return None

    async def attach_projector(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model:
        """The model with its `Manifest.projector`."""
        raise UsageError(f"The {self.name} backend takes no images. Leave out --mmproj.")

    async def outline_drafter(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model | None:
        """As `attach`, for an outline, which needs no more of the side file than its header."""
        return await self.attach(model, ref, store, progress)

    async def outline_projector(
        self, model: Model, ref: str, store: Store, progress: Progress
    ) -> Model:
        """The same for an outline, which needs no blob of the projector."""
        return await self.attach_projector(model, ref, store, progress)

    async def read_adapter(self, model: Model, ref: str, store: Store, progress: Progress) -> Model:
        """The blobs of the adapter at REF, and no others. It needs only the tokenizer's of `model`.

        The core hashes them, and gives them to stages under `Manifest.ADAPTERS`.
        """
        raise UsageError(f"The {self.name} backend takes no adapters. Leave out --lora.")

    async def probe(self, hardware: Hardware) -> Machine: ...

    async def probe_disk(self, store: Store, model: Model | None) -> float:
        """Bytes of experts a second: from the disk with that model, or else from the store's."""
        return 0.0

    async def free_on_gpus(self, hardware: Hardware) -> Mapping[str, int]:
        """The bytes that are free now, by name, on those that answer."""
        return {each.name: each.free for each in (await self.probe(hardware)).devices if each.gpu}

    async def self_test(self, hardware: Hardware) -> Sequence[Verdict]:
        """Test every device in full, whatever it has passed before."""
        return ()

    async def assess(self, model: Model, options: StageOptions) -> Traits:
        """Needs only the tokenizer's blobs."""

    async def measure(
        self, model: Model, layers: range, options: StageOptions, hardware: Hardware, share: Share
    ) -> Footprint | None:
        """Of a stage with these `gpu_shares`, as this node's devices size it. Nothing is allocated.

        Needs only the tokenizer's blobs. With None, the plan goes by the `Traits`.
        """
        return None

    async def tokenizer(self, model: Model, chat_template: str | None = None) -> Tokenizer: ...

    def stage(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        progress: Progress = ...,
    ) -> AbstractAsyncContextManager[Stage]:
        """Load these layers' weights, and allocate their caches, until the block ends.

        It may take as long as it reports `progress`, at least every two minutes. So may
        a frame that waits for a disk, if it does so every few seconds.
        """

    def shared_stage(
        self,
        model: Model,
        layers: range,
        options: StageOptions,
        hardware: Hardware,
        crew: Crew,
        progress: Progress,
    ) -> AbstractAsyncContextManager[SharedStage]:
        """The same for a share, if the traits have a `Division`. The core closes the wires."""
        raise UsageError(f"The {self.name} backend cannot share a stage among nodes.")
