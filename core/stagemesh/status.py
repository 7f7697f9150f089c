"""What a node knows of the mesh. `/api/status` is this, as JSON."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Purpose
from stagemesh.callers import Limits, Role
from stagemesh.presets import ANY, Preset, aliases, look_up, permitted, plain


class MemberStatus(Struct, frozen=True, kw_only=True):
    """A node that is allowed in, whether or not it is there."""

    id: str
    name: str
    role: Role
    connected: bool
    this: bool
    limits: Limits
    invited_by: str | None
    """An owner's id. None for those that joined with the mesh's founding token."""
    joined: float | None
    """Seconds since 1970."""


class NodeStatus(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    version: str
    role: Role = Role.OWNER
    computes: bool = True
    memory_free: int = 0
    """Bytes of RAM that it would still lend."""
    vram_free: int = 0
    stored: tuple[str, ...] = ()
    """The ids of the models in its store. Of a peer, only those that it would load on request."""


class PeerStatus(NodeStatus, frozen=True, kw_only=True):
    transport: str
    rtt_ms: float
    mbit: float | None = None
    """Megabits a second from this node to it, once measured."""
    problem: str = ""
    """Why it cannot work with this node, if it cannot."""


class Transfer(Struct, frozen=True):
    what: str
    done: int
    total: int


class ShareStatus(Struct, frozen=True, kw_only=True):
    """One node's part in a stage."""

    node: str
    node_id: str
    share: float = 1.0
    """Its fraction of what the stage's nodes divide among them."""
    memory: int = 0
    on_disk: int = 0
    """The bytes of its experts that have no memory."""
    computing_seconds: float = 0.0
    waiting_seconds: float = 0.0
    """The rest of the stage's `busy_seconds`, in which it waited for the other nodes."""
    progress: Transfer | None = None


class StageStatus(Struct, frozen=True, kw_only=True):
    node: str
    """The name of the node that leads it, which is the first of `nodes`."""
    node_id: str
    nodes: tuple[str, ...] = ()
    shares: tuple[ShareStatus, ...] = ()
    """One for each of `nodes`."""
    layer_start: int
    layer_end: int
    memory: int = 0
    """On all its nodes."""
    busy_seconds: float = 0.0
    progress: Transfer | None = None


class Counters(Struct, kw_only=True):
    """Totals since the model was loaded at its head."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    windows: int = 0
    windows_refilled: int = 0
    """Sent while another of the same sequence was in flight."""
    windows_wasted: int = 0
    """Stale by the time that they came back."""
    lookups: int = 0
    lookup_seconds: float = 0.0
    failovers: int = 0
    pauses: int = 0
    """Times that an answer has given its slot to another caller."""
    tiles_encoded: int = 0
    """Images, or parts of one, that have gone through the projector."""


class ModelStatus(Struct, frozen=True, kw_only=True):
    id: str
    state: Literal["loading", "waiting", "ready", "failed"]
    head: str
    """The name of the node that serves it."""
    head_id: str = ""
    reason: str = ""
    """What it is waiting for, or why it has failed."""
    progress: Transfer | None = None
    active_requests: int = 0
    queued_requests: int = 0
    speeds: tuple[float, ...] = ()
    """Tokens a second of each answer that is being written, since its first token."""
    latest_speed: float = 0.0
    """The same, of the answer that ended last."""
    plain_speed: float = 0.0
    """Tokens a second for one answer with no drafts, by the times of its stages and links."""
    bound: str = ""
    """What takes the largest part of such a token's time."""
    stages: tuple[StageStatus, ...] = ()
    generation: str = ""
    manifest_sha256: str = ""
    ctx_size: int = 0
    parallel: int = 0
    frame_width: int = 0
    """The most tokens that are computed at once."""
    exact: bool = False
    speculative_strategy: str = "disabled"
    speculative_reason: str = ""
    """Why `auto` makes no drafts, or does without a draft model that it has found."""
    speculative_draft_model: str = ""
    counters: Counters | None = None
    architecture: str = ""
    weight_bytes: int = 0
    vram: int = 0
    """Of its stages' memory, the bytes that are on GPUs."""
    abilities: tuple[str, ...] = ()
    """Those of `tools`, `reasoning` and `infill` that its template and vocabulary allow for, and
    `images` if it has a projector."""
    purpose: Purpose = "generate"
    aliases: tuple[str, ...] = ()
    on_request: bool = False
    """A request had it loaded, so it gives way to a model that needs its memory."""
    expires_in: float | None = None
    """Seconds until it is unloaded, if nothing asks for it. None: it does not expire."""


class StoredStatus(Struct, frozen=True, kw_only=True):
    """What is known of a model without loading it."""

    architecture: str
    weight_bytes: int
    purpose: Purpose
    takes_images: bool
    ctx_size: int = 0
    """It gets less if memory is short."""


class Status(Struct, frozen=True, kw_only=True):
    node: NodeStatus
    peers: tuple[PeerStatus, ...]
    models: tuple[ModelStatus, ...]
    """Every model in the mesh. One with replicas is listed once for each head."""
    ready: bool
    """Every model that this node was asked for is ready."""
    draining: bool = False
    stalled: bool = False
    """A stage on this node has work, and has long made no progress."""
    stored: tuple[str, ...] = ()
    """The ids of the models that are not loaded, and that a request would load."""
    stored_details: dict[str, StoredStatus] = {}
    """Of each of `stored`, by its id."""
    presets: tuple[Preset, ...] = ()
    """Those of `models` and of `stored`, aliases included."""
    lost: dict[str, str] = {}
    """By id, the models that only a node which is down has served, and that node's name."""
    redacted: bool = False
    """It is for a caller who is not the operator, and says nothing of the mesh's machines."""

    def names(self) -> dict[str, Preset]:
        """What an API lists: the models that are served, those that are stored, and the presets."""
        ids = *(model.id for model in self.models if model.state != "failed"), *self.stored
        found = {key: plain(key, self.presets) for key in ids}
        for preset in self.presets:
            if preset.model in ids and preset.name != ANY:
                found.setdefault(preset.name, preset)
        return found

    def find(self, asked: str, *, exactly: bool = False) -> Preset | None:
        """What a request with that name would reach. If `exactly`, not through the alias `*`."""
        names = self.names()
        anything = (each.model for each in self.presets if each.name == ANY and not exactly)
        return look_up(asked, [*names.values()]) or names.get(next(anything, ""))

    def within(self, limits: Limits) -> "Status":
        """What these allow. A preset whose model they do not allow seems to be a model itself."""
        if not limits.models:
            return self
        presets = permitted(limits, self.presets)
        others = aliases(self.presets)
        ids = dict.fromkeys((*(model.id for model in self.models), *self.stored))
        shown = {key: key for key in ids if limits.allows(key, others.get(key, ()))}
        apart = {each.name: each.model for each in presets if each.model not in shown}
        models = [model for model in self.models if model.id in shown]
        for name, key in apart.items():
            models += (replace(m, id=name, aliases=()) for m in self.models if m.id == key)
        details = self.stored_details
        stored = {name: key for name, key in (shown | apart).items() if key in self.stored}
        return replace(
            self,
            models=tuple(models),
            stored=tuple(stored),
            stored_details={name: details[key] for name, key in stored.items() if key in details},
            presets=tuple(replace(p, model=p.name) if p.name in apart else p for p in presets),
        )
