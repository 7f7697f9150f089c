"""Answers `mesh plan`: where a model is, or where it would go."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from stagemesh.errors import UsageError
from stagemesh.placement.lock import Lock, lock_for
from stagemesh.placement.planner import NoPlanError, Plan
from stagemesh.runtime.serving.fitting import Fitter
from stagemesh.runtime.serving.head import Head
from stagemesh.runtime.site import Site


class Question(Struct, frozen=True, forbid_unknown_fields=True):
    """A REF, and the settings that should differ from the node's own."""

    model: str
    split: bool = False
    ctx_size: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    parallel: Annotated[int, Meta(ge=1, le=128)] | None = None


class Preview(Struct, frozen=True):
    model: str
    running: bool
    """The model is being served on this plan now."""
    ctx_size: int
    parallel: int
    plan: Plan
    lock: Lock | None
    """None for a single stage."""


async def preview(site: Site, question: Question, head: Head | None, lock: Lock | None) -> Preview:
    backend, model_id = site.backend_for(question.model)
    changes = {name: value for name, value in asdict(question).items() if value}
    settings = replace(head.settings if head else site.settings.defaults, **changes)
    if head and head.shelf:
        model = site.library.model(head.shelf.manifest, range(0))
    else:
        model = await backend.resolve(question.model, site.library.store, site.progress)
        site.library.store.remember(model_id, question.model, model)

    fit, now = (head.fit, head.topology.plan) if head and head.topology else (None, None)
    resized = question.ctx_size or question.parallel
    if fit and now and not resized and len(now.stages) > question.split:
        plan = now
    else:
        try:
            fit, plan = await Fitter(site, backend, model, settings, lock).choose(freed=now)
        except NoPlanError as error:
            raise UsageError(str(error)) from None
    pinned = lock_for(model_id, model.manifest, plan) if len(plan.stages) > 1 else None
    return Preview(model_id, plan is now, fit.options.context, fit.parallel, plan, pinned)
