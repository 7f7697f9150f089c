"""Proposers that declare what the shipped ones do, so that these tests need no plugin."""

from stagemesh import NgramBounds, ProposerSpec
from stagemesh.runtime.plugins import Plugins

PLUGINS = Plugins(
    proposers={
        spec.name: spec
        for spec in [
            ProposerSpec("suffix", None, ("ngram-suffix", "ngram"), NgramBounds(3, 64, 5, 32)),
            ProposerSpec("cache", None, ("ngram-cache",), NgramBounds(1, 4, 2, 4)),
            ProposerSpec("draft", None, needs_draft_model=True),
            ProposerSpec("mtp", None, native=True),
            ProposerSpec("mine", None),
        ]
    },
)
