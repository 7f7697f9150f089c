"""Which model a request means, and where it should go next. Adverts in, a choice out."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Purpose
from stagemesh.callers import Limits
from stagemesh.config.spelling import match
from stagemesh.errors import RequestError
from stagemesh.presets import ANY, LATEST, Preset, aliases, look_up, permitted, plain
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.peers.adverts import Advert, Entry, Identity, Phase, Why
from stagemesh.status import ModelStatus, StoredStatus


class At(Struct, frozen=True):
    """Put it to the head on this node, which may be the one that was called."""

    node: str


class Load(Struct, frozen=True):
    node: str
    stopgap: bool = False
    """Its head may be restarting, and is worth waiting for if this load fails."""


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
    presets: tuple[Preset, ...] = ()
    """With the aliases that settings give."""
    limits: Limits = Limits()
    hidden: frozenset[str] = frozenset()
    """Models that may be reached only through a preset."""

    def within(self, limits: Limits) -> "Directory":
        """As if the mesh had only the models and presets that these allow."""
        if not limits.models:
            return self
        presets, others = permitted(limits, self.presets), aliases(self.presets)
        reached = {each.model for each in presets}
        hidden = {key for key in reached if not limits.allows(key, others.get(key, ()))}

        def narrowed(advert: Advert) -> Advert:
            models = {k: e for k, e in advert.models.items() if k in reached or limits.allows(k)}
            return replace(advert, models=models)

        return replace(
            self,
            present={key: narrowed(advert) for key, advert in self.present.items()},
            departed={key: (narrowed(each), since) for key, (each, since) in self.departed.items()},
            presets=presets,
            limits=limits,
            hidden=self.hidden | hidden,
        )

    def permit(self, model: str, preset: str | None) -> Preset:
        """What a client node may have meant. With None, any of the model's names will do."""
        for each in self.presets:
            called = preset in (None, each.name) or (not preset and each.changes_nothing)
            if each.model == model and called:
                return each
        reached = any(each.model == model for each in self.presets) and model not in self.hidden
        if not preset and (reached or self.limits.allows(model)):
            return Preset(name=model, model=model)
        if preset and self.limits.allows(preset):
            raise _not_found(f"{model} has no preset {preset[:256]!r} now.")
        raise not_allowed(preset or model, self.limits)

    def name(self, asked: str | None, made_for: Purpose | None) -> tuple[Preset, bool]:
        """What a name means, and whether that was chosen only for its purpose."""
        if asked is not None and (found := self._called(asked)):
            return found, False
        here, recent = _entries(self.present.values()), _entries(self._recent())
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
            open_to_any = {each.model for each in self.presets if each.name == ANY}
            models = [key for key, _ in suited if key in open_to_any]
        if models and models[0] in self.hidden:
            return self.permit(models[0], None), False
        if models:
            return plain(models[0], self.presets), True
        if asked is not None and not self.limits.allows(asked.removesuffix(LATEST)):
            raise not_allowed(asked, self.limits)
        problem = "The request names no model" if asked is None else f"There is no model {asked!r}"
        if len(suited) < len(here) + len(recent):
            problem += f", and only one that is made to {made_for} can answer unnamed"
        served = ", ".join(sorted({*_served(here)} - self.hidden))
        message = f"{problem}. The mesh serves {served or 'none'}"
        stored = [key for key in self.stored() if key not in self.hidden]
        raise _not_found(message + (f", and can load {', '.join(stored)}." if stored else "."))

    def _called(self, asked: str) -> Preset | None:
        """What is present wins over what has departed, and a served model over a preset."""
        here = _entries(self.present.values())
        gone = _entries(advert for advert, _ in self.departed.values())
        offered, lost = ([k for k, e in each if self._offers(e)] for each in (here, gone))

        def by_id(models: Iterable[str]) -> Preset | None:
            shown = [key for key in models if key not in self.hidden]
            key = match(asked, shown) or match(asked.removesuffix(LATEST), shown)
            return plain(key, self.presets) if key else None

        if found := (
            by_id(_served(here))
            or look_up(asked, [each for each in self.presets if each.model in offered])
            or by_id(offered)
            or by_id(lost)
            or look_up(asked, [each for each in self.presets if each.model in lost])
        ):
            return found
        if found := by_id(key for key, entry in here if entry.why is Why.MISSING):
            cause = f"There is no model {found.model!r}: its files have been moved or deleted."
            raise _not_found(f"{cause} Put them back, or pull it again.")
        if found := look_up(asked, self.presets):
            cause = f"{found.name} is a preset of {found.model}, which no node offers."
            raise _not_found(f"{cause} Pull that or load it.")
        return None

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
        if not ready and (host := self._host(model, entries, weights, resumed)):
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
        self, model: str, entries: Mapping[str, Entry], weights: Identity | None, resumed: bool
    ) -> Load | RequestError | None:
        """The node that has it as a guest, or else should. None if it is to be waited for."""
        if any(entry.why.named for entry in entries.values()):
            return None
        restarting = any(key == model and e.why.named for key, e in _entries(self._recent()))
        if guest := next((key for key, e in entries.items() if e.why is Why.GUEST), None):
            return Load(guest, restarting)
        unloaded = resumed and any(entry.why is Why.UNLOADED for entry in entries.values())
        able = [key for key, entry in entries.items() if entry.stored]
        if restarting and weights:  # no other weights could finish its answer
            stored = {key: Identity(entries[key].stored_sha256) for key in able}
            able = [key for key in able if weights.may_match(stored[key])]
        if unloaded or not (self.loads and able):
            return None
        if len({entries[key].stored_sha256 for key in able} - {None}) > 1:
            nodes = " and ".join(self.present[key].name for key in able)
            message = f"{nodes} store different weights as {model}. Remove one, or `mesh load` one."
            return RequestError(message, status=409, code="model_ambiguous", param="model")
        return Load(max(able, key=lambda key: (self.present[key].capacity, key)), restarting)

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


def not_allowed(model: str, limits: Limits) -> RequestError:
    """The same whether or not the mesh has that model."""
    message = f"You may not use {model[:256]!r}, but only {', '.join(limits.models)}."
    return RequestError(message, status=403, code="model_not_allowed", param="model")


def _not_found(message: str) -> RequestError:
    return RequestError(message, status=404, code="model_not_found", param="model")
