"""Scores a proposer on a trace's answers, with a tokenizer and no model."""

import statistics
import time
from array import array
from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.config.settings import Strategy
from stagemesh.decoding.simulation import SimulatedRing
from stagemesh.decoding.steps import Job
from stagemesh.errors import RequestError, UsageError
from stagemesh.proposer import Draft, Drafter, ProposerContext
from stagemesh.requests import Chat, Message, Sampling
from stagemesh.runtime.answering.traces import Conversation
from stagemesh.runtime.models.speculation import bounds_for
from stagemesh.tokenizer import Tokenizer

_ROOM = 1 << 16  # Drafts may run on past an end token, as they do live.

Turn = tuple[Job, Sequence[int]]
"""A request, and the answer that it got."""


class Score(Struct, frozen=True, kw_only=True):
    proposer: str
    drafted: int
    accepted: int
    acceptance: float
    tokens_per_round_trip: float
    lookup_microseconds: float
    """The median."""
    speedup: float
    """Over no drafts, from each answer's first token to its last, with lookups counted."""


async def turns_of(
    conversations: Sequence[tuple[str, Conversation]], tokenizer: Tokenizer
) -> list[Turn]:
    turns = []
    for place, conversation in conversations:
        for index, message in enumerate(conversation.chat.messages):
            if message.role == "assistant" and index >= max(conversation.history, 1):
                try:
                    turns.append(await _turn(conversation, index, tokenizer))
                except RequestError as error:
                    raise UsageError(f"{place}: {error}") from None
    return [(job, answer) for job, answer in turns if answer]


async def _turn(conversation: Conversation, index: int, tokenizer: Tokenizer) -> Turn:
    chat, message = conversation.chat, conversation.chat.messages[index]
    prompt = await _tokens(replace(chat, messages=chat.messages[:index]), tokenizer)
    answer = list(await tokenizer.encode(message.reasoning))
    written: list[int] = []
    if message.tool_calls:
        # Only the template knows how the model spells a call, and only in a turn that has ended.
        call = replace(message, reasoning="")
        result = Message("tool", "done", tool_call_id=message.tool_calls[0].id)
        later = replace(chat, messages=(*chat.messages[:index], call, result))
        whole = await _tokens(later, tokenizer)
        pairs = enumerate(zip(prompt, whole, strict=False))
        shared = next((n for n, (one, other) in pairs if one != other), len(prompt))
        written += takewhile(lambda token: token not in tokenizer.ends, whole[shared:])
    answer += written or await tokenizer.encode(message.content)
    ends = set() if conversation.cut_short and index == len(chat.messages) - 1 else tokenizer.ends
    if ends:
        # The one that the template ends its turns with.
        answer.append(next((token for token in reversed(prompt) if token in ends), min(ends)))
    room = len(answer) + (_ROOM if ends else 0)
    job = Job(
        prompt=array("I", prompt),
        max_tokens=room,
        sampling=Sampling(seed=0),
        ends=ends,
        caller=conversation.caller,
    )
    return job, answer


async def _tokens(chat: Chat, tokenizer: Tokenizer) -> Sequence[int]:
    return (await tokenizer.prepare(chat, Sampling())).tokens


def score(
    strategy: Strategy,
    turns: Sequence[Turn],
    tokenizer: Tokenizer,
    *,
    stages: int,
    step_seconds: float,
    rtt: float,
) -> Score:
    assert strategy.proposer
    name = strategy.proposer.name
    proposer = strategy.proposer.create(
        ProposerContext(
            tokenizer=tokenizer,
            ngram_min=strategy.ngram_min,
            ngram_max=strategy.ngram_max,
            history_scope=strategy.history_scope,
        )
    )
    ring = SimulatedRing(bounds_for(strategy), tokenizer.size, stages, step_seconds, rtt)
    lookups: list[float] = []
    for job, answer in turns:
        ring.run(job, answer, _Examined(name, proposer.open(job.caller), tokenizer.size, lookups))
    counters = ring.counters
    return Score(
        proposer=name,
        drafted=counters.drafted_tokens,
        accepted=counters.accepted_tokens,
        acceptance=counters.accepted_tokens / max(counters.drafted_tokens, 1),
        tokens_per_round_trip=counters.generated_tokens / ring.round_trips,
        lookup_microseconds=statistics.median(lookups or [0]) * 1e6,
        speedup=ring.plain_seconds / (ring.seconds + sum(lookups)) if ring.plain_seconds else 1.0,
    )


class _Examined:
    """Times a drafter. Unlike a node, it hides no fault: the proposer's author is watching."""

    def __init__(self, name: str, drafter: Drafter, vocabulary: int, lookups: list[float]) -> None:
        self._name = name
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._lookups = lookups

    def extend(self, tokens: Sequence[int]) -> None:
        self._drafter.extend(list(tokens))

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        start = time.perf_counter()
        draft = self._drafter.propose(guessed, limit)
        self._lookups.append(time.perf_counter() - start)
        tokens = list(draft.tokens[:limit])
        if not all(0 <= token < self._vocabulary for token in tokens):
            raise UsageError(f"The {self._name} proposer drafted an id that is not a token's.")
        if draft.chances is None:
            return Draft(tokens)
        if len(draft.chances) < len(tokens):
            raise UsageError(f"The {self._name} proposer gave fewer chances than tokens.")
        return Draft(tokens, draft.chances[: len(tokens)])
