"""Follows a constraint as the last stage does, with no model."""

import numpy as np

from stagemesh_llama.binding import checked, ffi, library, text

_OFTEN = b'"}],'


class Walk:
    def __init__(self, native_text, constraint):
        self._text = native_text
        self._handle = native_text.constraint(constraint.encode())

    def take(self, token):
        """Accepts the token if it is allowed."""
        allowed = checked(library().sm_constraint_allows(self._handle, token)) == 1
        return allowed and checked(library().sm_constraint_accept(self._handle, token))

    def mask(self, banned=()):
        """Whether each token is allowed."""
        logits = np.zeros(self._text.facts.size, np.float32)
        logits[list(banned)] = -np.inf
        checked(library().sm_constraint_mask(self._handle, ffi.from_buffer("float[]", logits)))
        return logits == 0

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
