"""A running node's roster: what changes it, and how its peers come to have the same."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress

import anyio
import structlog

from stagemesh.callers import Role
from stagemesh.errors import LinkError, RequestError, UsageError
from stagemesh.runtime import disk
from stagemesh.runtime.peers.contact import Contact
from stagemesh.runtime.peers.grants import Bundle, Grant, Joined, Removal, Statement
from stagemesh.runtime.peers.inviting import require_owner
from stagemesh.runtime.peers.merging import merged
from stagemesh.runtime.peers.roster import Roster
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.status import MemberStatus

SPREAD_SECONDS = 2.0
"""How long a command waits for the connected members to have what it has written."""
LOOK_SECONDS, READ_SECONDS = 1.0, 0.1
ID_LETTERS = 8

log = structlog.get_logger()


class Registry:
    def __init__(
        self, state: State, contacts: Mapping[str, Contact], changed: Callable[[], None]
    ) -> None:
        self.state = state
        self.receipts = Wakeup()
        """A peer has said how much it has taken, or has gone."""
        self._contacts = contacts
        self._changed = changed
        self._looking = False

    def accept(self, roster: Roster) -> None:
        if roster is not self.state.roster:
            self.state.roster = roster
            if writing := self.state.keep_roster():
                writing.add_done_callback(_warn_if_failed)
            self._changed()

    async def watch(self) -> None:
        """Runs as long as the node."""
        while True:
            await anyio.sleep(LOOK_SECONDS)
            await self.look()

    async def look(self) -> None:
        """Take in what a command has left in the folder, and drop the grants that have ended."""
        state, handed = self.state, Bundle()

        def read() -> Bundle:
            try:
                return state.handed()
            finally:
                self._looking = False

        with suppress(UsageError, OSError, LinkError):  # a running node outlives its folder
            if state.folder and not self._looking:  # or else the last read has stalled
                with anyio.move_on_after(READ_SECONDS):
                    await anyio.lowlevel.checkpoint()
                    self._looking = True
                    handed = await disk.run(read, abandon=True)
            if handed.records:
                self.accept(merged(state.roster, handed, state.clock(), vouched=True))
        self.accept(state.roster.at(state.clock()))

    def news_for(self, contact: Contact) -> Bundle | None:
        """What it may be shown and has not had, which it is now taken to have."""
        if contact.briefed is (roster := self.state.roster):
            return None
        contact.briefed, shown = roster, roster.shown_to(contact.role, contact.grant.node)
        news = Bundle(
            tuple(each for each in shown.grants if each.id not in contact.has),
            tuple(each for each in shown.records if each.id not in contact.has),
        )
        contact.has = {each.id for each in shown.grants} | {each.id for each in shown.records}
        return news if news.grants or news.records else None

    def hear(self, contact: Contact, news: Bundle) -> None:
        state, vouched = self.state, contact.role is Role.OWNER
        roster = merged(state.roster, news, state.clock(), vouched=vouched, wanted=[state.grant])
        contact.has.update(each.id for each in news.grants if each.id in roster.grants)
        contact.has.update(each.id for each in news.records if each.id in roster.records)
        self.accept(roster)

    def witness(self, grant: Grant, name: str) -> None:
        """Note a member's name. A client has only its first, so that it cannot fill the roster."""
        state, known = self.state, self.state.roster.names.get(grant.id)
        news = name != known and not (known and grant.role is not Role.OWNER)
        if news and state.role is Role.OWNER and not state.roster.bar(state.grant):
            joined = state.signed(Joined(grant.id, grant.node, name))
            self.accept(state.roster.plus(records=[joined]))

    async def state_that(self, says: Removal | Statement, action: str) -> None:
        """Returns once it is on this node's disk, and the connected members have it."""
        state = self.state
        require_owner(state, action)
        self.accept(state.roster.plus(records=[state.signed(says)]))
        if writing := state.keep_roster():
            await disk.run(writing.result, abandon=True)

        def behind(contact: Contact) -> bool:
            return contact.briefed is not state.roster or contact.heard.taken < contact.given

        with anyio.move_on_after(SPREAD_SECONDS):
            while any(behind(c) for c in self._contacts.values() if c.role is not Role.CLIENT):
                await self.receipts.wait()

    def members(self) -> list[MemberStatus]:
        roster, found = self.state.roster, []
        for node, grant in roster.members.items():
            contact, joins = self._contacts.get(node), roster.joins.get(grant.id)
            issuer = roster.grants.get(grant.offer.issuer)
            status = MemberStatus(
                id=node,
                name=contact.hello.name if contact else roster.names.get(grant.id, ""),
                role=grant.role,
                connected=node == self.state.id or bool(contact and contact.alive),
                this=node == self.state.id,
                limits=grant.offer.terms.limits,
                invited_by=issuer.node.hex() if issuer else None,
                joined=joins[0].entry.at if joins else None,
            )
            found.append(status)
        return found

    def find(self, named: str) -> MemberStatus:
        """By its id, the start of that, or its name. A name can be anyone's, so ids come first."""
        members = self.members()
        found = [m for m in members if len(named) >= ID_LETTERS and m.id.startswith(named.lower())]
        found = found or [each for each in members if named and each.name == named]
        if not found:
            message = f"No member has the name or id {named!r}. `mesh members` lists them."
            raise RequestError(message, status=404, code="member_not_found")
        if len(found) > 1:
            ids = ", ".join(f"{each.id[:16]} ({each.role})" for each in found)
            raise UsageError(f"{len(found)} members answer to {named!r}. Give an id: {ids}.")
        return found[0]

    async def remove(self, named: str) -> MemberStatus:
        require_owner(self.state, "remove a member")
        if (member := self.find(named)).this:
            raise UsageError(f"{named} is this node. Remove it at another owner.")
        removal = self.state.roster.removal_of(bytes.fromhex(member.id))
        log.info("removing a member", peer=member.name, id=member.id)
        await self.state_that(removal, "remove a member")
        return member


def _warn_if_failed(writing: Future[None]) -> None:
    if error := writing.exception():
        log.warning("a change will be lost at a restart", reason=str(error))
