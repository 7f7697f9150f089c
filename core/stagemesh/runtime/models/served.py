"""What a request, or a proposer, may use of a model."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from stagemesh.backend import Purpose
from stagemesh.config.settings import ModelSettings
from stagemesh.decoding.steps import Job
from stagemesh.runtime.models.adapters import Adapters
from stagemesh.runtime.serving.outbox import Outbox
from stagemesh.runtime.serving.projecting import Projecting
from stagemesh.tokenizer import Tokenizer


class Served(Protocol):
    """A model at its head."""

    @property
    def id(self) -> str: ...

    @property
    def settings(self) -> ModelSettings: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def adapters(self) -> Adapters: ...

    @property
    def context(self) -> int: ...

    @property
    def purpose(self) -> Purpose: ...

    @property
    def causal(self) -> bool: ...

    @property
    def packs(self) -> int: ...

    @property
    def strategy(self) -> str: ...

    @property
    def projecting(self) -> Projecting | None:
        """None unless it takes images."""

    def run(self, job: Job) -> AbstractAsyncContextManager[Outbox]:
        """Entering queues the job or refuses it at once. Leaving cancels it."""
