"""Finds memory for a model, by asking guests to leave if it must. It all goes through adverts.

A model that needs room puts a *claim* in its node's advert, which names the guests that should go.
Guests plan in the order of their claims' tickets, so one that has just left cannot jump the queue.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

from stagemesh.placement.plans import NoPlanError, Plan
from stagemesh.runtime.models.assessing import Fit
from stagemesh.runtime.models.fitting import Fitter
from stagemesh.runtime.models.lifecycle import Lifecycle
from stagemesh.runtime.models.placing import Held
from stagemesh.runtime.peers.adverts import Advert, Claim, Why
from stagemesh.runtime.peers.view import MeshView

Tenant = tuple[str, str]
"""A guest's head and its id."""

TOLERATED = 1.5
"""A model takes a plan that is this much slower sooner than have a guest leave."""


async def find_room(
    model: str, life: Lifecycle, mesh: MeshView, fitter: Fitter, shunned: Collection[str]
) -> tuple[Fit, Plan]:
    """Raises `NoPlanError`, and leaves a claim if waiting will help.

    Guests count as gone when the sizes are chosen, so those do not depend on who came first.
    """
    adverts = mesh.adverts()
    if not (life.claim or _least_needed_first(adverts)):
        return (await _choose(fitter, shunned, []))[:2]
    try:
        fit, best, shunned = await _choose(fitter, shunned, _releasable(adverts, None))
    except NoPlanError:
        life.claim = None
        raise
    adverts = mesh.adverts()
    if life.why is Why.GUEST:  # a model that the operator has asked for goes ahead of every guest
        life.ticket = life.ticket or max((c.ticket for *_, c in _claims(adverts)), default=0) + 1
    life.claim = claim = Claim(life.ticket)
    if ahead := _ahead((claim.ticket, mesh.id, model), adverts):
        raise NoPlanError(f"{ahead} is being given memory first.")

    async def placed(freed: Sequence[Held]) -> Plan | None:
        """An answer under way takes any plan sooner than wait. So does a model on disk."""
        with suppress(NoPlanError):
            if best.on_disk:
                return await fitter.spill(fit, shunned, freed)
            plan = fitter.place(fit, shunned, freed)
            if fitter.served or plan.seconds <= TOLERATED * best.seconds:
                return plan
        return None

    while plan := await placed([]):
        if not await fitter.measure(fit, plan):
            return fit, plan
    guests = _least_needed_first(adverts)
    for guest in reversed(guests.copy()):
        if await placed(_releasable(adverts, [other for other in guests if other != guest])):
            guests.remove(guest)
    life.claim = Claim(claim.ticket, tuple(guests))
    names = " and ".join(name for _, name in guests) or "another model"
    raise NoPlanError(f"It takes the place of {names}, once that has answered its requests.")


async def _choose(
    fitter: Fitter, shunned: Collection[str], freed: Sequence[Held]
) -> tuple[Fit, Plan, Collection[str]]:
    """Workers are passed over only if another plan exists. It also gives those that were."""
    if shunned:
        with suppress(NoPlanError):
            without = await fitter.choose(shunned, freed)
            if not without[1].on_disk or (await fitter.choose((), freed))[1].on_disk:
                return *without, shunned
    return *await fitter.choose((), freed), ()


def _claims(adverts: dict[str, Advert]) -> list[tuple[str, str, Claim]]:
    entries = ((node, *item) for node, advert in adverts.items() for item in advert.models.items())
    return [(node, model, entry.claim) for node, model, entry in entries if entry.claim]


def _ahead(own: tuple[int, str, str], adverts: dict[str, Advert]) -> str | None:
    for node, model, claim in _claims(adverts):
        lenders = [adverts[each] for each in claim.nodes if each in adverts]
        settled = lenders and all(claim.generation in each.lent for each in lenders)
        if not settled and (claim.ticket, node, model) < own:
            return model
    return None


def _least_needed_first(adverts: dict[str, Advert]) -> list[Tenant]:
    entries = ((node, *item) for node, advert in adverts.items() for item in advert.models.items())
    guests = [each for each in entries if each[2].why is Why.GUEST]
    guests.sort(key=lambda each: (not each[2].leaving, -each[2].idle))
    return [(node, model) for node, model, _ in guests]


def _releasable(adverts: dict[str, Advert], guests: Sequence[Tenant] | None) -> list[Held]:
    """The leases of those guests, or of all, and any whose topology has already ended.

    Each is read from its lender's advert, and so agrees with what that says is free.
    """
    guests = _least_needed_first(adverts) if guests is None else guests
    lent = [(node, *item) for node, advert in adverts.items() for item in advert.lent.items()]
    staying = {key for node, key, e in lent if e.first and (node, e.model) not in guests}
    return [Held(node, e.ram, e.vram) for node, key, e in lent if key not in staying]
