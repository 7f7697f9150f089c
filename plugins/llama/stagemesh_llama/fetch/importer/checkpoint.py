"""A Hugging Face checkpoint: its files, its configuration and where its tensors lie."""

import math
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

from stagemesh import Progress, UsageError
from stagemesh_llama.fetch.files import PEFT, diagnose, peft_advice, visible

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]

ARCHITECTURES = ("LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM")
BERTS = ("BertModel", "BertForMaskedLM", "BertForSequenceClassification")
SEEING = "Idefics3ForConditionalGeneration"
"""SmolVLM's. It holds a Llama and its projector."""
ELEMENTS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
MAX_HEADER = 100_000_000
"""The safetensors format's own limit."""


class Checkpoint(Protocol):
    label: str
    names: list[str]

    @property
    def version(self) -> str:
        """Changes whenever a file does."""

    def get(self, name: str, progress: Progress) -> Path: ...


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.label = str(path)
        files = (*path.iterdir(), *path.glob("*_Pooling/config.json"))
        self.names = visible(file.relative_to(path).as_posix() for file in files if file.is_file())

    @property
    def version(self) -> str:
        stats = ((name, (self._path / name).stat()) for name in self.names)
        return " ".join(f"{name} {stat.st_size} {stat.st_mtime_ns}" for name, stat in stats)

    def get(self, name: str, progress: Progress) -> Path:
        return self._path / name


class Rope(Struct, frozen=True):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: float | None = None
    factor: float = 1.0
    original_max_position_embeddings: Count | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class Config(Struct, frozen=True):
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    sliding_window: Count | None = None
    rope_theta: float = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class Generation(Struct, frozen=True):
    """The sampling that the model's makers recommend."""

    temperature: float | None = None
    top_k: Annotated[int, msgspec.Meta(lt=2**31)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class Tensor(Struct, frozen=True):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class _Kind(Struct):
    architectures: list[str] | None = None
    model_type: str = "not named"
    quantization_config: Any = None


class _Seeing(Struct):
    text_config: Config


class _Entry(Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class _Index(Struct):
    weight_map: dict[str, str]


def unsupported(checkpoint: Checkpoint, reason: str) -> UsageError:
    return UsageError(
        f"{checkpoint.label} cannot be imported: {reason}. Name a GGUF build of it, or make one "
        "with llama.cpp's convert_hf_to_gguf.py."
    )


def read_json(checkpoint: Checkpoint, name: str, kind: type[T], progress: Progress) -> T:
    if name not in checkpoint.names:
        raise UsageError(f"{checkpoint.label} is not a whole model: it has no {name}.")
    path = checkpoint.get(name, progress)
    content = path.read_bytes()
    try:
        return msgspec.json.decode(content.decode("utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = diagnose(content[:512]) or f"{error}."
        raise UsageError(f"{path} cannot be read: {cause}") from error


def read_architecture(checkpoint: Checkpoint, progress: Progress) -> str:
    if PEFT in checkpoint.names and "config.json" not in checkpoint.names:
        raise UsageError(peft_advice(checkpoint.label))
    kind = read_json(checkpoint, "config.json", _Kind, progress)
    if kind.quantization_config:
        raise unsupported(checkpoint, "its weights are already quantized")
    return (kind.architectures or [kind.model_type])[0]


def read_config(checkpoint: Checkpoint, progress: Progress) -> Config:
    if (architecture := read_architecture(checkpoint, progress)) == SEEING:
        config = read_json(checkpoint, "config.json", _Seeing, progress).text_config
    elif architecture in (*ARCHITECTURES, "llama"):
        config = read_json(checkpoint, "config.json", Config, progress)
    else:
        raise unsupported(
            checkpoint, f"its architecture is {architecture}, not Llama, SmolVLM or BERT"
        )
    if config.hidden_act != "silu":
        raise unsupported(checkpoint, f"its activation is {config.hidden_act}, not silu")
    return config


def read_generation(checkpoint: Checkpoint, progress: Progress) -> Generation:
    if (name := "generation_config.json") not in checkpoint.names:
        return Generation()
    return read_json(checkpoint, name, Generation, progress)


def read_tensors(checkpoint: Checkpoint, progress: Progress) -> dict[str, Tensor]:
    names = ["model.safetensors"]
    if (index := "model.safetensors.index.json") in checkpoint.names:
        names = sorted(set(read_json(checkpoint, index, _Index, progress).weight_map.values()))
    elif names[0] not in checkpoint.names:
        raise unsupported(checkpoint, f"it has neither {names[0]} nor {index}")
    for name in names:
        if name not in checkpoint.names:
            raise UsageError(f"{checkpoint.label} lacks {name}, one of its shards. Fetch it.")
    tensors = {}
    for name in names:
        tensors.update(_read_header(checkpoint, checkpoint.get(name, progress)))
    return tensors


def _read_header(checkpoint: Checkpoint, path: Path) -> dict[str, Tensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(512)
        length = int.from_bytes(start[:8], "little")
        file.seek(8)
        try:
            header = file.read(length) if length <= MAX_HEADER else b""
            entries = msgspec.json.decode(header, type=dict[str, _Entry | None])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            cause = diagnose(start) or "its header is damaged or cut short. Download it again."
            raise UsageError(f"{path} is not a safetensors file: {cause}") from error
    tensors = {}
    for name, entry in entries.items():
        if name == "__metadata__" or name.endswith("position_ids") or entry is None:
            continue
        if entry.dtype not in ELEMENTS:
            raise unsupported(checkpoint, f"{name} has the type {entry.dtype}")
        begin, end = (8 + length + offset for offset in entry.data_offsets)
        if end > size:
            raise UsageError(
                f"{path} is truncated: it has {size:,} bytes, and {name} ends at {end:,}. "
                "Download it again."
            )
        if begin < 0 or end - begin != math.prod(entry.shape) * int(ELEMENTS[entry.dtype][2]):
            raise UsageError(f"{path} is damaged: the size of {name} does not match its shape.")
        tensors[name] = Tensor(path, begin, entry.dtype, entry.shape)
    return tensors
