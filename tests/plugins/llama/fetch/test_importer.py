import hashlib
import json
import struct

import gguf
import numpy as np
import pytest

from plugins.llama.chains import GREEDY, Chain, resolve
from stagemesh import UsageError, Window
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.fetch import refs
from stagemesh_llama.fetch.importer import conversion
from stand_in_hub import StandInHub

WIDTH, HEAD, TOKENS = 256, 64, 8
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": TOKENS,
    "tie_word_embeddings": True,
    "eos_token_id": 4,
}
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    "added_tokens": [
        {"id": 3, "content": "<s>", "special": True},
        {"id": 4, "content": "<|end|>"},
        {"id": 5, "content": "<think>"},
    ],
    "pre_tokenizer": {"type": "ByteLevel"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    },
}
SHAPES = {
    "model.embed_tokens": (TOKENS, WIDTH),
    "model.norm": (WIDTH,),
    **{f"model.layers.0.{n}_layernorm": (WIDTH,) for n in ("input", "post_attention")},
    **{f"model.layers.0.self_attn.{n}_proj": (WIDTH, WIDTH) for n in "qo"},
    **{f"model.layers.0.self_attn.{n}_proj": (2 * HEAD, WIDTH) for n in "kv"},
    **{f"model.layers.0.mlp.{n}_proj": (WIDTH, WIDTH) for n in ("gate", "up", "down")},
}
# Sixty-fourths up to 2 are exact in every type that a checkpoint may use.
WEIGHTS = {
    f"{name}.weight": np.random.default_rng(seed).integers(-127, 128, shape).astype("f4") / 64
    for seed, (name, shape) in enumerate(SHAPES.items())
}


def safetensors(weights, dtype="BF16"):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        stored = {"BF16": (values.view("u4") >> 16).astype("u2"), "F16": values.astype("f2")}
        data = stored.get(dtype, values).tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def checkpoint(changes=None, **config):
    """A tiny checkpoint's files. A change to None leaves that file out."""
    files = {
        "config.json": CONFIG | config,
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"bos_token": "<s>"},
        "chat_template.jinja": b"{{ messages }}\n{{ tools }}",
        "model.safetensors": safetensors(WEIGHTS),
    } | (changes or {})
    return {
        name: json.dumps(content, indent=1).encode() if isinstance(content, dict) else content
        for name, content in files.items()
        if content is not None
    }


def sharded(dtype="BF16"):
    places = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(WEIGHTS)}
    parts = {
        part: safetensors({n: w for n, w in WEIGHTS.items() if places[n] == part}, dtype)
        for part in places.values()
    }
    index = {"model.safetensors.index.json": {"weight_map": places}}
    return parts | index | {"model.safetensors": None}


@pytest.fixture
def imported(tmp_path):
    def imported(files, suffix=""):
        folder = tmp_path / f"mon modèle {len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (path,) = refs.fetch(f"{folder}{suffix}", ModelStore(tmp_path / "store"), lambda *_: None)
        return path

    return imported


def read(path):
    reader = gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


def test_smol_has_the_tensors_that_upstreams_converter_writes(smol):
    """The digest is of the file that convert_hf_to_gguf.py --outtype q8_0 wrote."""
    digest = hashlib.sha256()
    for tensor in sorted(gguf.GGUFReader(smol).tensors, key=lambda tensor: tensor.name):
        digest.update(tensor.name.encode() + tensor.data.tobytes())
    assert digest.hexdigest() == "da147c6d86be36fe2109743f76a74101425edd35cfbbb7808d4cb60fcb4dc769"


def test_rotary_rows_are_paired_within_each_head(imported, monkeypatch):
    monkeypatch.setattr(conversion, "CHUNK_ELEMENTS", 1)
    _, tensors = read(imported(checkpoint(), ":f16"))
    keys = WEIGHTS["model.layers.0.self_attn.k_proj.weight"]
    rows = tensors["blk.0.attn_k.weight"].data
    assert (rows[[0, 1, 2, HEAD, HEAD + 1]] == keys[[0, 32, 1, HEAD, HEAD + 32]]).all()
    assert (tensors["token_embd.weight"].data == WEIGHTS["model.embed_tokens.weight"]).all()
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    assert "output.weight" not in tensors


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_shards_and_types_do_not_change_the_file(imported, dtype):
    assert imported(checkpoint(sharded(dtype))).read_bytes() == imported(checkpoint()).read_bytes()


def test_files_saved_on_windows_do_not_change_the_file(imported):
    clean = checkpoint()
    saved = {
        name: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") if "safet" not in name else text
        for name, text in clean.items()
    }
    assert imported(saved).read_bytes() == imported(clean).read_bytes()


