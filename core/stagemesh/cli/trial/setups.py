"""The ways in which a trial's model is laid out, and the check that it really was."""

import math

from msgspec import Struct

from stagemesh import MeshError, Status

LOOPBACK_CAVEAT = (
    "Both nodes are on this machine: they share its memory, and no cable is as quick as its "
    "loopback. `mesh plan --machines` estimates what yours would gain."
)


class Alone(Struct, frozen=True):
    """One node, with all of the machine."""


class Layers(Struct, frozen=True):
    """Two stages, each with half the cores, across a simulated link."""

    rtt_ms: float = 0
    mbit: float = math.inf

    @property
    def slow(self) -> bool:
        return self.rtt_ms > 0 or self.mbit < math.inf


class Shares(Struct, frozen=True):
    """One stage, on nodes that each stand for a machine: one core, and no GPU to contend for."""

    nodes: int


Setup = Alone | Layers | Shares


def stages_of(setup: Setup) -> list[int]:
    """How many nodes each has."""
    if isinstance(setup, Shares):
        return [setup.nodes]
    return [1, 1] if isinstance(setup, Layers) else [1]


def check(setup: Setup, status: Status) -> None:
    """Figures from another layout, or from a way round the slow link, would mislead."""
    for model in (model for model in status.models if model.state == "ready"):
        if (found := [len(stage.nodes) for stage in model.stages]) != stages_of(setup):
            raise MeshError(
                f"The trial needs stages of {stages_of(setup)} nodes, but {model.id} has {found}."
            )
    for peer in status.peers:
        if isinstance(setup, Layers) and peer.rtt_ms < 0.9 * setup.rtt_ms:
            raise MeshError(
                f"The nodes have got round the simulated link: their round trip is "
                f"{peer.rtt_ms:g} ms, not {setup.rtt_ms:g}."
            )
