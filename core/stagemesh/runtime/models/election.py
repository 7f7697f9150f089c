"""Nodes that are asked for the same model agree on one head, from their adverts alone."""

from collections.abc import Mapping

from stagemesh.placement.lock import Lock
from stagemesh.runtime.peers.view import Member


def named_by(lock: Lock, node_id: str, name: str) -> bool:
    return lock.stages[0].node.casefold() in (node_id, name.casefold())


def is_next(model: str, node_id: str, members: Mapping[str, Member]) -> bool:
    """Nobody heads the model, and of those that want it this node has the lowest id."""
    return not any(
        any(status.id == model for status in advert.heads)
        or (model in advert.wants and model not in advert.resting and peer.id < node_id)
        for peer, advert in members.values()
        if not advert.draining
    )


def outranked(model: str, node_id: str, ready: bool, members: Mapping[str, Member]) -> bool:
    """Of two heads that meet, one that is ready stays, and otherwise the lower id."""
    return any(
        (status.state != "ready", peer.id) < (not ready, node_id)
        for peer, advert in members.values()
        for status in advert.heads
        if status.id == model and model not in advert.replicas and not advert.draining
    )