def test_q4_k_m_comes_from_llama_cpps_quantizer(imported):
    path = imported(checkpoint(), ":q4_k_m")
    up = read(path)[1]["blk.0.ffn_up.weight"]
    error = gguf.dequantize(up.data, up.tensor_type) - WEIGHTS["model.layers.0.mlp.up_proj.weight"]
    assert up.tensor_type.name == "Q4_K"
    assert np.abs(error).max() < 0.25
    assert not list(path.parent.glob("*.f16"))


def test_llama3_scaling_divides_only_the_slow_frequencies(imported):
    scaling = {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8192}
    _, tensors = read(imported(checkpoint(rope_scaling=scaling, rope_theta=500000)))
    factors = tensors["rope_freqs.weight"].data.tolist()
    assert factors == pytest.approx([1] * 15 + [1.651329, 3.292263, 9.666730] + [32] * 14, 1e-5)


def test_yarn_scaling_is_carried_over(imported):
    rope = {"type": "yarn", "factor": 4, "beta_fast": 16, "rope_theta": 5e4}
    fields, _ = read(imported(checkpoint(rope_parameters=rope)))
    keys = ("freq_base", "scaling.type", "scaling.factor", "scaling.yarn_beta_fast")
    assert [fields[f"llama.rope.{key}"] for key in keys] == [5e4, "yarn", 4, 16]


def test_yarns_settings_reach_the_logits(imported, tmp_path):
    small = {name: w if w.ndim == 1 else w / 16 for name, w in WEIGHTS.items()}

    def logits(**settings):
        rope = {"type": "yarn", "factor": 4} | settings
        path = imported(checkpoint({"model.safetensors": safetensors(small)}, rope_scaling=rope))
        window = Window(0, 0, 0, [0, 1, 2, 2, 5] * 12, 1, GREEDY)
        return np.frombuffer(Chain(resolve(path, tmp_path / "store")).logits(window)[0], "f4")

    usual = pytest.approx(logits(), abs=1e-3)
    assert logits(attention_factor=1 + np.log(4).item() / 10, beta_fast=32) == usual
    assert logits(mscale=2, mscale_all_dim=2) == pytest.approx(logits(attention_factor=1))
    assert logits(attention_factor=1) != usual
    assert logits(beta_fast=200) != usual


def test_added_tokens_keep_their_kinds_and_roles(imported):
    fields, _ = read(imported(checkpoint()))
    kinds = [gguf.TokenType(kind).name for kind in fields["tokenizer.ggml.token_type"]]
    assert kinds[2:7] == ["NORMAL", "CONTROL", "CONTROL", "USER_DEFINED", "UNUSED"]
    keys = ("merges", "bos_token_id", "eos_token_id", "add_bos_token")
    assert [fields[f"tokenizer.ggml.{key}"] for key in keys] == [["a b"], 3, 4, True]


