"""Lists meshes on Nostr relays."""

from stagemesh import Board, BoardSpec, UsageError, hookimpl


@hookimpl
def stagemesh_boards() -> list[BoardSpec]:
    return [BoardSpec("nostr", ("wss", "ws"), _open)]


def _open(url: str) -> Board:
    try:
        from stagemesh_nostr.relay import Relay
    except ModuleNotFoundError as error:
        if error.name != "nostr_sdk":
            raise
        raise UsageError(
            "A Nostr relay needs nostr-sdk, which is not installed. "
            "Install stagemesh with its extra: stagemesh[nostr]."
        ) from None
    return Relay(url)
