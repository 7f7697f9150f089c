"""Tiny random models that can see, one for each way in which an image enters a model."""

import base64
import io

import gguf
import numpy as np
from PIL import Image

from harness import tiny_models
from harness.tiny_models import WIDTH

EYE, PATCH, SIDE = 32, 4, 32
"""The encoder's width, and the pixels along a patch and along a tile."""


def tiled(folder):
    """As SmolVLM: several tiles, with tokens between them."""
    words = "\n\n", "<fake_token_around_image>", "<global-img>"
    model = tiny_models.dense(folder / "tiled.gguf", words=words)
    keys = {"projector.scale_factor": 2, "preproc_image_size": 2 * SIDE}
    return _beside(model, "idefics3", keys, {"mm.model.fc.weight": (WIDTH, 4 * EYE)})


def two_way(folder):
    """As Gemma 3: an image's rows attend to each other. It has more than a CPU's usual frame."""
    model = tiny_models.sliding(folder / "two_way.gguf")
    own = {"mm.input_projection.weight": (EYE, WIDTH), "mm.soft_emb_norm.weight": (EYE,)}
    return _beside(model, "gemma3", {"projector.scale_factor": 1}, own, side=48)


def deep(folder):
    """As Qwen3-VL: positions on several axes, and features that enter later layers too."""
    keys = {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 2}
    return _with_axes(tiny_models.dense(folder / "deep.gguf", keys, "qwen3vl"), 2)


def hybrid(folder):
    """As Qwen3.5: positions on several axes, recurrent state and an MTP head."""
    return _with_axes(tiny_models.hybrid_with_mtp(folder / "hybrid.gguf"), 0)


KINDS = {kind.__name__: kind for kind in (tiled, two_way, deep, hybrid)}


def _with_axes(model, deep_layers):
    own = {"v.patch_embd.weight.1": (EYE, 3, PATCH, PATCH)}
    own |= _linear("mm.0", EYE, 4 * EYE) | _linear("mm.2", WIDTH, EYE)
    for layer in range(2):
        own |= _linear(f"v.blk.{layer}.attn_qkv", 3 * EYE, EYE)
    for name in (f"v.deepstack.{layer}" for layer in range(deep_layers)):
        own |= _linear(f"{name}.norm", 4 * EYE) | _linear(f"{name}.fc1", EYE, 4 * EYE)
        own |= _linear(f"{name}.fc2", WIDTH, EYE)
    keys = {"spatial_merge_size": 2, "image_max_pixels": 128 * 128}
    return _beside(model, "qwen3vl_merger", keys, own)


def _linear(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _beside(model, kind, keys, own, side=SIDE):
    """Writes the projector where a node will find it, and returns both paths."""
    path = model.with_name(f"mmproj-{model.name}")
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", kind)
    for flag in ("has_vision_encoder", "use_gelu"):
        writer.add_bool(f"clip.{flag}", True)
    sizes = {"embedding_length": EYE, "feed_forward_length": 2 * EYE, "block_count": 2}
    sizes |= {"projection_dim": WIDTH, "attention.head_count": 2}
    for key, value in (sizes | {"image_size": side, "patch_size": PATCH} | keys).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)

    shapes = _linear("v.patch_embd", EYE, 3, PATCH, PATCH) | _linear("v.post_ln", EYE)
    shapes["v.position_embd.weight"] = (side // PATCH) ** 2, EYE
    for block in ("v.blk.0", "v.blk.1"):
        for part in ("out",) if f"{block}.attn_qkv.weight" in own else ("q", "k", "v", "out"):
            shapes |= _linear(f"{block}.attn_{part}", EYE, EYE)
        shapes |= _linear(f"{block}.ln1", EYE) | _linear(f"{block}.ln2", EYE)
        shapes |= _linear(f"{block}.ffn_up", 2 * EYE, EYE)
        shapes |= _linear(f"{block}.ffn_down", EYE, 2 * EYE)
    rng = np.random.default_rng(1)
    for name, shape in (shapes | own).items():
        values = rng.standard_normal(shape) / np.prod(shape[1:] or 100) ** 0.5
        is_scale = len(shape) == 1 and name.endswith("weight")
        writer.add_tensor(name, (values + is_scale).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model, path


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(seed=0, size=(56, 40)):
    """A PNG file of coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return file_of(Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST))


def url_of(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def part_of(file):
    return {"type": "image_url", "image_url": {"url": url_of(file)}}


TWO = noise(1), noise(2, (120, 128))
_TEXTS = [{"type": "text", "text": words} for words in ("w1 w2", "w5", "w6 w7")]
ASKED = [_TEXTS[0], part_of(TWO[0]), _TEXTS[1], part_of(TWO[1]), _TEXTS[2]]
GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": True, "top_logprobs": 3}


def chances(answer):
    tokens = answer["choices"][0]["logprobs"]["content"]
    return [top["logprob"] for token in tokens for top in token["top_logprobs"]]
