"""Scores a proposer on a trace's answers, with a tokenizer and not the model."""

import statistics
import time
from array import array
from collections.abc import Sequence
from contextlib import closing
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.decoding.simulation import SimulatedRing
from stagemesh.decoding.steps import Job
from stagemesh.errors import RequestError, UsageError
from stagemesh.proposer import Brief, Draft
from stagemesh.requests import Chat, Message, Sampling
from stagemesh.runtime.replay.traces import Conversation
from stagemesh.runtime.serving.drafter import (
    BadDraftError,
    Hired,
    Inline,
    SequenceDrafter,
    Threaded,
)
from stagemesh.runtime.serving.drafting import Drafting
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
    last = index == len(chat.messages) - 1
    # An earlier answer was drawn with another seed, and to another prediction.
    sampling = conversation.sampling if last else replace(conversation.sampling, seed=None)
    brief = Brief(
        prompt_length=len(prompt),
        sampling=sampling,
        tools=chat.tools,
        prediction=await tokenizer.encode(conversation.prediction) if last else (),
    )
    job = Job(
        prompt=array("I", prompt),
        max_tokens=room,
        sampling=Sampling(seed=0),
        ends=ends,
        caller=conversation.caller,
        brief=brief,
    )
    return job, answer


async def _tokens(chat: Chat, tokenizer: Tokenizer) -> Sequence[int]:
    with closing(await tokenizer.prepare(chat, Sampling())) as prompt:
        return prompt.tokens


async def score(
    name: str,
    proposers: Sequence[Hired],
    turns: Sequence[Turn],
    simulated: SimulatedRing,
    vocabulary: int,
) -> Score:
    """Every proposer is called on this thread, so that it is timed and never late."""
    lookups: list[float] = []

    class Examined(SequenceDrafter):
        """Unlike a node, it hides no fault: the proposer's author is watching."""

        def propose(self, guessed: list[int], limit: int) -> Draft:
            start = time.perf_counter()
            draft = super().propose(guessed, limit)
            lookups.append(time.perf_counter() - start)
            return draft

        def give_up(self, error: Exception) -> None:
            if isinstance(error, BadDraftError):
                raise UsageError(f"The {self.hired.name} proposer {error}.") from None
            raise error

    at_once = [Inline(h.name, h.proposer) if isinstance(h, Threaded) else h for h in proposers]
    drafting = Drafting(simulated.scheduler, at_once, vocabulary, Examined)
    for job, answer in turns:
        await simulated.run(job, answer, drafting)
    counters, seconds = simulated.counters, simulated.seconds + sum(lookups)
    turns_taken = counters.lookups - len(lookups)
    lookups += [drafting.turn_seconds / max(turns_taken, 1)] * turns_taken
    return Score(
        proposer=name,
        drafted=counters.drafted_tokens,
        accepted=counters.accepted_tokens,
        acceptance=counters.accepted_tokens / max(counters.drafted_tokens, 1),
        tokens_per_round_trip=counters.generated_tokens / simulated.round_trips,
        lookup_microseconds=statistics.median(lookups or [0]) * 1e6,
        speedup=simulated.plain_seconds / seconds if simulated.plain_seconds else 1.0,
    )
