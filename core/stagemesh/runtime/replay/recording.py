"""`--record`: appends each finished chat to a trace."""

import os
import secrets
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import BinaryIO

import anyio
import structlog
from anyio import to_thread
from msgspec.structs import replace

from stagemesh.errors import UsageError
from stagemesh.requests import Chat, Delta, Event, Finished, Generate, Message, Request, ToolCall
from stagemesh.runtime.replay.traces import Conversation, line_of

log = structlog.get_logger()


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = anyio.CapacityLimiter(1)
        try:
            self._open().close()
        except OSError as error:
            raise UsageError(f"--record {path} cannot be written: {error.strerror}.") from None
        log.warning("every chat's text is being recorded", file=str(path))

    def seeded(self, request: Request) -> Request:
        """With a seed, so that a replay's drafter can make the draws that the model made."""
        if isinstance(request, Generate) and request.sampling.seed is None:
            return replace(request, sampling=replace(request.sampling, seed=secrets.randbits(53)))
        return request

    def watch(self, request: Request, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        """The same events. The chat is in the trace by the time that `Finished` is passed on."""
        if isinstance(request, Generate) and isinstance(request.prompt, Chat):
            return _Watched(self, request.prompt, request, events)
        return events

    async def append(self, conversation: Conversation) -> None:
        try:
            await to_thread.run_sync(self._append, conversation, limiter=self._writer)
        except OSError as error:
            log.warning("a chat was not recorded", file=str(self._path), reason=error.strerror)

    def _append(self, conversation: Conversation) -> None:
        with self._open() as file:
            # A line that a full disk or an editor left unended must not swallow this one.
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            ending = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(ending + line_of(conversation))

    def _open(self) -> BinaryIO:
        """Opened for each line, so that the file can be rotated. Only its owner may read it."""
        return open(self._path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600))


class _Watched:
    def __init__(
        self, recorder: Recorder, chat: Chat, request: Generate, events: AsyncIterator[Event]
    ) -> None:
        self._recorder = recorder
        self._chat = chat
        self._request = request
        self._events = events
        self._deltas: list[Delta] = []

    def __aiter__(self) -> "_Watched":
        return self

    async def __anext__(self) -> Event:
        event = await anext(self._events)
        if isinstance(event, Delta):
            self._deltas.append(event)
        elif isinstance(event, Finished):
            asked = self._chat.messages
            conversation = Conversation(
                chat=replace(self._chat, messages=(*asked, _answer(self._deltas))),
                history=len(asked),
                caller=self._request.caller,
                sampling=self._request.sampling,
                prediction=self._request.prediction,
                cut_short=event.reason == "length" or event.stop is not None,
            )
            await self._recorder.append(conversation)
        return event


def _answer(deltas: Sequence[Delta]) -> Message:
    calls: dict[int, ToolCall] = {}
    for part in (call for delta in deltas for call in delta.calls):
        call = calls.get(part.index) or ToolCall(part.id, part.name, "")
        calls[part.index] = replace(call, arguments=call.arguments + part.arguments)
    return Message(
        "assistant",
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        tuple(calls.values()),
    )
