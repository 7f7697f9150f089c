"""`mesh chat`"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from stagemesh import MeshError, UsageError
from stagemesh.cli.completion import Answer, Messages, complete
from stagemesh.cli.output import err
from stagemesh.cli.remote import DEFAULT_URL, Url, connect

_TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    prompt: str | None = None,
    /,
    *,
    model: str | None = None,
    system: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Talk to a running node's model.

    Parameters
    ----------
    prompt
        Ask this and exit. Without it, hold a conversation, or ask what is piped in.
    model
        The model's id, if the mesh has several.
    system
        A system prompt.
    temperature
        0 always takes the likeliest token.
    max_tokens
        The most tokens in one answer.
    """
    opening = [{"role": "system", "content": system}] if system else []
    with connect(url) as client:

        def ask(history: Messages, question: str) -> Messages:
            messages = [*opening, *history, {"role": "user", "content": question}]
            answer = complete(
                client, model, messages, _show, temperature=temperature, max_tokens=max_tokens
            )
            print()
            err.print(_summary(answer), style="dim")
            return [*history, messages[-1], {"role": "assistant", "content": answer.text}]

        if prompt is None and sys.stdin.isatty():
            client.get("/v1/models")  # a wrong URL or key is better known before anything is typed
            _converse(ask)
            return
        if prompt is None:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
        if not prompt.strip():
            raise UsageError('There is nothing to ask. Try: mesh chat "Hello"')
        ask([], prompt)


def _converse(ask: Callable[[Messages, str], Messages]) -> None:
    err.print("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D ends.", style="dim")
    history: Messages = []
    for line in _typed_lines():
        try:
            history = [] if line == "/clear" else ask(history, line)
        except KeyboardInterrupt:
            print()
        except MeshError as error:
            err.print(str(error), style="red")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` a history and editing keys)

    with suppress(EOFError):
        while True:
            if line := input("> ").strip():
                yield line
    print()


def _show(text: str, drafted: int) -> None:
    print(_TERMINAL_CODES.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _summary(answer: Answer) -> str:
    speed = f"{answer.tokens} tokens, {answer.decode_speed:.1f} a second"
    accepted = answer.timings.draft_n_accepted
    return f"{speed}, {accepted} from drafts" if accepted else speed
