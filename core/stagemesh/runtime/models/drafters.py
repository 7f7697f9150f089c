"""Which stored model could draft for another, and whether one would pay."""

from collections.abc import Iterable

from stagemesh.backend import Manifest
from stagemesh.config.values import format_size
from stagemesh.runtime.weights.records import Record

BEST_SHARE, LARGEST_SHARE = 1 / 10, 1 / 5
"""A draft model's size, over what a token of the served one reads. A larger one is right only a
little more often, and costs that much more."""

WORTH_ADVICE = 1 << 30
"""A model that reads less than this for a token seldom has a relative that is small enough."""

PADDING = 256
"""Models of one family round the same vocabulary up to different sizes."""


def candidates(served: Manifest, work: int, records: Iterable[Record]) -> list[Record]:
    """The best first, for a model that reads `work` bytes a token. Their tokens may yet differ."""

    def suits(record: Record) -> bool:
        small = record.model.manifest
        alike = (
            small.backend == served.backend and abs(small.vocabulary - served.vocabulary) <= PADDING
        )
        return (
            alike
            and small.purpose == served.purpose == "generate"
            and small.size <= LARGEST_SHARE * work
            and record.present
            and not record.changed()
        )

    def rank(record: Record) -> tuple[bool, int]:
        own = record.model.manifest.size
        return (False, -own) if own <= BEST_SHARE * work else (True, own)

    return sorted(filter(suits, records), key=rank)


def advice(work: int) -> str:
    """For a model that has no drafter. Empty if one would not pay."""
    if work < WORTH_ADVICE:
        return ""
    return (
        "A draft model would speed up new text. Fetch one of the same family, of about "
        f"{format_size(int(BEST_SHARE * work))} or less, with `mesh pull`, or name it with "
        "--speculative-draft-model."
    )
