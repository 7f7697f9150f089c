"""Reading listings. A stranger wrote every part of one, and a stranger's relay passed it on."""

import time
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import anyio
import structlog
from msgspec import Struct

from stagemesh.callers import Limits, Role
from stagemesh.config.installed import Plugins
from stagemesh.errors import LinkError, UsageError
from stagemesh.listings import Board, Listing
from stagemesh.runtime.listed.reach import Reach, reach_of_relay
from stagemesh.runtime.peers.inviting import TOKEN_ADDRESSES
from stagemesh.runtime.peers.token import Token, parse_token
from stagemesh.signatures import is_signed

NAME_CHARACTERS, REASON_CHARACTERS, ADDRESS_CHARACTERS = 64, 300, 300
TOKEN_CHARACTERS = 8192

log = structlog.get_logger()


class Found(Struct, frozen=True, kw_only=True):
    """A listing that holds. Its name and models are fit to print."""

    id: str
    name: str
    limits: Limits
    expires: int
    relay: str
    reach: Reach
    token: Token


def plain(text: str, most: int) -> str:
    """One short line, with nothing that drives a terminal or reorders what is beside it."""
    shown = "".join(each if each.isprintable() else "\ufffd" for each in text[:most])
    return shown if len(text) <= most else shown[:-1] + "…"


def open_boards(urls: Sequence[str], plugins: Plugins) -> dict[str, Board]:
    specs = {scheme: spec for spec in plugins.boards for scheme in spec.schemes}
    boards = {}
    for url in urls:
        try:
            parts = urlsplit(url)
            spec = specs.get(parts.scheme) if parts.hostname else None
        except ValueError:
            spec = None
        if not spec:
            starts = " or ".join(f"{scheme}://" for scheme in specs)
            advice = f"Give one that starts with {starts}." if specs else "No plugin lists meshes."
            raise UsageError(" ".join([f"{url!r} is not a relay's URL.", advice, *plugins.skipped]))
        boards[url] = spec.open(url)
    return boards


async def find(boards: Mapping[str, Board]) -> list[Found]:
    """Each node's latest listing, by name. It is enough that one relay answers."""
    found: list[Found] = []
    failures: dict[str, str] = {}

    async def read(url: str) -> None:
        try:
            listings = await boards[url].read()
        except LinkError as error:
            failures[url] = plain(str(error), REASON_CHARACTERS)
        else:
            reach, now = await reach_of_relay(url), time.time()
            found.extend(filter(None, (_checked(each, url, reach, now) for each in listings)))

    async with anyio.create_task_group() as tasks:
        for url in boards:
            tasks.start_soon(read, url)
    if len(failures) == len(boards):
        causes = "; ".join(f"{url}: {reason}" for url, reason in failures.items())
        raise UsageError(f"No relay could be read ({causes}). Check the URL, or name another.")
    for url, reason in failures.items():
        log.warning("relay not read", relay=url, reason=reason)
    latest = {each.id: each for each in sorted(found, key=lambda each: (each.reach, each.expires))}
    return sorted(latest.values(), key=lambda each: (each.name, each.id))


def _checked(listing: Listing, relay: str, reach: Reach, now: float) -> Found | None:
    if len(listing.token) > TOKEN_CHARACTERS:
        return None
    try:
        token, node = parse_token(listing.token), bytes.fromhex(listing.node)
    except (UsageError, ValueError):
        return None
    invitation, addresses = token.ticket.invitation, token.addresses
    terms = invitation.offer.terms
    expires = min(each for each in (listing.expires, terms.expires, terms.ends) if each is not None)
    if (
        terms.role is not Role.CLIENT
        or terms.expires is None
        or expires <= now
        # Or anyone could offer another's invitation under a name and addresses of their own.
        or not is_signed(node, "invitation", invitation.text, invitation.signature)
        or not 0 < len(addresses) <= TOKEN_ADDRESSES
        or not all(each.isprintable() and len(each) <= ADDRESS_CHARACTERS for each in addresses)
    ):
        return None
    limits = terms.limits
    models = tuple(plain(each, 2 * NAME_CHARACTERS) for each in limits.models)
    return Found(
        id=node.hex(),
        name=plain(listing.name, NAME_CHARACTERS),
        limits=Limits(
            parallel=limits.parallel, tokens_per_day=limits.tokens_per_day, models=models
        ),
        expires=int(expires),
        relay=relay,
        reach=reach,
        token=Token(token.admits, (), addresses),
    )
