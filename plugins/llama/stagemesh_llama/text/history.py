"""Fits any conversation to what a chat template accepts, and loses none of its instructions.

What becomes of a message depends on the template and on its own turn, never on later turns. So a
conversation that grows keeps the tokens of its earlier turns, and the prefix cache hits.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from stagemesh import Chat, Message, RequestError, ToolCall
from stagemesh_llama.text.habits import Habits, Render

T = TypeVar("T")

_NO_RESULT = "[This call has no result.]"
_USER_FILLER = Message("user", "Begin.")
_ASSISTANT_FILLER = Message("assistant", "OK.")


class Template:
    def __init__(self, render: Render) -> None:
        self._habits = Habits(render)

    def apply(self, chat: Chat, prepare: Callable[[Chat], T]) -> T:
        """What `prepare` makes of the fitted conversation.

        Some templates object to an answer's very words. They get it all as one user's message.
        """
        fitted = self.fit(chat)
        try:
            return prepare(fitted)
        except RequestError as refusal:
            if refusal.param == "messages" and any(m.role == "assistant" for m in chat.messages):
                with suppress(RequestError):
                    return prepare(replace(fitted, messages=_transcript(chat.messages)))
            raise

    def fit(self, chat: Chat) -> Chat:
        kwargs = chat.template_kwargs
        if isinstance(effort := kwargs.get("reasoning_effort"), str):
            kwargs = kwargs | {"reasoning_effort": self._habits.effort(effort)}
        return replace(chat, messages=_Fitting(self._habits, chat).run(), template_kwargs=kwargs)


class _Fitting:
    """Each step takes messages and gives messages. `Habits.takes` explains the letters."""

    def __init__(self, habits: Habits, chat: Chat) -> None:
        self._habits = habits
        self._messages = chat.messages
        self._tools = bool(chat.tools)
        self._may_call = self._tools or any(message.tool_calls for message in chat.messages)
        self._ids = {""}
        """Templates find a result's call by its id, so no two calls may share one."""

    def run(self) -> tuple[Message, ...]:
        messages: Iterable[Message] = self._messages
        steps = self._speaking, self._calls, self._instructions, self._repeats, self._gaps
        for step in steps:
            messages = step(list(messages))
        return tuple(messages)

    def _takes(self, *shapes: str, **how: bool) -> bool:
        return all(self._habits.takes(shape, tools=self._tools, **how) for shape in shapes)

    def _takes_calls(self, *shapes: str) -> bool:
        """Shapes with calls are no reason to change a conversation that will have none."""
        return not self._may_call or not self._takes("UCT") or self._takes(*shapes)

    def _speaking(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Only an assistant calls and reasons, and one that said nothing may have to go."""
        for index, message in enumerate(messages):
            if message.role != "assistant":
                yield replace(message, reasoning="", tool_calls=())
            elif message.content or message.tool_calls:
                yield message
            elif index + 1 == len(messages):
                yield from [message] * bool(message.reasoning)  # or nothing is there to continue
            elif self._takes("UEU"):
                yield message

    def _calls(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Each call is followed by its result, and each result follows its call."""
        for caller, after in _turns(messages):
            results = [message for message in after if message.role == "tool"]
            answers = _match(caller.tool_calls if caller else (), results)
            if caller and caller.tool_calls:
                yield from self._exchange(caller, answers)
            elif caller:
                yield caller
            matched = set(map(id, answers))
            for message in after:
                if message.role != "tool":
                    yield message
                elif id(message) not in matched:
                    yield _result_in_words(message)

    def _exchange(self, caller: Message, answers: Sequence[Message | None]) -> Iterator[Message]:
        calls = tuple(self._identified(caller.tool_calls))
        results = [
            replace(answer or Message("tool", _NO_RESULT), tool_call_id=call.id)
            for call, answer in zip(calls, answers, strict=True)
        ]
        if not self._takes("UCT", named=False):
            results = [replace(r, name=call.name) for call, r in zip(calls, results, strict=True)]
        if not self._takes("UCT"):
            yield _calls_in_words(replace(caller, tool_calls=calls))
            yield _joined([_result_in_words(result) for result in results])
        elif len(calls) == 1 or self._takes("UPTT"):
            yield replace(caller, tool_calls=calls)
            yield from results
        else:
            for call, result in zip(calls, results, strict=True):
                yield replace(caller, tool_calls=(call,))
                yield result
                caller = Message("assistant")

    def _identified(self, calls: Iterable[ToolCall]) -> Iterator[ToolCall]:
        for call in calls:
            # Mistral's templates refuse any id but one of nine letters and digits.
            fits = re.fullmatch("[A-Za-z0-9]{9}", call.id) or self._takes("UCT", any_id=True)
            if call.id in self._ids or not fits:
                digest = hashlib.sha256(msgspec.json.encode([len(self._ids), call])).hexdigest()
                call = replace(call, id=digest[:9])
            self._ids.add(call.id)
            yield replace(call, name=call.name or "unnamed")

    def _instructions(self, messages: Sequence[Message]) -> Iterator[Message]:
        """An instruction stays where it was given, in another's message if it must."""
        count = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        opening, rest = list(messages[:count]), list(messages[count:])
        if count > 1 and not self._takes("SSU", "SSUAU"):
            opening = [_joined(opening)]
        if opening and not (self._takes("SU", "SUAU") and self._takes_calls("SUCT")):
            first = [rest.pop(0)] if rest and rest[0].role == "user" else []
            opening = [replace(_joined(opening + first), role="user")]
        yield from opening
        if not any(message.role == "system" for message in rest) or (
            self._takes("SUASU", "UASU", "SUS", "SUSSAU", "SUASAU", "SUSU")
            and self._takes_calls("SUCTS", "SUCTSCT", "SUCTSAU")
        ):
            yield from rest
            return
        # It joins a tool's result too: at a user's turn, templates drop the reasoning before it.
        held: list[Message] = []
        for message in rest:
            if message.role == "system":
                text = f"<system-reminder>\n{message.content}\n</system-reminder>"
                held.append(Message("user", text))
                continue
            if held:
                yield _joined(held)
            held = [] if message.role == "assistant" else [message]
            if not held:
                yield message
        if held:
            yield _joined(held)

    def _repeats(self, messages: Sequence[Message]) -> Iterator[Message]:
        for role, group in groupby(messages, lambda message: message.role):
            run = list(group)
            if (
                len(run) == 1
                or role in ("system", "tool")
                or (
                    self._takes("SUU" if role == "user" else "UAAU")
                    and (self._takes("UAUU") if role == "user" else self._takes_calls("UACT"))
                )
            ):
                yield from run
            else:
                yield _joined(run)

    def _gaps(self, messages: Sequence[Message]) -> Iterator[Message]:
        """A few words stand in for a turn that the template cannot do without."""
        count = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        yield from messages[:count]
        opening, first = "S" * bool(count), messages[count : count + 1]
        if not first or first[0].role != "user":
            shapes = [opening + "AU", opening + "A"] if first else [opening]
            if not (messages and self._takes(*shapes) and self._takes_calls(opening + "CT")):
                yield _USER_FILLER
        for before, message in zip([None, *messages[count:]], messages[count:], strict=False):
            interrupts = before and (before.role, message.role) == ("tool", "user")
            if interrupts and not self._takes("UCTU", "UCTUAU"):
                yield _ASSISTANT_FILLER
            yield message


def _turns(messages: Sequence[Message]) -> Iterator[tuple[Message | None, list[Message]]]:
    """Each assistant's message, with all that follows it before the next."""
    said: list[Message] = []
    after: list[Message] = []
    calling = False
    for message in messages:
        if message.role != "assistant":
            after.append(message)
        elif calling and not after:  # some clients send a message for each call
            said.append(message)
        else:
            yield _joined(said) if said else None, after
            said, after, calling = [message], [], bool(message.tool_calls)
    yield _joined(said) if said else None, after


def _match(calls: Sequence[ToolCall], results: Sequence[Message]) -> list[Message | None]:
    """Each call's result: by its id, or in order where either has none."""
    by_id: dict[str, deque[Message]] = {}
    for result in results:
        by_id.setdefault(result.tool_call_id, deque()).append(result)
    answers = [by_id[call.id].popleft() if by_id.get(call.id) else None for call in calls]
    known = {"", *(call.id for call in calls)}
    nameless = by_id.get("", deque())
    strangers = deque(result for result in results if result.tool_call_id not in known)
    for index, call in enumerate(calls):
        if answers[index] is None and (left := nameless if call.id else strangers):
            answers[index] = left.popleft()
    return answers


def _joined(messages: Sequence[Message]) -> Message:
    return replace(
        messages[0],
        content="\n\n".join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )


def _calls_in_words(message: Message) -> Message:
    """As a model whose template has no calls is made to write them."""
    calls = ", ".join(
        f'{{"name": {msgspec.json.encode(call.name).decode()}, "arguments": {call.arguments}}}'
        for call in message.tool_calls
    )
    written = Message("assistant", calls and f"[{calls}]")
    return _joined([replace(message, tool_calls=()), written])


def _result_in_words(result: Message) -> Message:
    return Message("user", f"The result of {result.name or 'a tool call'}:\n{result.content}")


def _transcript(messages: Sequence[Message]) -> tuple[Message]:
    turns = (f"[{message.role}]\n{_calls_in_words(message).content}" for message in messages)
    heading = "Here is a conversation so far. You are its assistant: take your next turn."
    return (Message("user", "\n\n".join((heading, *turns))),)
