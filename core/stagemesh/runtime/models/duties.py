"""What a node should do about one of its models, from the mesh's adverts alone.

Every node applies the same rules to the same adverts, so none has to tell another what to do, and a
lost node leaves nothing to undo.
"""

from collections.abc import Mapping

from msgspec import Struct

from stagemesh.runtime.peers.adverts import Advert, Entry, Phase, Why


class Duties(Struct, frozen=True):
    head: bool
    """Head it, or go on doing so."""
    make_way: bool
    """If it is a guest: another model needs its memory, or another node serves it for good."""
    hash: bool
    """Another node may have to finish its answers, and must be able to tell its weights."""
    shadowed_by: str
    """The node that gets its requests, if that has other weights under the same name."""


def duties(model: str, node: str, adverts: Mapping[str, Advert], locked: bool | None) -> Duties:
    """`locked` says whether the topology lock makes this node the head, if there is a lock."""
    own = adverts[node].models[model]
    others = {
        key: a.models[model] for key, a in adverts.items() if key != node and model in a.models
    }
    rivals = {key: entry for key, entry in others.items() if not adverts[key].draining}
    if own.why is not Why.CONFIGURED:
        head = True
    elif locked is not None:
        head = locked
    elif own.status:
        busy = own.phase is Phase.READY and own.status.active_requests + own.status.queued_requests
        head = bool(busy) or not _is_outranked(node, own, rivals)
    else:
        head = not adverts[node].draining and _is_next(node, rivals)
    claims = (entry.claim for advert in adverts.values() for entry in advert.models.values())
    needed = any(claim and (node, model) in claim.guests for claim in claims)
    named = any(entry.why.named for entry in others.values())
    shared = any(entry.stored or entry.phase is not Phase.ENDED for entry in others.values())
    ready = {k: e.weights for k, e in (rivals | {node: own}).items() if e.phase is Phase.READY}
    mine, first = ready.get(node), ready.get(leader := min(ready, default=node))
    differ = mine and first and mine.sha256 and first.sha256 and not mine.matches(first)
    return Duties(
        head, needed or named, shared and node in ready, adverts[leader].name * bool(differ)
    )


def _is_next(node: str, rivals: Mapping[str, Entry]) -> bool:
    """Nobody heads it, and of those that stand by this node has the lowest id."""
    return not any(
        entry.status or (entry.phase is Phase.STANDING_BY and key < node)
        for key, entry in rivals.items()
    )


def _is_outranked(node: str, own: Entry, rivals: Mapping[str, Entry]) -> bool:
    """Of two heads that meet, one that is ready stays, and otherwise the lower id."""
    return any(
        (entry.phase is not Phase.READY, key) < (own.phase is not Phase.READY, node)
        for key, entry in rivals.items()
        if entry.status and entry.why is Why.CONFIGURED
    )
