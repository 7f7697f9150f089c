"""Opening links for a purpose, and handing those that arrive to their handlers.

Whichever of two nodes dialled their control link dials all their other links too. So it is enough
that one can reach the other, and the route that was measured is the one in use.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from itertools import count

import anyio
import msgspec
import structlog

from stagemesh.callers import Role
from stagemesh.errors import LinkError, first_error
from stagemesh.runtime.faults import explained
from stagemesh.runtime.peers.allowance import Allowance
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.contact import Contact, Greeting
from stagemesh.runtime.peers.roles import LINKS, may_open
from stagemesh.runtime.peers.switchboard import OPEN_SECONDS, Switchboard, transport_of
from stagemesh.transport import Link

Handler = Callable[[Link], Awaitable[None]]
MOST_LINKS = 128
"""That a worker or a client has open to this node."""

log = structlog.get_logger()


class Linker:
    def __init__(
        self, board: Switchboard, handlers: Mapping[str, Handler], allowance: Allowance
    ) -> None:
        if unlisted := handlers.keys() - LINKS.keys():
            raise ValueError(f"roles.LINKS does not say who may open a link for {unlisted}")
        self._board = board
        self._allowance = allowance
        self._handlers = handlers
        self._numbers = count()
        self._calls: dict[tuple[Contact, int | None], anyio.Event] = {}
        self._answers: dict[anyio.Event, Link] = {}

    async def connect(self, contact: Contact, purpose: str, address: str | None = None) -> Link:
        if not may_open(purpose, contact.own, contact.role):
            raise LinkError(f"no {contact.own} may open a link for {purpose} to a {contact.role}")
        with anyio.move_on_after(OPEN_SECONDS) as opening:
            contact.openings.add(opening)
            try:
                if address := address or contact.address:
                    return await self._dial(contact, address, Greeting(purpose))
                return await self._call(contact, purpose)
            finally:
                contact.openings.discard(opening)
        cause = "it was lost" if contact.ended.is_set() else f"{OPEN_SECONDS:g} s went by"
        raise LinkError(f"no link to {contact.hello.name} opened before {cause}")

    def lets_open(self, contact: Contact, purpose: str) -> bool:
        """Every link that a peer opens or asks for passes here, and is then counted."""
        room = contact.role is Role.OWNER or contact.serving < MOST_LINKS
        allowed = purpose in self._handlers and may_open(purpose, contact.role, contact.own)
        if allowed and room:
            contact.serving += 1
        elif not contact.warned:
            contact.warned = True
            log.warning("link refused", peer=contact.hello.name, purpose=purpose[:32])
        return allowed and room

    async def take(self, contact: Contact, link: Link, transport: str, greeting: Greeting) -> None:
        """Take charge of a link that the peer has dialled."""
        contact.links[link] = transport
        if greeting.purpose is not None:
            async with aclosing(link):
                if self.lets_open(contact, greeting.purpose):
                    await self._serve(contact, link, greeting.purpose)
        elif answered := self._calls.pop((contact, greeting.answers), None):
            self._answers[answered] = link
            answered.set()
        else:
            await link.aclose()

    async def call_back(self, contact: Contact, address: str, number: int, purpose: str) -> None:
        try:
            link = await self._dial(contact, address, Greeting(answers=number))
        except Exception as error:
            contact.serving -= 1
            reason = explained(error, "dialling failed", peer=contact.hello.name)
            log.warning("link not opened", peer=contact.hello.name, reason=reason)
        else:
            await self._serve(contact, link, purpose)

    async def _call(self, contact: Contact, purpose: str) -> Link:
        number = next(self._numbers)
        answered = self._calls[contact, number] = anyio.Event()
        contact.call(number, purpose)
        try:
            await answered.wait()
            return self._answers.pop(answered)
        finally:
            self._calls.pop((contact, number), None)
            if unwanted := self._answers.pop(answered, None):
                await unwanted.aclose()

    async def _dial(self, contact: Contact, address: str, greeting: Greeting) -> Link:
        link, _ = await self._board.dial([address], contact.id)
        if contact.ended.is_set():
            await link.aclose()
        contact.links[link] = transport_of(address)
        try:
            await Channel(link, Greeting).send(greeting)
        except BaseException:
            await link.aclose()
            raise
        return link

    async def _serve(self, contact: Contact, link: Link, purpose: str) -> None:
        about = log.bind(peer=contact.hello.name, purpose=purpose)
        async with aclosing(link):
            try:
                await contact.measured.wait()  # so that the handler finds it among the peers
                if contact.alive:
                    await self._handlers[purpose](link)
            except* LinkError as errors:
                about.debug("link ended", reason=str(errors.exceptions[0]))
            except* msgspec.DecodeError as errors:
                about.warning("malformed message", reason=str(errors.exceptions[0]))
            except* Exception as errors:
                about.error("link failed", exc_info=first_error(errors))
            finally:
                contact.serving -= 1
                self._allowance.release(link)
