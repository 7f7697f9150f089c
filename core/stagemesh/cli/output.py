"""What commands print. Results go to standard output, and everything else to standard error."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import msgspec
from cyclopts import Parameter
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Markup is off because names and answers are users' text. Style with `rich.text.Text`.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

Json = Annotated[bool, Parameter(name="--json", help="Print JSON.", show_default=False)]


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value, enc_hook=str)).decode())


@contextmanager
def spinner() -> Iterator[Callable[[str], None]]:
    """On a terminal, shows what was last said to be going on, until the block ends."""
    with err.status("", refresh_per_second=5) as status:
        yield lambda doing: status.update(Text(doing))


def printable(text: str) -> str:
    """Text that a peer or a model chose, with no character that could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def table(*headers: str, title: str | None = None) -> Table:
    """An empty table in the house style. A header that starts with `>` is aligned right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, title=title, title_justify="left")
    for header in headers:
        right = header.startswith(">")
        result.add_column(header.lstrip(">"), justify="right" if right else "left", overflow="fold")
    return result
