"""`mesh usage`."""

from stagemesh import Usage
from stagemesh.cli.output import Json, out, print_json, printable, table
from stagemesh.cli.remote import DEFAULT_URL, StateDir, Url, connect, read


def usage(*, url: Url = DEFAULT_URL, state_dir: StateDir = None, json: Json = False) -> None:
    """Show the requests and tokens of each key, over the whole mesh.

    The operator sees every key's, and any other key its own.
    """
    with connect(url, state_dir) as client:
        rows = read(client, "/api/usage", list[Usage])
    if json:
        print_json(rows)
        return
    shown = table("name", ">requests", ">prompt tokens", ">completion tokens", ">today", ">running")
    for row in rows:
        counts = row.requests, row.prompt_tokens, row.completion_tokens, row.tokens_today
        shown.add_row(printable(row.name), *(f"{count:,}" for count in (*counts, row.active)))
    out.print(shown if rows else "Nothing has been asked yet.")
