"""Follows a constraint as the last stage does, with no model."""

import re

import gguf
import numpy as np

from harness import upstream
from stagemesh_llama.binding import checked, ffi, library, text
from stagemesh_llama.text.native import NativeText

END = 258
_OFTEN = b'"}],'


def in_bytes(folder, name):
    """A template, with a token for each byte and one for each of its markers."""
    source = upstream.template(name).read_text("utf-8")
    markers = sorted({*re.findall(r'<\|[a-z_"]+\|?>|<\w+\|>|</?think>|</?tool_call>', source)})
    spare = iter(range(256, 512))  # GPT-2 spells a byte that cannot be seen with one of these
    letters = [
        c if c.isprintable() and c != " " else chr(next(spare)) for c in map(chr, range(256))
    ]
    writer = gguf.GGUFWriter(path := folder / f"{name}.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, "ab", "<s>", "<END>", *markers])
    writer.add_token_types([1] * 257 + [3, 3] + [4] * len(markers))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(END - 1)
    writer.add_eos_token_id(END)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return NativeText(path, source)


class Walk:
    def __init__(self, native_text, constraint, budget=-1):
        self._text = native_text
        self._handle = native_text.constraint(constraint.encode(), budget)

    def take(self, token):
        """Accepts the token if it is allowed."""
        allowed = checked(library().sm_constraint_allows(self._handle, token)) == 1
        return allowed and checked(library().sm_constraint_accept(self._handle, token))

    def mask(self, banned=()):
        """Whether each token is allowed."""
        logits = np.zeros(self._text.facts.size, np.float32)
        logits[list(banned)] = -np.inf
        checked(library().sm_constraint_mask(self._handle, ffi.from_buffer("float[]", logits)))
        return logits > -np.inf

    def forced(self):
        listed = text(checked(library().sm_constraint_forced(self._handle)))
        return [int(token) for token in listed.strip("[]").split(",") if token]

    def says(self, words, *, ends=True):
        """Whether this text is allowed next, and then the end."""
        tokens = self._text.encode(words, add_special=False, parse_special=True)
        return all(map(self.take, [*tokens, *[min(self._text.facts.ends)] * ends]))


def wander(take, pieces, end, dice, limit=1500):
    """A random answer of ASCII characters, or None if it is not over within the limit."""
    letters = {piece: token for token, piece in enumerate(pieces[:4096]) if len(piece) == 1}
    usual = [(piece, token) for piece, token in letters.items() if b" " <= piece <= b"~"]
    often = [(piece, token) for piece, token in usual if piece in _OFTEN]
    answer = b""
    while len(answer) < limit:
        if take(end):
            return answer.decode()
        start = dice.randrange(len(usual))
        tried = (
            dice.sample(often, len(often) * (dice.random() < 0.4)) + usual[start:] + usual[:start]
        )
        if not (taken := next((piece for piece, token in tried if take(token)), None)):
            break
        answer += taken
    return None
