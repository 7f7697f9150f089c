"""All of a model's state at one node. Events in, a phase out: no tasks or clocks.

    STANDING_BY → PREPARING → PLANNING ⇢ WAITING → LOADING → READY
                      ↑                               ↓        ↓
                      └────────────────────────── RECOVERING ←─┘

Any phase can go back to STANDING_BY, by way of FAILED after a fault, or on to ENDED. `head.py` does
the work of each phase.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from stagemesh.errors import MeshError
from stagemesh.runtime.peers.adverts import Claim, Phase, Why
from stagemesh.runtime.serving.messages import Cause
from stagemesh.status import Transfer

SHUN_SECONDS = 30.0
"""How long a worker that has failed by its own fault is passed over, if another plan exists."""

LONGEST_PAUSE = 10
"""Seconds between topologies, when one after another has failed before it was ready."""

CHECK_SECONDS = 300.0
"""The least time between two checks of the weights. One is dear, and a prompt can cause it."""

FALSE_STARTS = 4
"""After so many topologies have failed in a row, a model that has never run is given up."""

ARRIVAL_SECONDS = 2.0
"""How long a guest that is ready holds its place for the requests that waited for it."""

HOPELESS_SECONDS = 5.0
"""How long a guest that cannot fit, whoever leaves, waits for the mesh to change."""

LONGEST_REST = 60
"""Seconds before a model starts again, when it has failed again and again."""


class Loss(Struct, frozen=True):
    """Why a topology has failed."""

    reason: str
    cause: Cause
    worker: str | None = None
    """The node at which it did, unless that was the head."""
    not_finite: bool = False


@dataclass
class Stay:
    """A model's use, which decides how long it stays if it is a guest."""

    keep_alive: float
    leaving: bool = False
    """Another model needs its memory. It takes no more requests, and ends with the last."""
    requests: int = 0
    waiters: int = 0
    """Requests, anywhere in the mesh, that wait for it to be ready."""
    hopeful: float = math.inf
    _used: float | None = None
    """None until it has been ready, when its time starts."""
    _expected: int = 0
    _expected_until: float = -math.inf

    def idle(self, now: float) -> float:
        return 0.0 if self.requests or self._used is None else now - self._used

    def left(self, now: float) -> float:
        """Seconds until it expires, if nothing asks for it."""
        return max(self.keep_alive - self.idle(now), 0.0)

    def admitted(self, now: float) -> None:
        """A waiter has been told that it is ready."""
        self._expected = self._expected * (now < self._expected_until) + 1
        self._used, self._expected_until = now, now + ARRIVAL_SECONDS

    def began(self, keep_alive: float | None) -> None:
        self.keep_alive = self.keep_alive if keep_alive is None else keep_alive
        self.requests += 1
        self._expected = max(self._expected - 1, 0)

    def ended(self, now: float) -> None:
        self.requests -= 1
        self._used = now

    def is_over(self, now: float, *, ready: bool, proven: bool, wanted_away: bool) -> bool:
        """Those who waited for a load are served before it gives way, so each load is progress."""
        if proven and self._used is None:
            self._used = now
        owed = bool(self._expected) and now < self._expected_until
        owed |= bool(self.waiters) and not self.leaving
        self.leaving = wanted_away and proven and not owed
        if self.requests or owed:
            return False
        return proven and (self.leaving or not ready or not self.left(now))


class Lifecycle:
    def __init__(self, patience: float, why: Why = Why.CONFIGURED, keep_alive: float = 0) -> None:
        self.why = why
        self.phase = Phase.STANDING_BY
        self.reason = ""
        """What it is waiting for, why its last topology ended, or why it has."""
        self.transfer: Transfer | None = None
        """How far the work of this phase has come."""
        self.pause = 0
        """About how many seconds to leave before the next topology."""
        self.proven = False
        """It has been ready, here or at another head. So its failure is not a user's mistake."""
        self.lasting = False
        """It was loaded before, so it is tried again whatever fails: a disk may be unplugged."""
        self.failure = ""
        """Why it cannot be restored, until it is. One failure may be a passing fault."""
        self.rest = 0
        """Seconds to stay in FAILED."""
        self.patience = patience
        """How long requests wait for a topology, in all, between one token and the next."""
        self.claim: Claim | None = None
        self.ticket = 0
        """A guest keeps that of its first claim, so a failover does not start at the back."""
        self.stay = Stay(keep_alive)
        self.squeezed = False
        """A node has run out of memory since it was last ready."""
        self._refusals = 0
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
        self.proven, self.rest, self.claim, self._refusals = True, 0, None, 0
        self.failure, self.squeezed = "", False

    def lost(self, loss: Loss | None, now: float) -> bool:
        """A topology has failed or, with no loss, given way. Returns whether this is a failover."""
        was_ready = self.phase is Phase.READY
        reason = loss.reason if loss else "its stages are moving"
        self._move(Phase.RECOVERING, Phase.LOADING, Phase.READY, reason=reason)
        self.pause = 0 if was_ready else min(self.pause + 1, LONGEST_PAUSE)
        self.claim = None
        if not loss:
            return False
        if loss.cause == "memory":  # each time there is less to plan with, so this cannot go on
            self.pause, self.squeezed = 0, True
            return was_ready
        self._refusals += loss.cause != "link"
        self._crashes += (loss.cause == "crash") + loss.not_finite
        # A stage that a request has crashed is best started again where its weights are.
        blameless = loss.cause == "link" or (was_ready and loss.cause == "crash")
        if loss.worker and not blameless:
            self._shunned[loss.worker] = now + SHUN_SECONDS
        return was_ready

    @property
    def is_hopeless(self) -> bool:
        """Whether to give up, so that whoever waits for the load is told why it cannot go on."""
        return self._refusals >= FALSE_STARTS and not self.proven

    @property
    def suspects_weights(self) -> bool:
        """Whether the loss that it is recovering from calls for a check."""
        return self._crashes >= 2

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
        self.claim, self.ticket, self._refusals = None, 0, 0

    def failed(self, reason: str) -> None:
        self._move(Phase.FAILED, Phase.STANDING_BY, reason=reason)
        self.failure = reason if self.lasting and self.rest else ""
        self.rest = min(2 * self.rest or 1, LONGEST_REST)

    def rested(self) -> None:
        self._move(Phase.STANDING_BY, Phase.FAILED, reason="")

    def ended(self, reason: str = "") -> None:
        """It was unloaded or, with a reason, can never be served."""
        self._move(Phase.ENDED, *Phase, reason=reason)

    def is_over(self, now: float, wanted_away: bool) -> bool:
        """Whether a guest's stay has ended. Raises if it is not going to be ready."""
        if self.why is not Why.GUEST:
            return False
        stay, ready = self.stay, self.phase is Phase.READY
        if self.claim or self.phase not in (Phase.WAITING, Phase.FAILED):
            stay.hopeful = now
        if stay.is_over(now, ready=ready, proven=self.proven, wanted_away=wanted_away):
            return True
        stuck = now > stay.hopeful + HOPELESS_SECONDS or self.pause >= FALSE_STARTS
        if stuck and not (ready or stay.requests):
            raise MeshError(self.reason)
        return False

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
