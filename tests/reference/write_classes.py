"""Prints plugins/llama/native/text/wordpiece_classes.h, from what the `tokenizers` package does."""

import textwrap
import unicodedata

from tokenizers import normalizers, pre_tokenizers

HEAD = """\
// Written by tests/reference/write_classes.py. BERT sorts characters by an older Unicode
// than llama.cpp's. Each list has the code points at which a class starts and ends, in turn.
#pragma once

#include <cstdint>

namespace stagemesh {
"""


def only(step):
    off = dict.fromkeys(("clean_text", "handle_chinese_chars", "strip_accents", "lowercase"), False)
    return normalizers.BertNormalizer(**off | {step: True}).normalize_str


def edges(test):
    inside = False
    for point in range(0x110001):
        character = chr(min(point, 0x10FFFF))
        valid = point <= 0x10FFFF and unicodedata.category(character) != "Cs"
        if inside != (inside := valid and test(character)):
            yield point


clean, space, strip = map(only, ("clean_text", "handle_chinese_chars", "strip_accents"))
split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
print(HEAD)
for name, test in {
    "UNCLEAN": lambda character: not clean(character),
    "CHINESE": lambda character: len(space(character)) == 3,
    "ACCENTS": lambda character: not strip(character),
    "PUNCTUATION": lambda character: len(split(f"a{character}a")) == 3,
}.items():
    points = textwrap.wrap(" ".join(f"0x{point:X}," for point in edges(test)), 116)
    print(f"constexpr uint32_t {name}[] = {{", *points, sep="\n    ", end="\n};\n\n")
print("}  // namespace stagemesh")
