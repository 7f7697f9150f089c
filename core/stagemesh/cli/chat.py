"""`mesh chat`"""

import base64
import mimetypes
import os
import select
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import httpx
import platformdirs
from cyclopts import Parameter

from stagemesh import MeshError, UsageError
from stagemesh.cli.completion import Answer, Messages, complete
from stagemesh.cli.output import err, printable
from stagemesh.cli.remote import DEFAULT_URL, Url, connect

_FENCE = '"""'
_HISTORY_LINES = 1000
Images = Annotated[Sequence[Path], Parameter(negative=(), consume_multiple=False)]
_HELP = (
    f"Put several lines between {_FENCE}. Ctrl-C stops an answer, /clear starts afresh, and "
    "/bye or Ctrl-D ends."
)


def chat(
    prompt: str | None = None,
    /,
    *,
    model: str | None = None,
    system: str | None = None,
    image: Images = (),
    temperature: float | None = None,
    max_tokens: int | None = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Talk to a running node's model.

    Parameters
    ----------
    prompt
        Ask this, with whatever is piped in, and exit. Without either, hold a conversation.
    model
        The model's id, if the mesh has several.
    system
        A system prompt.
    image
        A file to show with the first question. Repeatable.
    temperature
        0 always takes the likeliest token.
    max_tokens
        The most tokens in one answer.
    """
    with connect(url) as client:
        talk(client, model, prompt, system, image, temperature=temperature, max_tokens=max_tokens)


def talk(
    client: httpx.Client,
    model: str | None,
    prompt: str | None,
    system: str | None,
    images: Sequence[Path] = (),
    **fields: object,
) -> None:
    opening = [{"role": "system", "content": system}] if system else []
    shown = list(map(_image_part, images))

    def ask(history: Messages, question: str) -> Messages:
        parts = [*shown, {"type": "text", "text": question}]
        asked = {"role": "user", "content": parts if shown and not history else question}
        messages = [*opening, *history, asked]
        answer = complete(client, model, messages, _show, _show_reading, **fields)
        print()
        err.print(_summary(answer), style="dim")
        return [*history, messages[-1], {"role": "assistant", "content": answer.text}]

    if prompt is None and sys.stdin.isatty():
        client.get("/v1/models")  # a wrong URL or key is better known before anything is typed
        _converse(ask)
        return
    piped = sys.stdin.buffer.read() if prompt is None or _is_piped() else b""
    parts = [prompt or "", piped.decode("utf-8-sig", "replace").replace("\r\n", "\n")]
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        raise UsageError('There is nothing to ask. Try: mesh chat "Hello"')
    ask([], question)


def _image_part(path: Path) -> dict[str, object]:
    try:
        data = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise UsageError(f"--image {path} cannot be read: {error.strerror}.") from None
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}


def _is_piped() -> bool:
    """A pipe or a file. A terminal or a socket was only inherited, and may never end."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, AttributeError):
        return False
    if stat.S_ISFIFO(mode) and not select.select([sys.stdin], [], [], 2)[0]:
        err.print("Waiting for the piped text. Add </dev/null if there is none.", style="dim")
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _converse(ask: Callable[[Messages, str], Messages]) -> None:
    err.print(_HELP, style="dim")
    history: Messages = []
    with _line_editing():
        for message in takewhile(lambda typed: typed != "/bye", _typed_messages()):
            try:
                history = [] if message == "/clear" else ask(history, message)
            except KeyboardInterrupt:
                print()
            except MeshError as error:
                err.print(str(error), style="red")


@contextmanager
def _line_editing() -> Iterator[None]:
    """Gives `input` editing keys, and the lines of earlier conversations."""
    try:
        import readline
    except ImportError:
        yield
        return
    file = platformdirs.user_state_path("stagemesh") / "chat-history"
    readline.set_history_length(_HISTORY_LINES)
    with suppress(OSError):
        readline.read_history_file(file)
    try:
        yield
    finally:
        with suppress(OSError):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch(0o600)
            readline.write_history_file(file)


def _typed_messages() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            message = input("> ").strip()
            if message.startswith(_FENCE):
                message = message.removeprefix(_FENCE)
                while not message.rstrip().endswith(_FENCE):
                    message += "\n" + input(". ")
                message = message.rstrip().removesuffix(_FENCE).strip("\n")
            if message.strip():
                yield message
    print()


def _show(text: str, drafted: int) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _show_reading(done: int, total: int) -> None:
    """On a line that the answer then takes over."""
    if err.is_terminal:
        line = f"Reading the prompt: {done:,} of {total:,} tokens" if done < total else ""
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def _summary(answer: Answer) -> str:
    speed = f"{answer.tokens} tokens, {answer.decode_speed:.1f} a second"
    accepted = answer.timings.draft_n_accepted
    return f"{speed}, {accepted} from drafts" if accepted else speed
