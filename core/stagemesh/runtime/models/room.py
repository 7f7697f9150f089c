"""Finds memory for a model, by asking guests to leave if it must. It all goes through adverts.

A model that needs room puts a *claim* in its node's advert, which names the guests that should go.
Guests plan in the order of their claims' tickets, so one that has just left cannot jump the queue.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from stagemesh.placement.planner import NoPlanError, Plan
from stagemesh.runtime.models.fitting import Fit, Fitter
from stagemesh.runtime.models.placing import Held
from stagemesh.runtime.peers.adverts import Advert, Claim
from stagemesh.runtime.peers.view import MeshView

Tenant = tuple[str, str]
"""A guest's head and its id."""

TOLERATED = 1.5
"""A model takes a plan that is this much slower sooner than have a guest leave."""


class Room:
    def __init__(self, mesh: MeshView, own: Callable[[], Advert]) -> None:
        self.claims: dict[str, Claim] = {}
        self._tickets: dict[str, int] = {}
        """Each of this node's guests keeps its first, so a failover does not start at the back."""
        self._mesh = mesh
        self._own = own

    def is_needed(self, model: str) -> bool:
        """Whether any model in the mesh waits for this node's guest to leave."""
        others = (claim for _, a in self._mesh.members().values() for claim in a.claims)
        return any((self._mesh.id, model) in c.guests for c in (*self.claims.values(), *others))

    def withdraw(self, model: str, *, for_good: bool = False) -> None:
        if for_good:
            self._tickets.pop(model, None)
        if self.claims.pop(model, None):
            self._mesh.announce()

    def planned(self, model: str, generation: str, plan: Plan) -> None:
        """Its claim stands until all can see what it has taken."""
        if model in self.claims:
            nodes = tuple(stage.node for stage in plan.stages)
            self._put(replace(self.claims[model], guests=(), generation=generation, nodes=nodes))

    async def find(self, model: str, fitter: Fitter, shunned: Collection[str]) -> tuple[Fit, Plan]:
        """Raises `NoPlanError`, and leaves a claim if waiting will help.

        Guests count as gone when the sizes are chosen, so those do not depend on who came first.
        """
        adverts = self._adverts()
        if not (model in self.claims or any(each.listing.guests for each in adverts.values())):
            return (await _choose(fitter, shunned, []))[:2]
        try:
            fit, best, shunned = await _choose(fitter, shunned, _releasable(adverts, None))
        except NoPlanError:
            self.withdraw(model)
            raise
        adverts = self._adverts()
        claim = self.claims.get(model) or self._put(Claim(model, self._ticket(model, adverts)))
        if ahead := _ahead(self._mesh.id, claim, adverts):
            self._put(Claim(model, claim.ticket))
            raise NoPlanError(f"{ahead} is being given memory first.")

        def placed(freed: Sequence[Held]) -> Plan | None:
            """An answer under way takes any plan sooner than wait."""
            with suppress(NoPlanError):
                plan = fitter.place(fit, shunned, freed)
                if fitter.served or plan.seconds <= TOLERATED * best.seconds:
                    return plan
            return None

        if plan := placed([]):
            return fit, plan
        guests = _least_needed_first(adverts)
        for guest in reversed(guests.copy()):
            if placed(_releasable(adverts, [other for other in guests if other != guest])):
                guests.remove(guest)
        self._put(Claim(model, claim.ticket, tuple(guests)))
        names = " and ".join(name for _, name in guests) or "another model"
        raise NoPlanError(f"It takes the place of {names}, once that has answered its requests.")

    def _ticket(self, model: str, adverts: dict[str, Advert]) -> int:
        """A model that the operator has asked for goes ahead of every guest."""
        if not any(guest.model == model for guest in adverts[self._mesh.id].listing.guests):
            return 0
        taken = (claim.ticket for advert in adverts.values() for claim in advert.claims)
        return self._tickets.setdefault(model, max(taken, default=0) + 1)

    def _put(self, claim: Claim) -> Claim:
        if self.claims.get(claim.model) != claim:
            self.claims[claim.model] = claim
            self._mesh.announce()
        return claim

    def _adverts(self) -> dict[str, Advert]:
        return {self._mesh.id: self._own()} | {k: m.advert for k, m in self._mesh.members().items()}


async def _choose(
    fitter: Fitter, shunned: Collection[str], freed: Sequence[Held]
) -> tuple[Fit, Plan, Collection[str]]:
    """Workers are passed over only if another plan exists. It also gives those that were."""
    if shunned:
        with suppress(NoPlanError):
            return *await fitter.choose(shunned, freed), shunned
    return *await fitter.choose((), freed), ()


def _ahead(node: str, own: Claim, adverts: dict[str, Advert]) -> str | None:
    for other, advert in adverts.items():
        for claim in advert.claims:
            lenders = [adverts[each] for each in claim.nodes if each in adverts]
            settled = lenders and all(claim.generation in each.leases for each in lenders)
            if not settled and (claim.ticket, other, claim.model) < (own.ticket, node, own.model):
                return claim.model
    return None


def _least_needed_first(adverts: dict[str, Advert]) -> list[Tenant]:
    guests = [(node, guest) for node, advert in adverts.items() for guest in advert.listing.guests]
    guests.sort(key=lambda each: (not each[1].leaving, -each[1].idle))
    return [(node, guest.model) for node, guest in guests]


def _releasable(adverts: dict[str, Advert], guests: Sequence[Tenant] | None) -> list[Held]:
    """The leases of those guests, or of all, and any whose topology has already ended.

    Each is read from its lender's advert, and so agrees with what that says is free.
    """
    guests = _least_needed_first(adverts) if guests is None else guests
    lent = [(node, lease) for node, advert in adverts.items() for lease in advert.lent]
    staying = {e.generation for node, e in lent if e.first and (node, e.model) not in guests}
    return [Held(node, e.ram, e.vram) for node, e in lent if e.generation not in staying]
