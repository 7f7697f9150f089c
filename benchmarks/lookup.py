"""Times the suffix proposer's lookups and indexing, at two lengths of history.

python benchmarks/lookup.py
"""

import random
import re
import statistics
import sysconfig
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

from stagemesh import ProposerContext
from stagemesh_suffix import Settings, SuffixProposer

VOCABULARY = 49_152
LENGTHS = (12_800, 128_000)
ANSWER = 2_000


def source_code() -> Iterator[int]:
    """Python's standard library, a token for each word, run of spaces or sign."""
    ids: dict[str, int] = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for word in re.findall(r" ?\w+|\s+|.", path.read_text("utf-8")):
            yield ids.setdefault(word, len(ids) % VOCABULARY)


def changing_contexts() -> Iterator[int]:
    chance = random.Random(0)
    while True:
        yield from (chance.randrange(VOCABULARY), 1, 2, 3, 4, 5)


def one_phrase() -> Iterator[int]:
    return (n % 5 for n in count())


def texts(length: int) -> Iterator[tuple[str, list[int], list[int]]]:
    """A history, and an answer that goes on in the same way or edits a part of it."""
    for stream in source_code, changing_contexts, one_phrase:
        text = list(islice(stream(), length + ANSWER))
        yield stream.__name__.replace("_", " "), text[:length], text[length:]
    code = list(islice(source_code(), length))
    edited = [0 if n % 60 == 59 else token for n, token in enumerate(code[5_000:][:ANSWER])]
    yield "edited copy", code, edited


def measure(history: list[int], answer: list[int]) -> tuple[float, float, float]:
    """Microseconds: to index a token, for the median lookup, and for the 99th percentile."""
    tokenizer = SimpleNamespace(size=VOCABULARY)
    context = ProposerContext(tokenizer=tokenizer, ngram_min=3, ngram_max=32)
    drafter = SuffixProposer(Settings(), context).open("")
    start = time.process_time()
    drafter.extend(history)
    indexing = (time.process_time() - start) / len(history)
    lookups = []
    for token in answer:
        start = time.perf_counter()
        drafter.propose([], 64)
        lookups.append(time.perf_counter() - start)
        drafter.extend([token])
    percentiles = statistics.quantiles(lookups, n=100)
    return indexing * 1e6, percentiles[49] * 1e6, percentiles[98] * 1e6


if __name__ == "__main__":
    print(f"{'text':18} {'history':>8} {'index µs':>9} {'median µs':>10} {'p99 µs':>8}")
    for length in LENGTHS:
        for name, history, answer in texts(length):
            indexing, median, tail = measure(history, answer)
            print(f"{name:18} {length:8,} {indexing:9.1f} {median:10.1f} {tail:8.1f}")
