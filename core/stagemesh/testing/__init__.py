"""Fakes and conformance suites for plugin authors."""

from stagemesh.testing.backend import FakeBackend

__all__ = ["FakeBackend"]
