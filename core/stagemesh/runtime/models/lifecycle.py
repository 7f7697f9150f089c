"""A model's life at one node, as a state machine. Events in, a phase out: no tasks or clocks.

    STANDING_BY → PREPARING → PLANNING ⇢ WAITING → LOADING → READY
                      ↑                               ↓        ↓
                      └────────────────────────── RECOVERING ←─┘

Any phase can go back to STANDING_BY, by way of FAILED after a fault, or on to ENDED. `head.py` does
the work of each phase.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal

from msgspec import Struct

from stagemesh.runtime.serving.messages import NOT_FINITE, Cause
from stagemesh.status import Transfer

SHUN_SECONDS = 30.0
"""How long a worker that has failed by its own fault is passed over, if another plan exists."""

LONGEST_PAUSE = 10
"""Seconds between topologies, when one after another has failed before it was ready."""

CHECK_SECONDS = 300.0
"""The least time between two checks of the weights. One is dear, and a prompt can cause it."""

LONGEST_REST = 60
"""Seconds before a model starts again, when it has failed again and again."""


class Phase(Enum):
    STANDING_BY = auto()
    """Another node heads the model, or its head is being chosen."""
    PREPARING = auto()
    """Its weights are being found, and its tokenizer and draft model opened."""
    PLANNING = auto()
    WAITING = auto()
    """It does not fit the mesh as that is now."""
    LOADING = auto()
    """A topology's stages are being loaded and proved."""
    READY = auto()
    RECOVERING = auto()
    """A topology has ended, and what it held is being given back."""
    FAILED = auto()
    """A fault has ended its head. It rests, and meanwhile another node may take over."""
    ENDED = auto()


class Loss(Struct, frozen=True):
    """Why a topology has failed."""

    reason: str
    cause: Cause
    worker: str | None = None
    """The node at which it did, unless that was the head."""


class Lifecycle:
    def __init__(self, patience: float) -> None:
        self.phase = Phase.STANDING_BY
        self.reason = ""
        """What it is waiting for, why its last topology ended, or why it has."""
        self.transfer: Transfer | None = None
        """How far the work of this phase has come."""
        self.pause = 0
        """About how many seconds to leave before the next topology."""
        self.proven = False
        """It has been ready, here or at another head. So its failure is not a user's mistake."""
        self.rest = 0
        """Seconds to stay in FAILED."""
        self.patience = patience
        """How long requests wait for a topology, in all, between one token and the next."""
        self._shunned: dict[str, float] = {}
        self._waited = 0.0
        self._generated = 0
        self._furthest: dict[tuple[str, str, int], int] = {}
        self._crashes = 0
        self._checked = -math.inf

    @property
    def state(self) -> Literal["loading", "waiting", "ready", "failed"]:
        """The phase, as the status reports it."""
        if self.phase is Phase.READY:
            return "ready"
        if self.phase is Phase.FAILED:
            return "failed"
        return "waiting" if self.phase is Phase.WAITING else "loading"

    def shunned(self, now: float) -> tuple[str, ...]:
        return tuple(node for node, end in self._shunned.items() if end > now)

    def elected(self) -> None:
        self._move(Phase.PREPARING, Phase.STANDING_BY)

    def prepared(self) -> None:
        self._move(Phase.PLANNING, Phase.PREPARING)

    def found_no_weights(self, reason: str) -> None:
        self._move(Phase.PREPARING, Phase.PREPARING, reason=reason)

    def found_no_plan(self, reason: str) -> None:
        self._move(Phase.WAITING, Phase.PLANNING, Phase.WAITING, reason=reason)

    def planned(self) -> None:
        reason = "" if self.phase is Phase.WAITING else self.reason
        self._move(Phase.LOADING, Phase.PLANNING, Phase.WAITING, reason=reason)

    def loaded(self) -> None:
        self._move(Phase.READY, Phase.LOADING, reason="")
        self.proven, self.rest = True, 0

    def lost(self, loss: Loss | None, now: float) -> bool:
        """A topology has failed or, with no loss, given way. Returns whether this is a failover."""
        was_ready = self.phase is Phase.READY
        reason = loss.reason if loss else "its stages are moving"
        self._move(Phase.RECOVERING, Phase.LOADING, Phase.READY, reason=reason)
        self.pause = 0 if was_ready else min(self.pause + 1, LONGEST_PAUSE)
        if not loss:
            return False
        self._crashes += loss.cause == "crash"
        # A stage that a request has crashed is best started again where its weights are.
        blameless = loss.cause == "link" or (was_ready and loss.cause == "crash")
        if loss.worker and not blameless:
            self._shunned[loss.worker] = now + SHUN_SECONDS
        return was_ready

    @property
    def suspects_weights(self) -> bool:
        """Whether the loss that it is recovering from calls for a check."""
        return self._crashes >= 2 or NOT_FINITE in self.reason

    def doubted(self, now: float) -> bool:
        """The weights are under suspicion. Returns whether to check them."""
        if due := now >= self._checked + CHECK_SECONDS:
            self._checked, self._crashes = now, 0
        return due

    def recovered(self) -> None:
        self._move(Phase.PREPARING, Phase.RECOVERING)

    def stepped_down(self) -> None:
        """Its head has gone, and all that it knew with it."""
        self._move(Phase.STANDING_BY, *set(Phase) - {Phase.ENDED}, reason="")
        self.pause, self._shunned, self._waited, self._generated = 0, {}, 0.0, 0

    def saw_ready_elsewhere(self) -> None:
        self.proven = True

    def failed(self, reason: str) -> None:
        self._move(Phase.FAILED, Phase.STANDING_BY, reason=reason)
        self.rest = min(2 * self.rest or 1, LONGEST_REST)

    def rested(self) -> None:
        self._move(Phase.STANDING_BY, Phase.FAILED, reason="")

    def ended(self, reason: str = "") -> None:
        """It was unloaded or, with a reason, can never be served."""
        self._move(Phase.ENDED, *Phase, reason=reason)

    def progressed(self, transfer: Transfer) -> None:
        self.transfer = transfer

    def ticked(
        self, seconds: float, requests: int, generated: int, transfers: Mapping[str, Transfer] = {}
    ) -> bool:
        """Time has passed. Returns whether the requests have now waited too long for a topology.

        Work at the head, or in the workers' `transfers`, starts the wait again if it has come
        further than before. A load that fails again and again does not.
        """
        stalled = requests and generated == self._generated
        self._generated = generated
        for node, work in {"": self.transfer, **transfers}.items():
            if work and work.done > self._furthest.get(key := (node, work.what, work.total), 0):
                self._furthest[key], self._waited = work.done, 0.0
        if not stalled:
            self._furthest.clear()
        self._waited = self._waited + seconds * (self.phase is not Phase.READY) if stalled else 0.0
        if expired := self._waited > self.patience:
            self._waited = 0.0
        return expired

    def _move(self, to: Phase, *allowed: Phase, reason: str | None = None) -> None:
        if self.phase not in allowed:
            raise RuntimeError(f"a model cannot go from {self.phase.name} to {to.name}")
        self.phase, self.transfer = to, None
        if reason is not None:
            self.reason = reason
