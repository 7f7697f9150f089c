"""A second head, given the first one's transcript, completes the stream from any point."""

import pytest
from msgspec.structs import replace

from harness.parrot import READ, THINKS_AND_CALLS, Parrot, qwen
from stagemesh import (
    Chat,
    Delta,
    Finished,
    Generate,
    Message,
    RequestError,
    Sampling,
    Tokenize,
    Tool,
)
from stagemesh.runtime.answering.calls import call
from stagemesh.runtime.answering.relay import Relay
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.faults import HeadLostError

pytestmark = pytest.mark.anyio

CHAT = Chat(messages=(Message("user", "Read."),), tools=(Tool("read", "", READ),))


@pytest.fixture
def qwen_parrot(smol):
    return qwen(smol)


async def relayed(request, first, second, lost_after):
    delivered = []
    relay = Relay(request, Transcript(), delivered.append)
    for head, count in ((first, lost_after), (second, None)):
        async with call(head, relay.rest(head.id), head.measured.append, relay.transcript) as told:
            while count != 0 and (event := await anext(told, None)):
                relay.pass_on(event)
                count = count and count - 1
        if count is None or relay.is_whole:
            break
        relay.hand_on(HeadLostError("It has gone."))
    return delivered


def without_ids_and_times(event):
    if isinstance(event, Delta):
        return replace(event, calls=tuple(replace(c, id=bool(c.id)) for c in event.calls))
    if isinstance(event, Finished):
        counts = event.timings
        return event.reason, counts.prompt_n, counts.predicted_n, counts.draft_n_accepted
    return event


async def test_reasoning_text_and_calls_are_the_same_wherever_the_head_is_lost(qwen_parrot):
    request = Generate(prompt=CHAT, sampling=Sampling(logprobs=1))
    whole = await relayed(request, qwen_parrot, None, None)
    assert {call.index for e in whole if isinstance(e, Delta) for call in e.calls} == {0, 1}
    for lost_after in range(len(whole) + 1):
        events = await relayed(request, qwen_parrot, qwen_parrot, lost_after)
        assert [*map(without_ids_and_times, events)] == [*map(without_ids_and_times, whole)]
    assert qwen_parrot.running == 0


async def test_half_a_character_is_completed_by_the_next_head():
    parrot = Parrot("é🙂é🙂", window=3)
    for lost_after in range(1, 5):
        events = await relayed(Generate(prompt="x"), parrot, parrot, lost_after)
        assert "".join(e.text for e in events if isinstance(e, Delta)) == "é🙂é🙂"


async def test_a_head_that_would_tell_it_differently_ends_the_answer(qwen_parrot, monkeypatch):
    other = Parrot(THINKS_AND_CALLS, qwen_parrot.tokenizer)
    prepare = other.tokenizer.prepare
    other.tokenizer = type(
        "Raw", (), {"__getattr__": lambda _, n: getattr(qwen_parrot.tokenizer, n)}
    )()
    other.tokenizer.prepare = lambda _, sampling: prepare("no template", sampling)
    whole = await relayed(Generate(prompt=CHAT), qwen_parrot, None, None)
    with pytest.raises(RequestError, match="same chat template"):
        await relayed(Generate(prompt=CHAT), qwen_parrot, other, len(whole) - 2)


async def test_a_head_with_too_short_a_context_says_so():
    first, second = Parrot("a long answer"), Parrot("a long answer")
    second.context = 5
    with pytest.raises(RequestError, match="too short a context"):
        await relayed(Generate(prompt="x"), first, second, 8)


async def test_tokens_that_come_in_parts_come_once_and_whole():
    request, parrot = Tokenize(prompt="abcdefg", per_event=2), Parrot()
    for lost_after in range(5):
        events = await relayed(request, parrot, parrot, lost_after)
        assert bytes(token for event in events for token in event.tokens) == b"abcdefg"
