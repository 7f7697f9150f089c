"""Suggests what a misspelt name was meant to be."""

from collections.abc import Collection
from difflib import get_close_matches


def suggest(name: str, known: Collection[str]) -> str:
    """The sentence that follows a refusal: the nearest known name, or else all of them."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    if nearest := get_close_matches(name.lower(), by_lowercase, n=1):
        return f"Did you mean {by_lowercase[nearest[0]]}?"
    return f"Choose from: {', '.join(sorted(known))}." if known else "There are none."
