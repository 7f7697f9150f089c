"""`mesh members` and `mesh remove`."""

import msgspec

from stagemesh.cli.output import Json, out, print_json, printable, table
from stagemesh.cli.remote import DEFAULT_URL, StateDir, Url, connect, segment
from stagemesh.status import MemberStatus


def members(*, url: Url = DEFAULT_URL, state_dir: StateDir = None, json: Json = False) -> None:
    """List the nodes that are allowed in the mesh, connected or not."""
    with connect(url, state_dir) as client:
        found = msgspec.convert(client.get("/api/members").json()["members"], list[MemberStatus])
    if json:
        print_json(found)
        return
    names = {each.id: each.name for each in found}
    rows = table("node", "id", "role", "state", "invited by")
    for each in found:
        state = "this node" if each.this else "connected" if each.connected else "away"
        inviter = names.get(each.invited_by or "") or (each.invited_by or "")[:8]
        rows.add_row(*map(printable, (each.name, each.id[:8], each.role, state, inviter)))
    out.print(rows)


def remove(node: str, /, *, url: Url = DEFAULT_URL, state_dir: StateDir = None) -> None:
    """Shut a node out of the mesh, whether or not it is connected.

    Parameters
    ----------
    node
        Its name, or at least eight letters of its id.
    """
    with connect(url, state_dir) as client:
        reply = client.delete(f"/api/members/{segment(node)}").json()
    removed = msgspec.convert(reply["removed"], MemberStatus)
    void = "Every token made so far" if removed.role == "owner" else "The token that it used"
    out.print(f"{_label(removed)} is removed. {void} admits nobody new.", soft_wrap=True)
    if removed.role == "owner":
        out.print("The API keys that were made there have stopped working.")
    if invited := msgspec.convert(reply["invited"], list[MemberStatus]):
        stay = ", ".join(f"{_label(each)} as {each.role}" for each in invited)
        out.print(f"It had invited these, who stay: {stay}.", soft_wrap=True)


def _label(member: MemberStatus) -> str:
    return printable(f"{member.name} ({member.id[:8]})".lstrip())
