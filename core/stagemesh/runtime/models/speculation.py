"""Builds a model's proposer and the controller's bounds from its strategy."""

import math
from collections.abc import Sequence
from contextlib import suppress

import anyio.from_thread

from stagemesh.config.settings import Strategy
from stagemesh.decoding.controller import Bounds
from stagemesh.decoding.steps import Job
from stagemesh.errors import RequestError
from stagemesh.proposer import Draft, ProposerContext
from stagemesh.requests import Sampling
from stagemesh.runtime.models.served import Served
from stagemesh.runtime.serving.drafting import Drafting
from stagemesh.tokenizer import Tokenizer


class DraftModel:
    """The `LocalModel` contract, over the same decode path as any other model."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self.tokenizer = served.tokenizer

    def predict(self, tokens: Sequence[int], limit: int, caller: str) -> Draft:
        return anyio.from_thread.run(self._predict, tokens, limit, caller)

    async def _predict(self, tokens: Sequence[int], limit: int, caller: str) -> Draft:
        job = Job(
            prompt=tokens,
            max_tokens=min(limit, self._served.context - len(tokens)),
            sampling=Sampling(temperature=0, logprobs=0),
            ends=self.tokenizer.ends,
            caller=caller,
        )
        drafted: list[int] = []
        chances: list[float] = []
        if job.max_tokens > 0:
            # A late draft is dropped, but the prompt that made it late is then cached for the next.
            with anyio.CancelScope(shield=True), suppress(RequestError):
                async with self._served.run(job) as steps:
                    async for step in steps:
                        drafted += step.tokens
                        chances += (math.exp(own[0][1]) for own in step.logprobs)
        return Draft(drafted, chances)


def drafting_for(
    strategy: Strategy, tokenizer: Tokenizer, draft_model: Served | None
) -> Drafting | None:
    if not (spec := strategy.proposer):
        return None
    context = ProposerContext(
        tokenizer=tokenizer,
        ngram_min=strategy.ngram_min,
        ngram_max=strategy.ngram_max,
        history_scope=strategy.history_scope,
        draft_model=DraftModel(draft_model) if draft_model else None,
    )
    return Drafting(spec.name, spec.create(context), spec.inline, tokenizer.size)


def bounds_for(strategy: Strategy) -> Bounds:
    usual = Bounds()
    least = strategy.verify_window_min_tokens or usual.least
    most = strategy.verify_window_max_tokens or max(usual.most, least)
    proposal = strategy.ngram_max_proposal_tokens or max(usual.proposal, most)
    return Bounds(
        least=least,
        most=most,
        depth=strategy.verify_window_pipeline_depth or usual.depth,
        proposal=proposal,
        extension=min(strategy.extension_max_tokens or proposal, proposal),
    )


def strategy_name(strategy: Strategy, mtp: bool) -> str:
    if not (spec := strategy.proposer):
        return "disabled"
    return f"native-mtp+{spec.name}" if mtp and not spec.native else spec.name
