"""Proposers that declare what the shipped ones do, so that these tests need no plugin."""

from stagemesh import AttachedSpec, BatchSpec, NgramBounds, ProposerSpec
from stagemesh.runtime.plugins import Plugins

PLUGINS = Plugins(
    proposers={
        spec.name: spec
        for spec in [
            ProposerSpec(
                "suffix", None, ("ngram-suffix", "ngram"), NgramBounds(3, 64, 5, 32), automatic=2
            ),
            ProposerSpec("cache", None, ("ngram-cache",), NgramBounds(1, 4, 2, 4), automatic=1),
            BatchSpec("draft", None, automatic=1),
            AttachedSpec("mtp", 3, ("native-mtp",), automatic=1),
            ProposerSpec("mine", None),
        ]
    },
)
