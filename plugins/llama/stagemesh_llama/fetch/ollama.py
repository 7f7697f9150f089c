"""Ollama's manifests, which are the same in its store and in its registry."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from stagemesh import Adapter, Message, Preset, RequestError, UsageError
from stagemesh_llama.fetch.files import MOST_TEXT_BYTES, read_small

WEIGHTS = ("model", "projector", "adapter")
TEXTS = ("system", "params", "messages")
_TEMPLATE = "The template is not used: it is in Go, so the GGUF file's own takes its place."
_NOTES = {
    "template": _TEMPLATE,
    "prompt": _TEMPLATE,
    "draft": "The draft model is not used. Name one with --speculative-draft-model.",
}

T = TypeVar("T")


class Layer(Struct, frozen=True, rename="camel"):
    media_type: str
    digest: Annotated[str, Meta(pattern=r"\Asha256[:-][0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(ge=0)]
    parent: str = field(name="from", default="")

    @property
    def kind(self) -> str:
        return self.media_type.removeprefix("application/vnd.ollama.image.")

    @property
    def sha256(self) -> str:
        return self.digest[-64:]


class Manifest(Struct, frozen=True):
    layers: tuple[Layer, ...] | None

    def of(self, *kinds: str) -> list[Layer]:
        return [layer for layer in self.layers or () if layer.kind in kinds]

    @property
    def model(self) -> Layer:
        return self.of("model")[0]


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""


def read_manifest(path: Path, name: str) -> Manifest:
    """Refuses one that is not of a GGUF file."""
    manifest = _decoded(path, Manifest, f"The manifest of {name}")
    if not manifest.layers:
        raise UsageError(f"{name} has no weights: it is one that runs in Ollama's cloud.")
    if len(manifest.of("model")) != 1:
        form = "tensors for MLX" if manifest.of("tensor") else "not one GGUF file"
        raise UsageError(f"The weights of {name} are {form}. Pull a GGUF of it from the hub.")
    for layer in manifest.of(*TEXTS):
        if layer.size > MOST_TEXT_BYTES:
            raise UsageError(
                f"The {layer.kind} layer of {name} has {layer.size:,} bytes: too many."
            )
    return manifest


def preset_of(
    name: str, manifest: Manifest, blob: Callable[[Layer], Path]
) -> tuple[Preset, tuple[str, ...]]:
    """It names no model yet. With it comes a sentence for each part that is of no use here."""
    preset, notes = Preset(name=name, model=""), []
    for layer in manifest.layers or ():
        what = f"The {layer.kind} layer of {name}"
        match layer.kind:
            case "system":
                preset = replace(preset, system=read_small(blob(layer)).decode(errors="replace"))
            case "messages":
                turns = _decoded(blob(layer), list[_Turn], what)
                preset = replace(preset, messages=tuple(Message(t.role, t.content) for t in turns))
            case "adapter":
                preset = replace(preset, adapters=(*preset.adapters, Adapter(str(blob(layer)))))
            case "params":
                for key, value in _decoded(blob(layer), dict[str, object], what).items():
                    try:
                        preset, unused = preset.tuned({key: value})
                    except RequestError as error:
                        unused = [str(error)]
                    notes += unused
            case "projector" if layer is not manifest.of("projector")[0]:
                notes.append("Only the first projector is used.")
            case kind if kind not in (*WEIGHTS, "license"):
                notes.append(_NOTES.get(kind, f"The {kind[:80]} layer is not used."))
    return preset, tuple(dict.fromkeys(notes))


def _decoded(path: Path, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(read_small(path).decode("utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{what} is not as Ollama writes it: {error}.") from error
