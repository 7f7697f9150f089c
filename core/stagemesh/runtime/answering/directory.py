"""Which model a request means, and which node to ask if it has yet to be loaded."""

import math
from collections.abc import Callable

import anyio
from msgspec import Struct

from stagemesh.config.spelling import match
from stagemesh.errors import RequestError
from stagemesh.runtime.peers.adverts import Listing
from stagemesh.runtime.peers.view import MeshView
from stagemesh.status import ModelStatus, StoredStatus

ANY = "*"
"""The alias that answers to every unknown name."""


class _Seen(Struct):
    name: str
    listing: Listing
    lost: float
    heads: tuple[ModelStatus, ...]


class Directory:
    def __init__(
        self, mesh: MeshView, own: Callable[[], Listing], patience: float, loads: bool
    ) -> None:
        """With `loads`, a request may have a stored model loaded."""
        self._mesh = mesh
        self._own = own
        self._patience = patience
        self._loads = loads
        self._peers: dict[str, _Seen] = {}

    def observe(self) -> None:
        """Call it whenever the mesh has changed."""
        now = anyio.current_time()
        for seen in self._peers.values():
            seen.lost = min(seen.lost, now)
        for peer, advert in self._mesh.members().values():
            if not advert.draining:
                self._peers[peer.id] = _Seen(peer.name, advert.listing, math.inf, advert.heads)

    def name(self, asked: str | None, suits: Callable[[str], bool]) -> str:
        """The id of a model that is served, then of an alias's, then of one that is stored.

        With no name, it is the first of those that `suits`, if any does.
        """
        present = list(self._present().values())
        listings = [*present, *(seen.listing for seen in self._lost())]
        named = [model for listing in listings for model in listing.named]
        guests = [guest.model for listing in present for guest in listing.guests]
        aliases = {k: v for listing in reversed(listings) for k, v in listing.aliases.items()}
        if asked is None:
            if named or len({*guests, *self.stored()}) == 1:
                return max(named or guests or self.stored(), key=suits)
        elif found := (
            match(asked, [*named, *guests])
            or aliases.get(match(asked, aliases) or "")
            or match(asked, [*self.stored(), *(m for s in self._lost() for m in self._offers(s))])
            or aliases.get(ANY)
        ):
            return found
        problem = "The request names no model" if asked is None else f"There is no model {asked!r}"
        served = sorted({*guests, *(model for listing in present for model in listing.named)})
        message = f"{problem}. The mesh serves {', '.join(served) or 'none'}"
        message += f", and can load {', '.join(self.stored())}." if self.stored() else "."
        raise RequestError(message, status=404, code="model_not_found", param="model")

    def stored(self) -> list[str]:
        """The models that a request would have loaded."""
        listings = self._present().values() if self._loads else ()
        served = {m for each in listings for m in _served(each)}
        return sorted({model for each in listings for model in each.stored} - served)

    def details(self) -> dict[str, StoredStatus]:
        """Of each of `stored`, as the largest node that has it says, since that would head it."""
        listings = sorted(self._present().values(), key=lambda listing: listing.capacity)
        known = {model: each for listing in listings for model, each in listing.details.items()}
        return {model: known[model] for model in self.stored() if model in known}

    def lost(self) -> dict[str, str]:
        """The models that went down with a node, and its name."""
        here = {model for listing in self._present().values() for model in _served(listing)}
        gone = ((model, seen.name) for seen in self._lost() for model in _served(seen.listing))
        return {model: name for model, name in gone if model not in here}

    def host(self, model: str, resumed: bool) -> str | None:
        """The node that has it as a guest, or else should. None if it is to be waited for.

        `resumed` is for a request that has already waited for it, or been at its head.
        """
        present = self._present()
        if any(model in listing.named for listing in present.values()):
            return None
        for node, listing in present.items():
            if any(guest.model == model for guest in listing.guests):
                return node
        if not self._loads or any(model in seen.listing.named for seen in self._recent()):
            return None
        if resumed and any(model in listing.unloaded for listing in present.values()):
            return None
        able = (node for node, listing in present.items() if model in listing.stored)
        return max(able, key=lambda node: (present[node].capacity, node), default=None)

    def is_awaited(self, model: str) -> bool:
        """Whether a node that is here was asked for it, or one that had it may be restarting."""
        if model in self._own().named:
            return True
        return any(
            model in (seen.listing.named if seen.lost == math.inf else self._offers(seen))
            for seen in self._recent()
        )

    def weights(self, node: str, model: str) -> str:
        """The hash that a peer last gave for a model that it headed, even if it has gone since."""
        heads = self._peers[node].heads if node in self._peers else ()
        return next((status.manifest_sha256 for status in heads if status.id == model), "")

    def absence(self, model: str) -> str:
        if names := [seen.name for seen in self._lost() if model in seen.listing.named]:
            return f"its head, {' or '.join(names)}, is down"
        if names := [seen.name for seen in self._lost() if model in self._offers(seen)]:
            return f"the node that stores it, {' or '.join(names)}, is down"
        return "it has no head"

    def _offers(self, seen: _Seen) -> list[str]:
        return [*_served(seen.listing), *seen.listing.stored * self._loads]

    def _recent(self) -> list[_Seen]:
        since = anyio.current_time() - self._patience
        return [seen for seen in self._peers.values() if seen.lost > since]

    def _present(self) -> dict[str, Listing]:
        """This node first."""
        self.observe()
        peers = sorted((k, s.listing) for k, s in self._peers.items() if s.lost == math.inf)
        return {self._mesh.id: self._own(), **dict(peers)}

    def _lost(self) -> list[_Seen]:
        return [seen for seen in self._peers.values() if seen.lost < math.inf]


def _served(listing: Listing) -> list[str]:
    return [*listing.named, *(guest.model for guest in listing.guests)]
