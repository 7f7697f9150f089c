"""How commands talk to a running node."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from cyclopts import Parameter

from stagemesh import MeshError, Status, UsageError
from stagemesh.cli.operator import address_of, find_node, own_addresses
from stagemesh.config.settings import DEFAULT_HOST, DEFAULT_PORT
from stagemesh.runtime.accounts.operator import read_operator

DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"

Url = Annotated[
    str, Parameter(help="The node's API. Its key is read from MESH_API_KEY.", env_var="MESH_URL")
]
StateDir = Annotated[
    Path | None,
    Parameter(help="Talk to the node of this state folder, as its operator.", metavar="DIR"),
]

T = TypeVar("T")


@contextmanager
def connect(url: str, state_dir: Path | None = None) -> Iterator[httpx.Client]:
    """A client for the node at `url`. Any failure to get an answer becomes one clear error.

    With `state_dir` or no MESH_API_KEY, it is the operator of a node whose folder it can read.
    """
    key = os.environ.get("MESH_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("MESH_API_KEY must be one line of ASCII text.")
    url = _url_of(state_dir) if state_dir and url == DEFAULT_URL else url
    named = os.environ.get("MESH_STATE_DIR")
    folder = state_dir or (Path(named).expanduser() if named else None)
    try:
        address = httpx.URL(
            (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        )
        if state_dir or not key:
            address, key = _as_operator(address, folder)
        if state_dir and not key:
            raise UsageError(f"The node of {state_dir} is not at {url}. Leave out one of the two.")
        with httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=10),
            # llama-server may close a connection after a stream, just as it is used again.
            limits=httpx.Limits(max_keepalive_connections=0),
            event_hooks={"response": [_check]},
            trust_env=not is_this_machine(address.host),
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


def _as_operator(address: httpx.URL, folder: Path | None) -> tuple[httpx.URL, str]:
    """With the key from the node's state folder, which is sent to that node alone."""
    node = address.scheme == "http" and find_node(address.host, address.port or 80, folder)
    return (address.copy_with(host=address_of(node)), node.key) if node else (address, "")


def _url_of(folder: Path) -> str:
    if not (node := read_operator(folder)):
        raise UsageError(f"No node is running with the state folder {folder}. Start `mesh serve`.")
    return str(httpx.URL(scheme="http", host=address_of(node), port=node.port))


def is_this_machine(host: str) -> bool:
    """A proxy would take its addresses for the proxy's own."""
    return bool(own_addresses(host))


def segment(name: str) -> str:
    """For a path, from which httpx would drop a name of dots."""
    return quote(name, safe="").replace(".", "%2E")


def read(client: httpx.Client, path: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(client.get(path).content, type=kind)
    except msgspec.DecodeError as error:
        raise UsageError(f"{client.base_url} is not a stagemesh node: {error}") from error


def read_status(client: httpx.Client) -> Status:
    return read(client, "/api/status", Status)


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}."
    if response.status_code in (401, 403):
        message += " The key is read from MESH_API_KEY, or else from the node's state folder."
    raise (UsageError if response.is_client_error else MeshError)(message)
