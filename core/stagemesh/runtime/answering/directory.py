"""Which model a request means, and where it should go next. Adverts in, a choice out."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Purpose
from stagemesh.callers import Limits
from stagemesh.config.spelling import match
from stagemesh.errors import RequestError
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.peers.adverts import Advert, Entry, Identity, Phase, Why
from stagemesh.status import ModelStatus, StoredStatus

ANY = "*"
"""The alias that answers to every unknown name."""


class At(Struct, frozen=True):
    """Put it to the head on this node, which may be the one that was called."""

    node: str


class Load(Struct, frozen=True):
    node: str


class Wait(Struct, frozen=True):
    reason: str
    head: ModelStatus | None = None
    """One whose loading may be getting further."""


Choice = At | Load | Wait | RequestError


class Directory(Struct, frozen=True):
    """The mesh's models at one moment."""

    present: Mapping[str, Advert]
    """This node first, and then the peers that are staying."""
    departed: Mapping[str, tuple[Advert, float]]
    """With the seconds since each left."""
    patience: float
    """How long a departed peer may be restarting. Its aliases hold for no longer."""
    loads: bool
    """Whether a request may have a stored model loaded."""
    limits: Limits = Limits()

    def allows(self, model: str, limits: Limits) -> bool:
        """By its id, or by an alias that any node gives it."""
        adverts = *self.present.values(), *(each for each, _ in self.departed.values())
        aliases = (alias for a in adverts if model in a.models for alias in a.models[model].aliases)
        return limits.allows(model, aliases)

    def within(self, limits: Limits) -> "Directory":
        """As if the mesh had only the models that these allow."""
        if not limits.models:
            return self

        def narrowed(advert: Advert) -> Advert:
            models = {k: e for k, e in advert.models.items() if self.allows(k, limits)}
            return replace(advert, models=models)

        present = {key: narrowed(advert) for key, advert in self.present.items()}
        departed = {key: (narrowed(each), since) for key, (each, since) in self.departed.items()}
        return replace(self, present=present, departed=departed, limits=limits)

    def name(self, asked: str | None, made_for: Purpose | None) -> tuple[str, bool]:
        """A model's id, and whether it was chosen only for its purpose.

        What is present wins over what has departed, and an id over an alias.
        """
        here, recent = _entries(self.present.values()), _entries(self._recent())
        if asked is not None:
            gone = _entries(advert for advert, _ in self.departed.values())
            if found := (
                match(asked, _served(here))
                or _aliased(asked, here)
                or match(asked, [key for key, entry in here if self._offers(entry)])
                or match(asked, [key for key, entry in gone if self._offers(entry)])
                or _aliased(asked, recent)
            ):
                return found, False
            if found := match(asked, [key for key, entry in here if entry.why is Why.MISSING]):
                cause = f"There is no model {found!r}: its files have been moved or deleted."
                raise _not_found(f"{cause} Put them back, or pull it again.")
        known = {key: entry.purpose for key, entry in (*recent, *here) if entry.purpose}
        suited = [
            (key, entry)
            for key, entry in sorted((*here, *recent), key=lambda each: bool(each[1].failure))
            if made_for is None or known.get(key, made_for) == made_for
        ]
        if asked is None:
            models = [key for key, entry in suited if entry.why.named]
            others = {key for key, entry in suited if (key, entry) in here and self._offers(entry)}
            models += others if len(others) == 1 else ()
        else:
            models = [key for key, entry in suited if ANY in entry.aliases]
        if models:
            return models[0], True
        if asked is not None and not self.limits.allows(asked):
            raise not_allowed(asked, self.limits)
        problem = "The request names no model" if asked is None else f"There is no model {asked!r}"
        if len(suited) < len(here) + len(recent):
            problem += f", and only one that is made to {made_for} can answer unnamed"
        message = f"{problem}. The mesh serves {', '.join(sorted({*_served(here)})) or 'none'}"
        stored = self.stored()
        raise _not_found(message + (f", and can load {', '.join(stored)}." if stored else "."))

    def choose(
        self,
        model: str,
        weights: Identity | None,
        resumed: bool,
        best: Callable[[Mapping[str, ModelStatus]], str],
    ) -> Choice:
        """An answer is never finished by other `weights` than began it.

        `resumed` is for a request that has already waited for the model, or been at its head.
        """
        entries = {key: a.models[model] for key, a in self.present.items() if model in a.models}
        heads = {key: entry for key, entry in entries.items() if entry.status and not entry.leaving}
        ready = {key: e.weights for key, e in heads.items() if e.phase is Phase.READY and e.weights}
        if weights:
            able = [key for key, entry in heads.items() if weights.may_match(entry.weights)]
        elif ready:  # should replicas differ, one name must still mean the same at every node
            able = [key for key in ready if ready[min(ready)].matches(ready[key])]
        else:
            able = list(heads)
        statuses = {key: status for key in able if (status := heads[key].status)}
        if open_now := {key: status for key, status in statuses.items() if key in ready}:
            return At(best(open_now))
        if not ready and (host := self._host(model, entries, resumed)):
            return host
        named = [entry.failure for entry in entries.values() if entry.why.named]
        hopeful = weights or any(status.progress or status.stages for status in statuses.values())
        if named and all(named) and not hopeful:
            return unavailable(f"{model} cannot be loaded: {named[0]}")
        if status := next(iter(statuses.values()), None):
            return Wait(status.reason or "it is loading", status)
        if heads:
            return Wait("its head has other weights now")
        if self.is_awaited(model):
            return Wait(self._absence(model))
        return unavailable(f"{model} is not served now: {self._absence(model)}.")

    def is_awaited(self, model: str) -> bool:
        """Whether a node that is here was asked for it, or one that had it may be restarting."""
        here, recent = _entries(self.present.values()), _entries(self._recent())
        return any(key == model and entry.why.named for key, entry in here) or any(
            key == model and self._offers(entry) for key, entry in recent
        )

    def stored(self) -> dict[str, StoredStatus]:
        """The models that a request would have loaded, as the node that would head each says."""
        adverts = sorted(self.present.values(), key=lambda advert: advert.capacity)
        here = _entries(adverts) if self.loads else []
        found = {key: entry.stored for key, entry in here if entry.stored}
        return {key: found[key] for key in sorted(found.keys() - _served(here))}

    def lost(self) -> dict[str, str]:
        """The models that went down with a node, and its name."""
        here = _served(_entries(self.present.values()))
        gone = ((key, advert.name) for advert, _ in self.departed.values() for key in advert.served)
        return {key: name for key, name in gone if key not in here}

    def _host(
        self, model: str, entries: Mapping[str, Entry], resumed: bool
    ) -> Load | RequestError | None:
        """The node that has it as a guest, or else should. None if it is to be waited for."""
        if any(entry.why.named for entry in entries.values()):
            return None
        if guest := next((key for key, e in entries.items() if e.why is Why.GUEST), None):
            return Load(guest)
        restarting = any(key == model and e.why.named for key, e in _entries(self._recent()))
        unloaded = resumed and any(entry.why is Why.UNLOADED for entry in entries.values())
        able = [key for key, entry in entries.items() if entry.stored]
        if restarting or unloaded or not (self.loads and able):
            return None
        if len({entries[key].stored_sha256 for key in able} - {None}) > 1:
            nodes = " and ".join(self.present[key].name for key in able)
            message = f"{nodes} store different weights as {model}. Remove one, or `mesh load` one."
            return RequestError(message, status=409, code="model_ambiguous", param="model")
        return Load(max(able, key=lambda key: (self.present[key].capacity, key)))

    def _absence(self, model: str) -> str:
        gone = [(a.name, a.models[model]) for a, _ in self.departed.values() if model in a.models]
        if names := [name for name, entry in gone if entry.why.named]:
            return f"its head, {' or '.join(names)}, is down"
        if names := [name for name, entry in gone if self._offers(entry)]:
            return f"the node that stores it, {' or '.join(names)}, is down"
        return "it has no head"

    def _offers(self, entry: Entry) -> bool:
        return entry.phase is not Phase.ENDED or (self.loads and bool(entry.stored))

    def _recent(self) -> list[Advert]:
        return [advert for advert, since in self.departed.values() if since < self.patience]


def _entries(adverts: Iterable[Advert]) -> list[tuple[str, Entry]]:
    return [item for advert in adverts for item in advert.models.items()]


def _served(entries: list[tuple[str, Entry]]) -> list[str]:
    return [key for key, entry in entries if entry.phase is not Phase.ENDED]


def _aliased(asked: str, entries: list[tuple[str, Entry]]) -> str | None:
    aliases = {alias: key for key, entry in reversed(entries) for alias in entry.aliases}
    return aliases.get(match(asked, aliases.keys() - {ANY}) or "")


def not_allowed(model: str, limits: Limits) -> RequestError:
    """The same whether or not the mesh has that model."""
    message = f"You may not use {model[:256]!r}, but only {', '.join(limits.models)}."
    return RequestError(message, status=403, code="model_not_allowed", param="model")


def _not_found(message: str) -> RequestError:
    return RequestError(message, status=404, code="model_not_found", param="model")
