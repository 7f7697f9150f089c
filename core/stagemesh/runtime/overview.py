"""A node's status, put together from the adverts and its own parts."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

import stagemesh
from stagemesh.presets import aliases
from stagemesh.runtime.answering.directory import Directory
from stagemesh.runtime.models.catalog import Catalog
from stagemesh.runtime.peers.adverts import Advert, Entry, Why
from stagemesh.runtime.peers.peer import Peer
from stagemesh.runtime.peers.versions import Refused
from stagemesh.runtime.peers.view import MeshView
from stagemesh.status import ModelStatus, NodeStatus, PeerStatus, Status


def overview(mesh: MeshView, catalog: Catalog, directory: Directory, stalled: bool) -> Status:
    adverts = mesh.adverts()
    own, stored = adverts[mesh.id], directory.stored()
    models = [status for advert in adverts.values() for status in advert.heads]
    listed = {status.id for status in models}
    models += [
        ModelStatus(id=key, state=model.life.state, head="", reason=model.awaited)
        for key, model in catalog.models.items()
        if key not in listed
    ]
    others = aliases(directory.presets)
    models = [
        replace(each, aliases=others.get(each.id, ()), vram=_vram(each, adverts.values()))
        for each in models
    ]
    offered = {*stored, *(status.id for status in models)}
    ready = {status.id for status in models if status.state == "ready"}
    # A load that cannot be restored does not keep the node's other models from their work.
    unrestored = {key for key, e in own.models.items() if e.why is Why.LOADED and e.failure}
    named = {key for key, entry in own.models.items() if entry.why.named} - unrestored
    joining = not named and mesh.joining(serves=False)
    status = Status(
        node=NodeStatus(
            id=mesh.id,
            name=mesh.name,
            version=stagemesh.__version__,
            role=mesh.role,
            computes=own.computes,
            memory_free=own.ram,
            vram_free=own.vram,
            stored=_stored(catalog.stored.entries) if own.computes else (),
        ),
        peers=(
            *(_peer(each, adverts.get(each.id)) for each in mesh.membership.peers().values()),
            *(_refused(*each) for each in mesh.membership.refused().items()),
        ),
        models=tuple(models),
        ready=ready >= named and not (mesh.draining or joining),
        draining=mesh.draining,
        stalled=stalled,
        stored=tuple(stored),
        stored_details=stored,
        presets=tuple(each for each in directory.presets if each.model in offered),
        lost=directory.lost(),
    )
    return status.within(directory.limits)


def _vram(model: ModelStatus, adverts: Iterable[Advert]) -> int:
    return sum(sum(a.lent[model.generation].vram) for a in adverts if model.generation in a.lent)


def _stored(entries: Mapping[str, Entry]) -> tuple[str, ...]:
    return tuple(key for key, entry in entries.items() if entry.stored)


def _refused(peer: str, refused: Refused) -> PeerStatus:
    hello, transport, _ = refused
    return PeerStatus(
        id=peer,
        name=hello.name,
        version=hello.version,
        computes=False,
        transport=transport,
        rtt_ms=0,
        problem=hello.problem,
    )


def _peer(peer: Peer, advert: Advert | None) -> PeerStatus:
    advert = advert or Advert()
    return PeerStatus(
        id=peer.id,
        name=peer.name,
        version=peer.version,
        role=peer.role,
        computes=advert.computes,
        memory_free=advert.ram,
        vram_free=advert.vram,
        stored=_stored(advert.models),
        transport=peer.transport,
        rtt_ms=round(peer.rtt * 1000, 2),
        mbit=peer.rate and round(peer.rate / 125_000, 2),
    )
