"""What precedes a request's newest message: its chat's older turns, or an earlier answer's tokens.

With `truncate` the oldest of it goes when the context is full. More goes than must, so that the
next requests begin as this one does, and find their start in the prefix cache.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from stagemesh.decoding.steps import Job
from stagemesh.decoding.tiles import Placed
from stagemesh.errors import RequestError
from stagemesh.requests import Chat, Finished, Generate, Sampling
from stagemesh.runtime.answering import prompting
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.models.served import Served
from stagemesh.tokenizer import Prompt

ANSWER_SHARE = 8
"""One part in so many of the context is left for the answer, unless that needs less."""


class Fitted(NamedTuple):
    prompt: Prompt
    tokens: Sequence[int]
    tiles: Sequence[Placed]
    dropped: int
    """How many of the chat's messages it leaves out."""


class Turns:
    """The ways to shorten a chat. Instructions and the newest question always stay.

    Whole turns go first, and then the steps that an agent has taken since that question.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        roles = [message.role for message in chat.messages]
        asked = max((n for n, role in enumerate(roles) if role == "user"), default=-1)
        newest = max((n for n, role in enumerate(roles) if role == "assistant"), default=-1)
        self._order = [n for n in range(max(asked, newest)) if n != asked and roles[n] != "system"]
        starts = (
            count
            for count, n in enumerate(self._order)
            if roles[n] == ("user" if n < asked else "assistant")
        )
        self.cuts = sorted({0, *starts, len(self._order)})
        """How many messages may go."""

    def without(self, count: int) -> Chat:
        gone = set(self._order[:count])
        kept = (message for n, message in enumerate(self._chat.messages) if n not in gone)
        return replace(self._chat, messages=tuple(kept))


@asynccontextmanager
async def fitted(
    served: Served, request: Generate, sampling: Sampling, caller: str, transcript: Transcript
) -> AsyncIterator[Fitted]:
    """A later head drops just what the first did."""
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    turns = Turns(chat) if chat and request.truncate else None
    param, begun = "messages" if chat else "prompt", transcript.beginning
    answer = served.context // ANSWER_SHARE
    room = served.context - max(min(request.max_tokens or answer, answer), 1)

    async def prepare(dropped: int, stack: AsyncExitStack) -> Fitted:
        given = turns.without(dropped) if turns else request.prompt
        whole = await prompting.around(served, given, request.infill, param)
        preparing = prompting.prepared(served, whole, sampling, caller)
        return Fitted(*await stack.enter_async_context(preparing), dropped)

    async def if_it_fits(dropped: int, stack: AsyncExitStack) -> Fitted | None:
        try:
            found = await prepare(dropped, stack)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return None
        return found if len(found.tokens) <= room else None

    async with AsyncExitStack() as stack:
        if begun or not (turns and turns.cuts[1:]):
            found = await prepare(begun.dropped if begun else 0, stack)
        elif whole := await if_it_fits(0, stack):
            found = whole
        else:
            low, high = 1, len(turns.cuts) - 1
            while low < high:
                await stack.aclose()
                middle = (low + high) // 2
                fits = await if_it_fits(turns.cuts[middle], stack)
                low, high = (low, middle) if fits else (middle + 1, high)
            found = await prepare(turns.cuts[_rounded(low, len(turns.cuts))], stack)
        if request.context:
            found = await _continued(served, request, found, room)
        if not begun:
            prompting.check_length(served, found.tokens, param)
        yield found


def _rounded(cut: int, cuts: int) -> int:
    """Up to a multiple of a power of two, which stays the same while the chat grows towards it."""
    step = 1 << max((2 * (cuts - cut) // 3).bit_length() - 1, 0)
    return min(cut + -cut % step, cuts - 1)


async def _continued(served: Served, request: Generate, own: Fitted, room: int) -> Fitted:
    """The mark that begins a text stays first, and is there once."""
    marks = await served.tokenizer.encode("", add_special=True)
    mark = list(marks[:1]) if list(own.tokens[:1]) == list(marks[:1]) else []
    before = list(request.context or ())
    before = before[len(mark) :] if before[: len(mark)] == mark else before
    if request.truncate and len(before) > (left := room - len(own.tokens)):
        before = before[len(before) - max(left, 0) // 2 :]
    tiles = [replace(tile, start=tile.start + len(before)) for tile in own.tiles]
    return own._replace(tokens=[*mark, *before, *own.tokens[len(mark) :]], tiles=tiles)


def noted(ending: Finished, request: Generate, job: Job, transcript: Transcript) -> Finished:
    """With what was dropped and, if it is asked for, the next request's context."""
    assert transcript.beginning
    ending = replace(ending, dropped_messages=transcript.beginning.dropped)
    if request.context is None:
        return ending
    rows = {at for tile in job.tiles for at in range(tile.start, tile.end)}  # which are no text
    prompt = (token for at, token in enumerate(job.prompt) if at not in rows)
    answer = [token for step in transcript.steps for token in step.tokens]
    return replace(ending, context=(*prompt, *answer[: ending.timings.predicted_n]))