def test_a_sentencepiece_model_gives_pieces_and_scores(imported):
    unknown = b"\x0a\x09" + b"\x0a\x05<unk>" + b"\x18\x02"
    word = b"\x0a\x0b" + b"\x0a\x04" + "▁a".encode() + b"\x15" + struct.pack("<f", -2.5)
    is_bpe = b"\x12\x02\x18\x02"
    files = {"tokenizer.model": unknown + word + is_bpe, "tokenizer.json": None}
    fields, _ = read(imported(checkpoint(files)))
    lists = [fields[f"tokenizer.ggml.{key}"][:2] for key in ("tokens", "scores", "token_type")]
    assert lists == [["<unk>", "▁a"], [0, -2.5], [2, 1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (checkpoint(architectures=["Qwen3ForCausalLM"]), "Qwen3ForCausalLM.*convert_hf_to_gguf"),
        (checkpoint(quantization_config={"bits": 4}), "already quantized"),
        (checkpoint(rope_scaling={"type": "dynamic"}), "dynamic.*convert_hf_to_gguf"),
        (checkpoint(tie_word_embeddings=False), "lacks lm_head.weight"),
        (checkpoint(num_key_value_heads=4), "k_proj.weight has the shape"),
        (checkpoint(hidden_size="wide"), "config.json.*hidden_size"),
        (checkpoint(architectures=3), "config.json.*architectures"),
        (checkpoint(vocab_size=4), "vocab_size is 4"),
        (checkpoint({"config.json": None}), "no config.json"),
        (checkpoint({"config.json": b"<html>"}), "config.json.*web page"),
        (checkpoint({"model.safetensors": None}), "neither model.safetensors"),
        (checkpoint({"model.safetensors": safetensors(WEIGHTS)[:-1]}), "safetensors is truncated"),
        (checkpoint({"model.safetensors": safetensors(WEIGHTS)[:99]}), "cut short"),
        (checkpoint({"model.safetensors": b"version https://git-lfs.github.com"}), "git lfs pull"),
        (checkpoint({"model.safetensors": safetensors(WEIGHTS, "I32")}), "the type I32"),
        (checkpoint(sharded() | {"part-1.safetensors": None}), "lacks part-1.safetensors"),
        (checkpoint({"tokenizer.model": b"\x0a\x09"}), "tokenizer.model.*cut short"),
        (
            checkpoint({"tokenizer.json": TOKENIZER | {"pre_tokenizer": {"type": "Whitespace"}}}),
            "splits text unlike.*convert_hf_to_gguf",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_that_cannot_be_imported_is_refused(imported, tmp_path, files, message):
    with pytest.raises(UsageError, match=f"mon modèle.*{message}"):
        imported(files)
    assert not list((tmp_path / "store").glob("*/*"))


def test_a_repository_is_refused_before_its_weights_are_downloaded(tmp_path, monkeypatch):
    with StandInHub() as hub:
        hub.redirect(monkeypatch, tmp_path / "hf")
        hub.publish("acme/other", checkpoint(architectures=["MambaForCausalLM"]))
        hub.publish("acme/llama", checkpoint(sharded()))
        store = ModelStore(tmp_path / "store")
        for ref, message in (("acme/other", "Mamba"), ("acme/llama:Q2_K", "Q8_0, F16, Q4_K_M")):
            with pytest.raises(UsageError, match=message):
                refs.fetch(ref, store, lambda *_: None)
        assert not [path for _, path in hub.requests if path.endswith(".safetensors")]
        paths = refs.fetch("acme/llama", store, lambda *_: None)
    assert refs.fetch("acme/llama", store, lambda *_: None) == paths


def test_the_recommended_sampling_is_carried_over(imported):
    given = {"temperature": 0.5, "top_k": 20, "top_p": 1, "min_p": None, "repetition_penalty": 1.25}
    fields, _ = read(imported(checkpoint({"generation_config.json": given | {"do_sample": True}})))
    found = {k.rpartition(".")[2]: v for k, v in fields.items() if "general.sampling" in k}
    assert found == {"temp": 0.5, "top_k": 20, "top_p": 1.0, "penalty_repeat": 1.25}


def seeing_checkpoint():
    encoder = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    encoder |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    parts = {"embeddings.patch_embedding": (32, 3, 4, 4), "post_layernorm": (32,)}
    layer = {f"self_attn.{n}_proj": (32, 32) for n in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (32,), "layer_norm2": (32,), "mlp.fc1": (64, 32), "mlp.fc2": (32, 64)}
    parts |= {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    shapes = {f"vision_model.{name}.weight": shape for name, shape in parts.items()}
    shapes |= {f"vision_model.{name}.bias": shape[:1] for name, shape in parts.items()}
    shapes["vision_model.embeddings.position_embedding.weight"] = 16, 32
    shapes["connector.modality_projection.proj.weight"] = WIDTH, 4 * 32
    weights = {f"model.{name}": np.full(shape, 0.5, "f4") for name, shape in shapes.items()}
    weights |= {name.replace("model.", "model.text_model."): w for name, w in WEIGHTS.items()}
    config = {"architectures": ["Idefics3ForConditionalGeneration"]}
    pixels = {"size": {"longest_edge": 32}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    return checkpoint(
        {
            "config.json": config | {"text_config": CONFIG, "vision_config": encoder},
            "preprocessor_config.json": pixels,
            "model.safetensors": safetensors(weights),
        }
    )


def test_smolvlm_is_a_llama_with_its_projector_as_a_side_file(tmp_path):
    store, made = ModelStore(tmp_path / "store"), {}
    for name, files in {"plain": checkpoint(), "seeing": seeing_checkpoint()}.items():
        (folder := tmp_path / name).mkdir()
        for file, content in files.items():
            (folder / file).write_bytes(content)
        paths = refs.fetch(str(folder), store, lambda *_: None)
        made[name] = paths[0].read_bytes(), refs.side_files(str(folder), paths, store)
    assert made["plain"] == (made["seeing"][0], {})

    (path,) = refs.fetch(made["seeing"][1]["mmproj"], store, lambda *_: None)
    projector = gguf.GGUFReader(path)
    assert projector.fields["clip.vision.image_std"].contents() == [0.25] * 3
    shapes = {tensor.name: tensor.data.shape for tensor in projector.tensors}
    assert (len(shapes), shapes["v.patch_embd.weight"]) == (22, (32, 3, 4, 4))
    with pytest.raises(UsageError, match="not MMPROJ"):
        refs.fetch(f"{tmp_path / 'plain'}:mmproj", store, lambda *_: None)
