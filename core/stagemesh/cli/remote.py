"""How commands talk to a running node."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import httpx
import msgspec
from cyclopts import Parameter

from stagemesh import MeshError, Status, UsageError
from stagemesh.config.settings import DEFAULT_HOST, DEFAULT_PORT

DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"

Url = Annotated[
    str, Parameter(help="The node's API. Its key is read from MESH_API_KEY.", env_var="MESH_URL")
]


@contextmanager
def connect(url: str) -> Iterator[httpx.Client]:
    """A client for the node at `url`. Any failure to get an answer becomes one clear error."""
    key = os.environ.get("MESH_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("MESH_API_KEY must be one line of ASCII text.")
    address = url if "://" in url else f"http://{url}"
    try:
        with httpx.Client(
            base_url=address.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=10),
            # llama-server may close a connection after a stream, just as it is used again.
            limits=httpx.Limits(max_keepalive_connections=0),
            event_hooks={"response": [_check]},
            trust_env=not is_this_machine(httpx.URL(address).host),
        ) as client:
            yield client
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise UsageError(f"{url} is not a URL like {DEFAULT_URL}: {error}") from error
    except httpx.ProxyError as error:
        raise UsageError(
            f"The proxy refuses {url} ({error}). Name its host in NO_PROXY."
        ) from error
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise UsageError(
            f"No node answers at {url} ({error}). Start one with `mesh serve`, or pass --url."
        ) from error
    except httpx.TransportError as error:
        raise MeshError(f"The connection to {url} was lost: {error}") from error


def is_this_machine(host: str) -> bool:
    """A proxy would take its addresses for the proxy's own."""
    with suppress(OSError, UnicodeError):
        family, _, _, _, address = socket.getaddrinfo(host, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
            return True
    return False


def read_status(client: httpx.Client) -> Status:
    try:
        return msgspec.json.decode(client.get("/api/status").content, type=Status)
    except msgspec.DecodeError as error:
        raise UsageError(f"{client.base_url} is not a stagemesh node: {error}") from error


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}."
    if response.status_code in (401, 403):
        message += " The key is read from MESH_API_KEY."
    raise (UsageError if response.is_client_error else MeshError)(message)
