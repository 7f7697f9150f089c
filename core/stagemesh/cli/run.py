"""`mesh run`: from nothing to a conversation."""

import signal
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import anyio
import httpx

from stagemesh.cli.chat import Images, talk
from stagemesh.cli.fetching import fetch
from stagemesh.cli.flags import configure, whole_ref, with_model_flags
from stagemesh.cli.loading import load_and_wait
from stagemesh.cli.output import err
from stagemesh.cli.remote import DEFAULT_URL, Url, connect, is_this_machine, read_status
from stagemesh.cli.trial.node import LocalNode
from stagemesh.errors import UsageError


@with_model_flags
def run(
    fields: Mapping[str, object],
    ref: str,
    prompt: str | None = None,
    /,
    *,
    system: str | None = None,
    image: Images = (),
    max_tokens: int | None = None,
    cache_dir: Path | None = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Pull a model if need be, and talk to it.

    It uses the node that is running. If none is, it starts one for as long as the conversation.

    Parameters
    ----------
    ref
        A model's id, or as for `mesh serve --model`.
    prompt
        Ask this, with whatever is piped in, and exit. Without either, hold a conversation.
    system
        A system prompt.
    image
        A file to show with the first question. Repeatable.
    max_tokens
        The most tokens in one answer.
    cache_dir
        The model store of the node that it starts, if it starts one.
    """
    ref = whole_ref(ref)
    with ExitStack() as stack:
        if _is_vacant(url):
            _start_node(stack, url, ref, cache_dir)
        client = stack.enter_context(connect(url))
        talk(client, _have(client, ref, fields), prompt, system, image, max_tokens=max_tokens)


def _is_vacant(url: str) -> bool:
    """Whether nothing answers there, and a node could."""
    try:
        with connect(url) as client:
            address = client.base_url
            client.get("/health")
    except UsageError as error:
        refused = isinstance(error.__cause__, httpx.ConnectError)
        if not (refused and address.scheme == "http" and is_this_machine(address.host)):
            raise
        return True
    return False


def _have(client: httpx.Client, ref: str, fields: Mapping[str, object]) -> str:
    """The model's name, once it is ready. The node unloads it when it has long been idle."""
    known = read_status(client).find(ref, exactly=True)
    if known and not fields:
        return known.name  # any member may have it, and asking for it takes no operator's key
    loaded = load_and_wait(client, {"model": ref, "keep": False, **fields})
    return known.name if known else loaded.id


def _start_node(stack: ExitStack, url: str, ref: str, cache_dir: Path | None) -> None:
    """The model is fetched here first, where its progress can be shown."""
    settings, plugins = configure({"cache_dir": cache_dir and str(cache_dir)}, None)
    anyio.run(fetch, ref, settings, plugins)
    node = LocalNode(settings.name, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    with connect(url) as client:
        node.port, node.cache_dir = client.base_url.port or 80, settings.cache_dir
    err.print(f"Starting a node at {node.url}, until this ends.", style="dim", soft_wrap=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    # In a session of its own, so that the Ctrl-C which stops an answer does not reach it.
    node.serve_within(stack, "--no-default-model", detach=True)
