"""Every setting, declared once. Flags, variables, config keys and the manual follow from these."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Struct

from stagemesh.config.options import Option, Topic, declared
from stagemesh.config.sampling import SamplingSettings
from stagemesh.config.values import (
    parse_duration,
    parse_endpoint,
    parse_ip,
    parse_origin,
    parse_size,
)
from stagemesh.presets import Preset
from stagemesh.proposer import AttachedSpec, BatchSpec, ProposerSpec, SourceSpec
from stagemesh.requests import Adapter

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NO_PROJECTOR = "none"
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 9337

SplitMode = Literal["auto", "layer", "tensor"]

MODEL, _, SPECULATION, HTTP, MESH, HARDWARE, NODE = Topic


def _tokens(summary: str, high: int = 256) -> Option:
    return Option(SPECULATION, "N", summary, unset="adaptive", low=1, high=high)


class Speculative(Struct, frozen=True, kw_only=True):
    """A `[speculative]` table, as it was written."""

    strategy: Annotated[
        str,
        Option(
            SPECULATION,
            "NAME",
            "`auto`, `disabled` or a proposer, which `mtp+` or `eagle3+` makes extend that draft.",
            alias="mode",
        ),
    ] = "auto"
    ngram_proposer: Annotated[
        str | None, Option(SPECULATION, "NAME", "The proposer for `auto`, or to extend `mtp`.")
    ] = None
    ngram_min: Annotated[
        int, Option(SPECULATION, "N", "The shortest match to draft from.", "the proposer's", low=1)
    ] = 0
    ngram_max: Annotated[
        int, Option(SPECULATION, "N", "The longest match to look for.", "the proposer's", low=1)
    ] = 0
    draft_model: Annotated[
        str | None,
        Option(
            SPECULATION,
            "REF",
            "A smaller model with the same vocabulary, or a drafter's side file.",
            "for `auto`, the best at hand",
        ),
    ] = None
    history_scope: Annotated[
        Literal["caller", "request"],
        Option(SPECULATION, "SCOPE", "Whether drafts draw on the same caller's earlier requests."),
    ] = "caller"
    ngram_max_proposal_tokens: Annotated[
        int | None, _tokens("The longest draft, whatever the length of its match.", 4096)
    ] = None
    extension_max_tokens: Annotated[
        int | None, _tokens("The most tokens added to an attached drafter's draft.", 4096)
    ] = None
    verify_window_min_tokens: Annotated[
        int | None, _tokens("The fewest draft tokens in a window that has any.")
    ] = None
    verify_window_max_tokens: Annotated[
        int | None, _tokens("The most draft tokens in a window.")
    ] = None
    verify_window_pipeline_depth: Annotated[
        int | None, _tokens("The most windows of one sequence in flight.", 64)
    ] = None


class Strategy(Speculative, frozen=True, kw_only=True):
    """A `[speculative]` table, with its sources found and its bounds checked."""

    sources: tuple[SourceSpec, ...]
    """The best of each kind first. Empty when drafts are disabled."""
    auto: bool = False
    """Use those that the model allows for. Otherwise each must run."""

    @property
    def proposer(self) -> ProposerSpec | None:
        return next((each for each in self.sources if isinstance(each, ProposerSpec)), None)

    @property
    def batch(self) -> BatchSpec | None:
        return next((each for each in self.sources if isinstance(each, BatchSpec)), None)

    @property
    def attached(self) -> list[AttachedSpec]:
        return [each for each in self.sources if isinstance(each, AttachedSpec)]


class ModelSettings(SamplingSettings, frozen=True, kw_only=True):
    model: Annotated[
        str,
        Option(
            MODEL,
            "REF",
            "A GGUF file, safetensors folder, `org/repo[:QUANT][@rev]` or URL. Repeatable.",
            unset=f"{DEFAULT_MODEL}, unless joining",
            alias="gguf",
        ),
    ]
    strategy: Strategy
    alias: Annotated[
        tuple[str, ...],
        Option(MODEL, "NAME", "Another name for the model. `*` answers to any unknown one."),
    ] = ()
    ctx_size: Annotated[
        int | None,
        Option(
            MODEL,
            "N",
            "Tokens for one request.",
            "fitted to memory",
            low=16,
            high=1 << 24,
            key="model_fit.ctx_size",
        ),
    ] = None
    parallel: Annotated[
        int | None,
        Option(
            MODEL,
            "N",
            "Requests at once.",
            "fitted to memory",
            low=1,
            high=128,
            key="throughput.parallel",
        ),
    ] = None
    cache_type_k: Annotated[
        str,
        Option(
            MODEL, "TYPE", "The type of cached keys.", key="model_fit.cache_type_k", parse=str.lower
        ),
    ] = "f16"
    cache_type_v: Annotated[
        str,
        Option(
            MODEL,
            "TYPE",
            "The type of cached values.",
            key="model_fit.cache_type_v",
            parse=str.lower,
        ),
    ] = "f16"
    activation_type: Annotated[
        Literal["f32", "bf16", "q8"],
        Option(
            MODEL,
            "TYPE",
            "What crosses a link: `f32`, or for slow links `bf16` or `q8`, which are not exact.",
            key="model_fit.activation_type",
            parse=str.lower,
        ),
    ] = "f32"
    prefix_cache: Annotated[
        bool,
        Option(
            MODEL, "", "Reuse the start of earlier prompts.", key="model_fit.prefix_cache.enabled"
        ),
    ] = True
    exact: Annotated[
        bool | None,
        Option(
            MODEL,
            "",
            "Give the same tokens whatever the drafts, batching, caching or split.",
            unset="on where it is free",
        ),
    ] = None
    split: Annotated[
        bool, Option(MODEL, "", "Use at least two nodes even if the model fits. Waits for a peer.")
    ] = False
    split_mode: Annotated[
        SplitMode,
        Option(
            MODEL,
            "MODE",
            "How nodes divide a model: `layer` by layers, `tensor` by shares of every layer, on all"
            " the nodes that can, or `auto` for the quicker. `tensor` waits for a peer.",
            parse=str.lower,
        ),
    ] = "auto"
    experts_on_disk: Annotated[
        bool | None,
        Option(
            MODEL,
            "",
            "Read experts from disk where memory is short, however slow that is.",
            unset="if nothing else fits, and a token then takes under 2 s",
            key="model_fit.experts_on_disk",
        ),
    ] = None
    chat_template_file: Annotated[
        Path | None, Option(MODEL, "FILE", "A Jinja template to use in place of the model's.")
    ] = None
    mmproj: Annotated[
        str | None,
        Option(
            MODEL,
            "REF",
            f"The projector's GGUF file, for images. `{NO_PROJECTOR}` serves text alone.",
            "the one beside the model",
        ),
    ] = None
    lora: Annotated[
        tuple[Adapter, ...],
        Option(
            MODEL,
            "FILE[:SCALE]",
            "A LoRA adapter's GGUF file. At scale 0 it is only for requests that choose it.",
            alias="lora_scaled",
        ),
    ] = ()
    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None,
        Option(
            MODEL,
            "TYPE",
            "How positions are stretched past the trained context.",
            "the model's, or else linear",
            key="model_fit.rope_scaling",
        ),
    ] = None
    rope_scale: Annotated[
        float | None,
        Option(
            MODEL,
            "N",
            "By what factor.",
            "the model's",
            low=0.01,
            high=1024,
            key="model_fit.rope_scale",
        ),
    ] = None
    yarn_orig_ctx: Annotated[
        int | None,
        Option(
            MODEL,
            "N",
            "The context that `yarn` stretches.",
            "the model's",
            low=16,
            high=1 << 24,
            key="model_fit.yarn_orig_ctx",
        ),
    ] = None

    @property
    def splits(self) -> bool:
        """Whether it waits for a peer."""
        return self.split or self.split_mode == "tensor"


class NodeSettings(Struct, frozen=True, kw_only=True):
    models: tuple[ModelSettings, ...] = ()
    presets: tuple[Preset, ...] = ()
    """The `model` of each is a REF."""
    defaults: ModelSettings
    """For a model that is loaded at run time. Its `model` is empty."""
    speculative: Speculative = Speculative()
    """That model's table as it was written, for a load that changes some of its keys."""
    computes: bool = True
    """False for `mesh client`."""
    plugins: dict[str, dict[str, Any]] = {}

    default_model: Annotated[
        bool, Option(NODE, "", "Serve the default model if none is named and no mesh is joined.")
    ] = True
    load_on_request: Annotated[
        bool, Option(NODE, "", "Load a stored model when a request names it.")
    ] = True
    keep_alive: Annotated[
        float,
        Option(
            NODE,
            "TIME",
            "How long such a model stays once it is idle, such as `1h` or `never`.",
            unset="30m",
            parse=parse_duration,
        ),
    ] = 1800.0

    host: Annotated[str, Option(HTTP, "HOST", "Where the API and console listen.")] = DEFAULT_HOST
    port: Annotated[int, Option(HTTP, "PORT", "Their port.", low=0, high=65535)] = DEFAULT_PORT
    api_key_file: Annotated[
        Path | None, Option(HTTP, "FILE", "API keys, one a line, beside those of `mesh keys`.")
    ] = None
    admin_key_file: Annotated[
        Path | None, Option(HTTP, "FILE", "Keys that may also do all that the operator may.")
    ] = None
    no_auth: Annotated[bool, Option(HTTP, "", "Serve beyond loopback with no API key.")] = False
    allow_origin: Annotated[
        tuple[str, ...],
        Option(HTTP, "URL", "A web page that may call the API.", parse=parse_origin),
    ] = ()
    record: Annotated[
        Path | None, Option(HTTP, "FILE", "Append each conversation to a trace for `mesh replay`.")
    ] = None

    join: Annotated[str | None, Option(MESH, "TOKEN", "Join the mesh that gave this token.")] = None
    """Also set by `join_file`."""
    join_file: Annotated[
        Path | None, Option(MESH, "FILE", "Read the token from a file, out of sight of `ps`.")
    ] = None
    peer: Annotated[
        tuple[str, ...],
        Option(MESH, "HOST:PORT", "Look for members here too.", parse=parse_endpoint),
    ] = ()
    auto: Annotated[bool, Option(MESH, "", "Look for members by mDNS too.")] = False
    bind_ip: Annotated[
        str | None, Option(MESH, "IP", "Where peers connect.", "every interface", parse=parse_ip)
    ] = None
    bind_port: Annotated[
        int | None,
        Option(MESH, "PORT", "The port for peers.", "9338, or else a free one", low=0, high=65535),
    ] = None
    advertise: Annotated[
        str | None,
        Option(MESH, "HOST:PORT", "The only address that peers are told.", parse=parse_endpoint),
    ] = None
    transport: Annotated[
        tuple[str, ...],
        Option(
            MESH,
            "NAME",
            "`tcp` for a LAN or VPN, `quic` through NATs.",
            unset="the token's, or else tcp",
            parse=str.lower,
        ),
    ] = ()
    relay: Annotated[
        tuple[str, ...],
        Option(MESH, "URL", "A relay for `quic`, or `default` for iroh's public ones."),
    ] = ()
    publish: Annotated[
        tuple[str, ...], Option(MESH, "RELAY", "List this mesh on a Nostr relay, for strangers.")
    ] = ()
    publish_model: Annotated[
        tuple[str, ...], Option(MESH, "ID", "A model that they may use.", "those that are served")
    ] = ()
    publish_parallel: Annotated[
        int, Option(MESH, "N", "Their requests at once, all together.", low=1)
    ] = 4
    publish_tokens_per_day: Annotated[
        int, Option(MESH, "N", "Their tokens a day, all together.", low=1)
    ] = 1_000_000
    public: Annotated[
        tuple[str, ...],
        Option(MESH, "RELAY", "For `mesh client`: use a stranger's mesh that is listed there."),
    ] = ()
    listing: Annotated[
        str | None, Option(MESH, "ID", "Which one, by id or name.", "any that answers")
    ] = None
    split_topology_lock: Annotated[
        Path | None, Option(MESH, "FILE", "Use exactly this placement, or do not serve.")
    ] = None
    max_rtt_ms: Annotated[
        float, Option(MESH, "MS", "No new topology uses a link with a longer round trip.", low=0)
    ] = 250
    failover_seconds: Annotated[
        float, Option(MESH, "S", "How long a request waits for its model to be ready again.", low=0)
    ] = 60

    threads: Annotated[
        int | None, Option(HARDWARE, "N", "Compute threads.", "the cgroup's cores", low=1, high=512)
    ] = None
    max_memory: Annotated[
        int | None,
        Option(HARDWARE, "SIZE", "RAM for stages.", "what the cgroup has free", parse=parse_size),
    ] = None
    max_vram: Annotated[
        int | None,
        Option(HARDWARE, "SIZE", "GPU memory for stages.", "what is free", parse=parse_size),
    ] = None
    max_peer_cache: Annotated[
        int | None, Option(HARDWARE, "SIZE", "Disk for other nodes' weights.", parse=parse_size)
    ] = None
    prefix_cache_ram: Annotated[
        int | None,
        Option(
            HARDWARE,
            "SIZE",
            "RAM for prefixes that have left their slots.",
            "half of what stages leave",
            parse=parse_size,
        ),
    ] = None
    prefix_cache_disk: Annotated[
        int | None,
        Option(
            HARDWARE, "SIZE", "Disk for prefixes, to outlive a restart.", "none", parse=parse_size
        ),
    ] = None
    device: Annotated[
        tuple[str, ...] | None, Option(HARDWARE, "NAME", "A GPU to use.", "every GPU")
    ] = None
    gpu_layers: Annotated[
        int | None,
        Option(HARDWARE, "N", "How many of this node's layers go on GPUs.", "all that fit", low=0),
    ] = None
    cpu_moe: Annotated[bool, Option(HARDWARE, "", "Keep experts' weights in RAM.")] = False

    name: Annotated[str, Option(NODE, "NAME", "What peers call this node.", "the host name")]
    state_dir: Annotated[
        Path,
        Option(
            NODE, "DIR", "Its key and membership.", "$STATE_DIRECTORY, or the user's state folder"
        ),
    ]
    cache_dir: Annotated[
        Path,
        Option(NODE, "DIR", "Its model store.", "$CACHE_DIRECTORY, or the user's cache folder"),
    ]
    log_format: Annotated[
        Literal["console", "json"], Option(NODE, "FORMAT", "How logs are written.")
    ] = "console"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(NODE, "LEVEL", "The least that is logged."),
    ] = "info"


NODE_SETTINGS = {setting.name: setting for setting in declared(NodeSettings)}
MODEL_SETTINGS = {setting.name: setting for setting in declared(ModelSettings)}
SPECULATIVE_SETTINGS = {setting.name: setting for setting in declared(Speculative, "speculative")}
SETTINGS = MODEL_SETTINGS | SPECULATIVE_SETTINGS | NODE_SETTINGS
