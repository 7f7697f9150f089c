import socket

import nostr_sdk as nostr
import pytest
from anyio.from_thread import start_blocking_portal

from stagemesh.cli.trial.node import free_port


@pytest.fixture
def relay():
    """The URL of a real relay, which runs on the library's own threads."""
    port = free_port()
    limit = nostr.RateLimit(max_reqs=100, notes_per_minute=10_000)
    local = nostr.LocalRelayBuilder().addr("127.0.0.1").port(port).rate_limit(limit).build()
    with start_blocking_portal() as portal:
        portal.call(local.run)
    yield f"ws://127.0.0.1:{port}"
    local.shutdown()


@pytest.fixture
def closed_port():
    """One that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
