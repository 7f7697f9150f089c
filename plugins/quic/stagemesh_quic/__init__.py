"""The `quic` transport, on iroh: it crosses NATs, and can fall back on a relay."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from stagemesh import Transport, TransportContext, TransportSpec, UsageError, hookimpl


def _open(context: TransportContext) -> AbstractAsyncContextManager[Transport]:
    try:
        from stagemesh_quic.transport import open_quic  # iroh is large, and most nodes use tcp
    except ImportError as error:
        raise UsageError(
            f"The quic transport cannot be loaded: {error}. Install iroh, or use --transport tcp."
        ) from error
    return open_quic(context)


@hookimpl
def stagemesh_transports() -> Iterable[TransportSpec]:
    return [TransportSpec("quic", _open, relays=True)]
