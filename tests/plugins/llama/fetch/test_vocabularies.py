"""Imported tokenizers give what `tokenizers` gives. `.ci/long reference` compares far more."""
# ruff: noqa: SIM905

import struct
from functools import partial

import gguf
import pytest

import tiny_bert
from plugins.llama.fetch.test_importer import TOKENIZER, checkpoint
from stagemesh import UsageError
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.fetch import refs
from stagemesh_llama.text.native import NativeText

PIECES = [*tiny_bert.WORDS[:5], *"a b ##a ##b A É é e i ##\u0307 = ; 中 ##中 ##▁ ##\u200b".split()]
PIECES += "\u1109 ##\u1161 ##\u116e ##\u11ab 사 क ##ा ##ो ##ु".split()


def imported(folder):
    (path,) = refs.fetch(str(folder), ModelStore(folder.parent / "store"), lambda *_: None)
    return NativeText(path, None)


def word_pieces(folder, text, normalizer, added=()):
    words = PIECES + [token["content"] for token in added]
    marks = [{"id": n, "content": words[n], "special": True} for n in range(5)]
    tokenizer = {
        "model": {
            "vocab": {word: n for n, word in enumerate(PIECES)},
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 4,
        },
        "normalizer": {"type": "BertNormalizer"} | normalizer,
        "added_tokens": marks + [token | {"id": words.index(token["content"])} for token in added],
    }
    tiny_bert.write(folder / "model", "cls_token", {"tokenizer.json": tokenizer})
    (tokens,) = imported(folder / "model").encode_inputs([text], None)
    return " ".join(words[token] for token in tokens[1:-1])


@pytest.mark.parametrize(
    ("normalizer", "text", "right"),
    [
        ({}, "사 순", "\u1109 ##\u1161 \u1109 ##\u116e ##\u11ab"),
        ({}, "का को कु", "क ##ा क ##ो क"),
        ({}, "É ≠ \u037e a\u20e3", "e = ; [UNK]"),
        ({}, "a\u200bb\x0ba\x85b\u2003b", "a ##b ##a ##b b"),
        ({}, "a中b a▁b ▁ ax aaaaa", "a 中 b a ##▁ ##b [UNK] [UNK] [UNK]"),
        ({"lowercase": False}, "A É 사", "A É 사"),
        ({"strip_accents": False}, "É İ", "é i ##\u0307"),
        ({"clean_text": False}, "a\u200b\x0bb", "a ##\u200b b"),
        ({"handle_chinese_chars": False}, "a中b", "a ##中 ##b"),
    ],
)
def test_word_pieces(tmp_path, normalizer, text, right):
    assert word_pieces(tmp_path, text, normalizer) == right


def test_added_tokens_are_found_in_the_text_as_written_or_as_normalized(tmp_path):
    added = [{"content": "Xy"}, {"content": "Z", "normalized": False}]
    assert word_pieces(tmp_path, "aXÝb aZb z", {}, added) == "a Xy b a Z b [UNK]"


@pytest.mark.parametrize(("word", "right"), [("▁A", 5), ("▁b", 4)])
def test_an_early_converters_file_is_cased_if_its_words_are(tmp_path, word, right):
    """It has no word on case, nor on the marks around a pair."""
    writer = gguf.GGUFWriter(tmp_path / "early.gguf", "bert")
    writer.add_tokenizer_model("bert")
    writer.add_token_list(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁a", word])
    writer.add_token_types([3, 3, 3, 3, 1, 1])
    for name, token in {"unknown": 1, "bos": 2, "seperator": 3, "mask": 0}.items():
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", token)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    text = NativeText(tmp_path / "early.gguf", None)
    assert text.encode_inputs(["A"], "a") == [[2, 4, 3, right, 3]]
    assert text.encode("a[SEP]A", add_special=True, parse_special=True) == [2, 4, 3, right, 3]


def write(folder, files):
    (folder := folder / "model").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def sentencepiece(folder, steps):
    """Of the pieces <unk>, <s>, </s>, ▁, a, ▁a and ▁▁. `</s>` swallows the space after it."""
    model = b"\x12\x02\x18\x02"
    for number, text in enumerate(("<unk>", "<s>", "</s>", "▁", "a", "▁a", "▁▁")):
        piece = struct.pack("BB", 10, len(text.encode())) + text.encode()
        piece += struct.pack("<Bf", 21, -number)
        model += struct.pack("BB", 10, len(piece)) + piece
    added = [{"id": 1, "content": "<s>"}, {"id": 2, "content": "</s>", "rstrip": True}]
    tokenizer = {"added_tokens": [token | {"special": True} for token in added]} | steps
    return imported(
        write(folder, checkpoint({"tokenizer.model": model, "tokenizer.json": tokenizer}))
    )


PREPEND = [{"type": "Prepend"}, {"type": "Replace", "pattern": {"String": " "}}]


@pytest.mark.parametrize(
    ("scheme", "right"),
    [
        (None, [5, 1, 5, 1, 3, 5, 2, 5]),
        ("always", [5, 1, 5, 1, 5, 2, 5]),
        ("first", [5, 1, 4, 1, 5, 2, 4]),
        ("never", [4, 1, 4, 1, 5, 2, 4]),
    ],
)
def test_sentencepiece_adds_the_spaces_that_its_tokenizer_json_does(tmp_path, scheme, right):
    steps = {"normalizer": {"type": "Sequence", "normalizers": PREPEND}}
    if scheme:
        steps = {"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": scheme}}
    encode = partial(sentencepiece(tmp_path, steps).encode, add_special=False, parse_special=True)
    assert encode("a<s>a<s> a</s> \u3000a") == right


@pytest.mark.parametrize(("merges", "right"), [(["▁ a", "▁ ▁"], [3, 5]), (["▁ ▁", "▁ a"], [6, 4])])
def test_sentencepiece_merges_in_the_order_of_its_tokenizer_json(tmp_path, merges, right):
    text = sentencepiece(tmp_path, {"model": {"merges": merges}})
    assert text.encode(" a", add_special=False, parse_special=False) == right


def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"unlike Llama's \(NFKC\)"):
        sentencepiece(tmp_path, {"normalizer": {"type": "NFKC"}})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": TOKENIZER["model"] | {"ignore_merges": True}}, "splits text unlike"),
        ({"added_tokens": [{"id": 3, "content": "ba", "single_word": True}]}, "whole word"),
    ],
)
def test_so_is_one_of_byte_pairs(tmp_path, change, cause):
    with pytest.raises(UsageError, match=cause):
        imported(write(tmp_path, checkpoint({"tokenizer.json": TOKENIZER | change})))
