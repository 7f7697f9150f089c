"""How a model would run at each size: its options, exactness and drafts, and its traits there."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Backend, Manifest, Model, StageOptions, Traits
from stagemesh.config.settings import ModelSettings
from stagemesh.decoding import packing
from stagemesh.errors import UsageError
from stagemesh.placement.fit import CONTEXT_FLOOR, choices
from stagemesh.runtime.models.draft_model import DraftFit
from stagemesh.runtime.models.placing import Held
from stagemesh.runtime.models.reach import reach_of
from stagemesh.runtime.models.speculation import Speculation
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.serving.projecting import KEPT_BYTES

CPU_WIDTH, FULL_WIDTH = 128, 512
"""The widest frame. A stage's buffers grow with it, and a CPU gains from more only with experts."""

Size = tuple[int, int, int]
"""The context, the requests at once, and the slots."""


class Fit(Struct, frozen=True):
    options: StageOptions
    traits: Traits
    parallel: int
    no_drafts: str = ""
    """Why `auto` makes none."""
    draft: DraftFit | None = None
    no_draft_model: str = ""
    """Why `auto` does without the one that it found."""
    for_disk: bool = False
    """Whether its sizes were chosen with experts on disk."""

    @property
    def planned(self) -> Traits:
        """With its draft model's time."""
        return self.draft.added_to(self.traits) if self.draft else self.traits

    @property
    def for_draft(self) -> list[Held]:
        """The memory of its draft model, as a debit."""
        if not (taken := self.draft and self.draft.placement):
            return []
        return [Held(taken.node, -taken.ram, tuple(-n for n in taken.offload.memory))]


class Assessor:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        settings: ModelSettings,
        speculation: Speculation,
        offer: Callable[[], Advert],
    ) -> None:
        self._backend, self._model, self._settings = backend, model, settings
        self._speculation, self._offer = speculation, offer
        self._reach = reach_of(settings, model.manifest.context, model.manifest.causal)
        if settings.ctx_size and not model.manifest.causal:  # it may be meant for a chat model
            self._settings = replace(settings, ctx_size=min(settings.ctx_size, self._reach))
        self._fits: dict[tuple[int, int, int, int], Fit] = {}
        self._has_experts = False

    def sizes(self, *, to_floor: bool) -> list[Size]:
        settings, manifest = self._settings, replace(self._model.manifest, context=self._reach)
        sizes = choices(manifest, settings.ctx_size, settings.parallel)
        return [size for size in sizes if size[0] >= to_floor * min(CONTEXT_FLOOR, sizes[0][0])]

    async def fit(self, size: Size, width: int = 0) -> Fit:
        if (key := (*size, width)) not in self._fits:
            self._fits[key] = await self._assess(*key)
        return self._fits[key]

    async def _assess(self, context: int, parallel: int, slots: int, wide: int) -> Fit:
        settings, strategy, offer = self._settings, self._settings.strategy, self._offer()
        manifest, name = self._model.manifest, settings.model
        attached = self._speculation.attached
        generates = manifest.purpose == "generate"
        width = FULL_WIDTH if offer.vram or self._has_experts else CPU_WIDTH
        width = max(width, wide, manifest.projector.width if manifest.projector else 0)
        if not generates:
            width = packing.TOKENS if manifest.causal else context
        options = StageOptions(
            context=context,
            slots=slots if settings.prefix_cache and generates else parallel,
            width=min(width, context),
            cache_type_k=settings.cache_type_k,
            cache_type_v=settings.cache_type_v,
            activation_type=settings.activation_type,
            rope_scaling=settings.rope_scaling,
            rope_scale=settings.rope_scale,
            yarn_orig_ctx=settings.yarn_orig_ctx,
            exact=bool(settings.exact),
            drafts=generates and bool(strategy.proposer or attached or self._speculation.batch),
            attached_tokens=attached.tokens if attached else 0,
            images=bool(manifest.projector),
        )
        traits = with_projector(await self._backend.assess(self._model, options), manifest)
        self._has_experts = bool(traits.expert_blobs)
        if self._has_experts and generates and options.width < min(FULL_WIDTH, context):
            return await self._assess(context, parallel, slots, wide)

        if (rows := options.activation_type) not in traits.activation_types:
            raise UsageError(f"The backend of {name} has no --activation-type {rows}. Use f32.")
        inexact = traits.inexact or ("" if offer.arithmetic else "this node computes on a GPU")
        if rows != "f32":
            inexact = f"--activation-type {rows} rounds what crosses a link"
        if settings.exact and inexact:
            raise UsageError(f"--exact cannot hold for {name}: {inexact}. Use --no-exact.")
        options = replace(options, notes=traits.notes)
        if settings.exact is None and traits.exact_is_free and not inexact:
            options = replace(options, exact=True)

        if traits.rewind or not options.drafts:
            return Fit(options, traits, parallel)
        why = f"the {manifest.architecture} architecture cannot roll back a wrong draft"
        if not strategy.auto:
            raise UsageError(f'{name} cannot use {strategy.sources[-1].name}: {why}. Use "auto".')
        return Fit(replace(options, drafts=False, attached_tokens=0), traits, parallel, why)


def with_projector(traits: Traits, manifest: Manifest) -> Traits:
    """Its memory goes to the first layer, which is always the head's, as its blob has."""
    if not manifest.projector:
        return traits
    weights = sum(blob.size for blob in manifest.blobs if blob.name == manifest.PROJECTOR)
    first = traits.cache_bytes[0] + max(manifest.projector.memory - weights, 0) + KEPT_BYTES
    kept, *later = traits.ram_bytes or (0,)
    return replace(
        traits,
        cache_bytes=(first, *traits.cache_bytes[1:]),
        ram_bytes=(kept + manifest.projector.ram + KEPT_BYTES, *later),
    )
