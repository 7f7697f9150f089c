"""Keeping this node's listing on a relay."""

import math
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import anyio
import msgspec
import structlog
from msgspec.structs import replace

from stagemesh.callers import Limits, Role
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import LinkError, UsageError
from stagemesh.frontend import Mesh, ServiceSpec
from stagemesh.listings import Board, Listing
from stagemesh.runtime.listed.finding import (
    REASON_CHARACTERS,
    TOKEN_CHARACTERS,
    open_boards,
    plain,
)
from stagemesh.runtime.listed.reach import Reach, direct, reach_of, reach_of_relay
from stagemesh.runtime.peers.token import parse_token

LISTED_SECONDS, RENEW_SECONDS = 900, 300
MEMBER_SECONDS = 12 * 3600
"""How long a stranger stays, who must then find a listing again."""
LOOK_SECONDS = 1.0
WITHDRAW_SECONDS = 2.0
MOST_MODELS = 64

log = structlog.get_logger()


def publishers(settings: NodeSettings, plugins: Plugins) -> list[ServiceSpec]:
    try:
        msgspec.convert({"models": settings.publish_model}, Limits)
    except msgspec.ValidationError as error:
        raise UsageError(f"--publish-model is out of range: {error}.") from None
    transports = direct(plugins.transports)
    return [
        ServiceSpec("listing", partial(publish, settings, transports, url, board))
        for url, board in open_boards(settings.publish, plugins).items()
    ]


async def publish(
    settings: NodeSettings, transports: Collection[str], url: str, board: Board, mesh: Mesh
) -> None:
    """Raises `UsageError` if it never could. A relay that is down is no reason to stop."""
    node, reach = mesh.status().node, await reach_of_relay(url)
    if node.role is not Role.OWNER:
        raise UsageError(f"This node is a {node.role}, so it cannot --publish. Only an owner can.")
    compose = partial(_listing, settings, transports, reach, mesh)
    with suppress(LinkError):  # a mistake is told now, and not after a model's download
        compose(settings.publish_model)
    tried: tuple[str, ...] | None = None
    due, pause, made, complaint = 0.0, LOOK_SECONDS, False, None
    try:
        while True:
            models = settings.publish_model or _served(mesh)
            if tried is None and not models:
                log.info("the listing waits for a model to be ready", relay=url)
                tried = ()
            # An invitation that named no model would be good for all that are stored.
            if models and (models != tried or anyio.current_time() >= due):
                tried = models
                try:
                    listing, made = compose(models), True
                    await board.post(listing, mesh.sign)
                except (LinkError, UsageError) as error:
                    if (reason := plain(str(error), REASON_CHARACTERS)) != complaint:
                        log.warning("not listed; still trying", relay=url, reason=reason)
                    complaint, pause = reason, min(2 * pause, RENEW_SECONDS / 5)
                    due = anyio.current_time() + pause
                else:
                    if complaint != "":
                        log.info("listed for strangers", relay=url, id=node.id[:16])
                    complaint, pause = "", LOOK_SECONDS
                    due = anyio.current_time() + RENEW_SECONDS
            await anyio.sleep(LOOK_SECONDS)
    finally:
        if made:
            with anyio.move_on_after(WITHDRAW_SECONDS, shield=True), suppress(LinkError):
                await board.withdraw(mesh.sign)


def _served(mesh: Mesh) -> tuple[str, ...]:
    """Not those that someone's request has loaded for a while."""
    ready = {m.id for m in mesh.status().models if m.state == "ready" and not m.on_request}
    return tuple(sorted(ready))[:MOST_MODELS]


def _listing(
    settings: NodeSettings,
    transports: Collection[str],
    reach: Reach,
    mesh: Mesh,
    models: tuple[str, ...],
) -> Listing:
    now, node = math.floor(time.time()), mesh.status().node
    limits = Limits(
        parallel=settings.publish_parallel,
        tokens_per_day=settings.publish_tokens_per_day,
        models=models,
    )
    expires = now + LISTED_SECONDS
    try:
        whole = parse_token(mesh.invite_clients(limits, expires=expires, ends=now + MEMBER_SECONDS))
    except UsageError as error:  # another owner has yet to let this one in
        raise LinkError(str(error)) from None
    addresses = tuple(each for each in whole.addresses if _is_of_use(each, transports, reach))
    if not addresses:
        raise UsageError(
            f"--publish needs a {' or '.join(transports)} address that the relay's readers can "
            f"dial, and this mesh has only {', '.join(whole.addresses)}. Forward a port to this "
            "node, and give it --advertise HOST:PORT."
        )
    token = replace(whole, transports=(), addresses=addresses).encode()
    if len(token) > TOKEN_CHARACTERS:
        raise UsageError("The listing would be too long. Name fewer models with --publish-model.")
    return Listing(node=node.id, name=node.name, token=token, expires=expires)


def _is_of_use(address: str, transports: Collection[str], reach: Reach) -> bool:
    """No client would dial the others, and they would show the public this network's layout."""
    url = urlsplit(address)
    with suppress(ValueError):  # a name
        if reach_of(url.hostname or "") > reach:
            return False
    return url.scheme in transports
