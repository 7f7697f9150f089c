"""The projector of a SmolVLM checkpoint: a SigLIP encoder, and one matrix after it."""

from collections.abc import Iterator

import gguf
from msgspec import Struct

from stagemesh import Progress
from stagemesh_llama.fetch.importer.checkpoint import (
    Checkpoint,
    Config,
    Count,
    Tensor,
    read_json,
    read_tensors,
    unsupported,
)
from stagemesh_llama.fetch.importer.weights import Weight, pair

_ENCODER, _CONNECTOR = "model.vision_model.", "model.connector."


class _Encoder(Struct, frozen=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Whole(Struct, frozen=True):
    text_config: Config
    vision_config: _Encoder
    scale_factor: Count = 2


class _Size(Struct, frozen=True):
    longest_edge: Count


class _Preprocessor(Struct, frozen=True):
    size: _Size
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]


def of_the_text(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of the language model, by the names that they have in a Llama checkpoint."""
    return {
        name.replace("model.text_model.", "model."): tensor
        for name, tensor in tensors.items()
        if not name.startswith((_ENCODER, _CONNECTOR))
    }


def describe(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, progress: Progress
) -> list[tuple[Weight, Tensor]]:
    config = read_json(checkpoint, "config.json", _Whole, progress)
    pixels = read_json(checkpoint, "preprocessor_config.json", _Preprocessor, progress)
    encoder = config.vision_config
    if encoder.hidden_act != "gelu_pytorch_tanh":
        raise unsupported(checkpoint, f"its image encoder's activation is {encoder.hidden_act}")
    writer.add_string("clip.projector_type", "idefics3")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    sizes = {
        "projection_dim": config.text_config.hidden_size,
        "image_size": encoder.image_size,
        "patch_size": encoder.patch_size,
        "embedding_length": encoder.hidden_size,
        "feed_forward_length": encoder.intermediate_size,
        "block_count": encoder.num_hidden_layers,
        "attention.head_count": encoder.num_attention_heads,
        "projector.scale_factor": config.scale_factor,
        "preproc_image_size": pixels.size.longest_edge,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", encoder.layer_norm_eps)
    writer.add_array("clip.vision.image_mean", pixels.image_mean)
    writer.add_array("clip.vision.image_std", pixels.image_std)
    tensors = read_tensors(checkpoint, progress).items()
    own = {name: tensor for name, tensor in tensors if name.startswith((_ENCODER, _CONNECTOR))}
    return pair(checkpoint, _expected(config), own, "SmolVLM")


def _expected(config: _Whole) -> Iterator[tuple[str, Weight]]:
    encoder = config.vision_config
    width, inner, patch = encoder.hidden_size, encoder.intermediate_size, encoder.patch_size

    def with_bias(theirs: str, ours: str, *shape: int) -> Iterator[tuple[str, Weight]]:
        yield (
            f"{_ENCODER}{theirs}.weight",
            Weight(f"v.{ours}.weight", shape, unrounded=len(shape) > 2),
        )
        yield f"{_ENCODER}{theirs}.bias", Weight(f"v.{ours}.bias", shape[:1])

    yield from with_bias("embeddings.patch_embedding", "patch_embd", width, 3, patch, patch)
    places = Weight(
        "v.position_embd.weight", ((encoder.image_size // patch) ** 2, width), unrounded=True
    )
    yield f"{_ENCODER}embeddings.position_embedding.weight", places
    for layer in range(encoder.num_hidden_layers):
        for theirs, ours, shape in (
            *((f"layer_norm{n}", f"ln{n}", (width,)) for n in (1, 2)),
            *((f"self_attn.{n}_proj", f"attn_{n}", (width, width)) for n in ("q", "k", "v", "out")),
            ("mlp.fc1", "ffn_up", (inner, width)),
            ("mlp.fc2", "ffn_down", (width, inner)),
        ):
            yield from with_bias(f"encoder.layers.{layer}.{theirs}", f"blk.{layer}.{ours}", *shape)
    yield from with_bias("post_layernorm", "post_ln", width)
    merged = config.text_config.hidden_size, width * config.scale_factor**2
    yield f"{_CONNECTOR}modality_projection.proj.weight", Weight("mm.model.fc.weight", merged)
