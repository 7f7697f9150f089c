"""A node's settings, once flags, environment and file have been merged and checked."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from stagemesh.proposer import ProposerSpec


class Strategy(Struct, frozen=True, kw_only=True):
    """A `[speculative]` table, with its proposer found and its bounds checked."""

    proposer: ProposerSpec | None
    """None when drafts are disabled."""
    auto: bool = False
    """Use the MTP head if there is one, and make no drafts where the model cannot rewind."""
    native: bool = False
    """The proposer extends the MTP head's draft."""
    ngram_min: int = 0
    ngram_max: int = 0
    draft_model: str | None = None
    history_scope: Literal["caller", "request"] = "caller"
    ngram_max_proposal_tokens: int | None = None
    extension_max_tokens: int | None = None
    verify_window_min_tokens: int | None = None
    verify_window_max_tokens: int | None = None
    verify_window_pipeline_depth: int | None = None


class ModelSettings(Struct, frozen=True, kw_only=True):
    model: str
    """The REF."""
    strategy: Strategy
    ctx_size: int | None = None
    parallel: int | None = None
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    exact: bool | None = None
    """None: wherever it is free."""
    prefix_cache: bool = True
    split: bool = False
    chat_template_file: Path | None = None


class NodeSettings(Struct, frozen=True, kw_only=True):
    name: str
    state_dir: Path
    cache_dir: Path
    models: tuple[ModelSettings, ...] = ()
    defaults: ModelSettings
    """For a model that is loaded at run time. Its `model` is empty."""
    computes: bool = True
    """False for `mesh client`."""

    host: str = "127.0.0.1"
    port: int = 9337
    api_key_file: Path | None = None
    admin_key_file: Path | None = None
    no_auth: bool = False
    allow_origin: tuple[str, ...] = ()
    record: Path | None = None

    bind_ip: str | None = None
    bind_port: int | None = None
    advertise: str | None = None
    transport: tuple[str, ...] = ()
    """Empty: follow the token, or else tcp."""
    relay: tuple[str, ...] = ()
    join: str | None = None
    """The token, from `--join` or `--join-file`."""
    peer: tuple[str, ...] = ()
    auto: bool = False
    split_topology_lock: Path | None = None
    max_rtt_ms: float = 250.0
    """No topology forms over a slower link. One that has formed is never dropped for it."""
    failover_seconds: float = 60.0
    """How long a request waits for its model to be ready again."""

    threads: int | None = None
    max_memory: int | None = None
    max_vram: int | None = None
    max_peer_cache: int | None = None
    """Bytes of other nodes' weights to keep in the store."""
    device: tuple[str, ...] | None = None
    gpu_layers: int | None = None
    cpu_moe: bool = False

    log_format: Literal["console", "json"] = "console"
    plugins: dict[str, dict[str, Any]] = {}
