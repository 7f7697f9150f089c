"""What a name means in another letter case, and what a misspelt one was meant to be."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


def match(name: str, known: Iterable[str]) -> str | None:
    """The known name that is spelt just so, or else the first that differs only in case."""
    alike = [each for each in known if each.casefold() == name.casefold()]
    return name if name in alike else next(iter(alike), None)


def suggest(name: str, known: Collection[str]) -> str:
    """The sentence that follows a refusal: the nearest known name, or else all of them."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    if nearest := get_close_matches(name.lower(), by_lowercase, n=1):
        return f"Did you mean {by_lowercase[nearest[0]]}?"
    return f"Choose from: {', '.join(sorted(known))}." if known else "There are none."
