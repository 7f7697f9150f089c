"""Each kind of checkpoint that is imported: from the hub, or random with a real vocabulary."""

import json
import shutil
from pathlib import Path

import gguf
import torch
import transformers
from huggingface_hub import snapshot_download
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from harness import upstream

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.15}


def download(repo, weights=True):
    wanted = ["*.json", "*.txt", *["model.safetensors"] * weights]
    return Path(snapshot_download(repo, allow_patterns=wanted))


def tokenizer_of(repo):
    return Tokenizer.from_file(str(download(repo, weights=False) / "tokenizer.json"))


def random_model(folder, tokenizer, kind="LlamaForCausalLM", **config):
    torch.manual_seed(0)
    build = getattr(transformers, kind)
    config = SIZES | {"vocab_size": tokenizer.get_vocab_size()} | config
    model = build(build.config_class(**config))
    with torch.no_grad():
        for values in model.parameters():
            if values.ndim == 1:  # or biases would be zero, and norms one
                values += torch.randn_like(values) / 8
    model.half().save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def with_added(tokenizer):
    tokenizer.add_tokens(["Covid", AddedToken("<e1>", normalized=False)])
    left, right = AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)
    tokenizer.add_special_tokens([left, right])
    return tokenizer


def bert(folder, repo, longest=100, added=False, **normalizing):
    tokenizer = tokenizer_of(repo)
    tokenizer.model.max_input_chars_per_word = longest
    if normalizing:
        tokenizer.normalizer = normalizers.BertNormalizer(**normalizing)
    return random_model(folder, with_added(tokenizer) if added else tokenizer, "BertModel")


def _vocabulary(name):
    fields = gguf.GGUFReader(upstream.vocabulary(name)).fields
    return lambda key: fields[f"tokenizer.ggml.{key}"].contents()


def llama3(folder, ignore_merges):
    read = _vocabulary("llama-bpe")
    words = {text: n for n, text in enumerate(read("tokens")[:128000])}
    merges = [tuple(merge.split(" ")) for merge in read("merges")]
    tokenizer = Tokenizer(models.BPE(words, merges, ignore_merges=ignore_merges))
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytewise])
    tokenizer.add_special_tokens(read("tokens")[128000:])
    first = "<|begin_of_text|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A", None, [(first, 128000)])
    (folder := random_model(folder, tokenizer)).joinpath("tokenizer_config.json").write_text(
        json.dumps({"bos_token": first})
    )
    return folder


def sentencepiece(folder, scheme, added=False, merges_by_id=False):
    """Llama 2's vocabulary. A `scheme` is Metaspace's, or None for Llama 2's own normalizer."""
    read, model = _vocabulary("llama-spm"), sentencepiece_model_pb2.ModelProto()
    for text, score, kind in zip(*map(read, ("tokens", "scores", "token_type")), strict=True):
        model.pieces.add(piece=text, score=score, type=kind)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = "BPE", True
    model.normalizer_spec.name, model.normalizer_spec.remove_extra_whitespaces = "identity", False
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    if not merges_by_id:  # as transformers 4 listed them
        words, scores = tokenizer.get_vocab(), {piece.piece: piece.score for piece in model.pieces}
        tokenizer.model = models.BPE(words, generate_merges(words, scores), byte_fallback=True)
    if scheme:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return random_model(folder, with_added(tokenizer) if added else tokenizer)


def with_pooling(folder, repo, mode):
    shutil.copytree(download(repo), folder)
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    return folder
