"""The node as one request's caller may see and use it. Every frontend is given this."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Protocol

from msgspec.structs import replace

from stagemesh.backend import Progress
from stagemesh.callers import Caller, Limits, Usage
from stagemesh.errors import RequestError, operator_only
from stagemesh.frontend import Mesh
from stagemesh.presets import Preset
from stagemesh.requests import Event, Request
from stagemesh.runtime.accounts.book import Book
from stagemesh.runtime.faults import conceal
from stagemesh.runtime.http.access import NOBODY
from stagemesh.status import ModelStatus, NodeStatus, StageStatus, Status

_caller = ContextVar("caller", default=NOBODY)


class Viewed(Mesh, Protocol):
    book: Book

    def call(
        self, request: Request, caller: Caller | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]: ...


@contextmanager
def seen_by(caller: Caller) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


class View:
    def __init__(self, node: Viewed) -> None:
        self._node = node

    def status(self) -> Status:
        status, caller = self._node.status(), _caller.get()
        return status if caller.operator else _redacted(status, caller)

    def usage(self, *, here: bool = False) -> Sequence[Usage]:
        caller = _caller.get()
        return self._node.book.usage(here=here, account=None if caller.operator else caller.account)

    @asynccontextmanager
    async def call(self, request: Request) -> AsyncIterator[AsyncIterator[Event]]:
        caller = _caller.get()
        try:
            async with self._node.call(request, caller) as events:
                yield events
        except RequestError as error:
            if not caller.operator:
                conceal(error, request.id, caller.name)
            raise

    async def pull(self, ref: str, progress: Progress) -> None:
        await self._operated().pull(ref, progress)

    async def create(self, preset: Preset, progress: Progress, file_name: str = "") -> list[str]:
        return await self._operated().create(preset, progress, file_name)

    async def remove(self, name: str) -> None:
        await self._operated().remove(name)

    async def upload(self, sha256: str, data: AsyncIterable[bytes]) -> None:
        await self._operated().upload(sha256, data)

    async def uploaded(self, sha256: str) -> str | None:
        return await self._operated().uploaded(sha256)

    def invite_clients(
        self, limits: Limits, *, expires: float, ends: float, uses: int | None = None
    ) -> str:
        return self._operated().invite_clients(limits, expires=expires, ends=ends, uses=uses)

    def sign(self, message: bytes) -> bytes:
        return self._operated().sign(message)

    def _operated(self) -> Viewed:
        if not _caller.get().operator:
            raise operator_only()
        return self._node


def _redacted(status: Status, caller: Caller) -> Status:
    """The models that the caller may use, and nothing of the machines that they run on."""
    node, status = status.node, status.within(caller.limits)
    return Status(
        node=NodeStatus(
            id=node.id, name=node.name, version=node.version, role=node.role, computes=node.computes
        ),
        peers=(),
        models=tuple(_model(each, node) for each in status.models),
        ready=status.ready,
        draining=status.draining,
        stored=status.stored,
        stored_details=status.stored_details,
        presets=tuple(each.bare() for each in status.presets),
        redacted=True,
    )


def _model(model: ModelStatus, here: NodeStatus) -> ModelStatus:
    stages = tuple(
        StageStatus(
            node="",
            node_id="",
            layer_start=stage.layer_start,
            layer_end=stage.layer_end,
            memory=stage.memory,
        )
        for stage in model.stages
    )
    head, head_id = (here.name, here.id) if model.head_id == here.id else ("", "")
    return replace(
        model,
        head=head,
        head_id=head_id,
        stages=stages,
        bound="",
        reason="",
        progress=None,
        speculative_reason="",
        speculative_draft_model="",
    )
