"""Fakes for plugin authors. The conformance suites need pytest, so each is a module of its own."""

from stagemesh.testing.backend import FakeBackend
from stagemesh.testing.language import FakeTokenizer
from stagemesh.testing.network import Network

__all__ = ["FakeBackend", "FakeTokenizer", "Network"]
