"""One Nostr relay as a board. Each exchange has a connection of its own."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta

import anyio
import nostr_sdk as nostr

from stagemesh import LinkError, Listing, UsageError
from stagemesh_nostr.events import (
    IDENTIFIER,
    KIND,
    Sign,
    content_of,
    event_of,
    keys_of,
    listing_in,
)

SECONDS = 10.0
"""For a whole exchange."""
MOST_EVENTS = 500
EVENT_BYTES = 16 << 10


class Relay:
    def __init__(self, url: str) -> None:
        try:
            self._url = nostr.RelayUrl.parse(url)
        except nostr.NostrSdkError as error:
            raise UsageError(f"{url!r} is not a relay's URL: {error}.") from None
        self._posted = self._expires = 0

    async def post(self, listing: Listing, sign: Sign) -> None:
        self._expires = listing.expires
        await self._replace(content_of(listing, sign), sign)

    async def withdraw(self, sign: Sign) -> None:
        """Every relay replaces an event, while not all honour a request to delete one."""
        await self._replace("", sign)

    async def read(self) -> Sequence[Listing]:
        wanted = nostr.Filter().kind(nostr.Kind(KIND)).identifier(IDENTIFIER).limit(MOST_EVENTS)
        found: list[Listing] = []
        try:
            async with self._connected() as (client, _):
                # `fetch_events` would lose them all if the relay sent too many, or never ended.
                stream = await client.stream_events(nostr.ReqTarget.single(self._url, [wanted]))
                for _ in range(MOST_EVENTS):
                    if not (item := await stream.next()):
                        break
                    if item.event is None:
                        raise LinkError(item.error)
                    if listing := listing_in(item.event):
                        found.append(listing)
        except LinkError:
            if not found:
                raise
        return found

    async def _replace(self, content: str, sign: Sign) -> None:
        # Of two events in the same second, a relay keeps the one with the lower id.
        self._posted = max(self._posted + 1, int(time.time()))
        event = event_of(content, keys_of(sign), self._posted, self._expires)
        async with self._connected() as (_, relay):
            await relay.send_event(event)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[tuple[nostr.Client, nostr.Relay]]:
        client = nostr.Client()
        limits = nostr.RelayLimits().message_max_size(EVENT_BYTES)
        options = nostr.RelayOptions().limits(limits).reconnect(False).verify_subscriptions(True)
        try:
            with anyio.fail_after(SECONDS):
                await client.add_relay(self._url, opts=options)
                relay = await client.relay(self._url)
                await relay.try_connect(timedelta(seconds=2 * SECONDS))
                yield client, relay
        except TimeoutError:
            raise LinkError(f"no answer in {SECONDS:g} s") from None
        except nostr.NostrSdkError as error:
            raise LinkError(str(error)) from None
        finally:
            with anyio.move_on_after(1, shield=True):
                await client.shutdown()
