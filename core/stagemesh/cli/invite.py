"""`mesh invite`."""

import math
from typing import Annotated

from cyclopts import Parameter

from stagemesh.callers import Limits, Role
from stagemesh.cli.flags import configured
from stagemesh.cli.output import err
from stagemesh.config.settings import NodeSettings
from stagemesh.config.values import parse_duration
from stagemesh.errors import UsageError
from stagemesh.runtime.peers import inviting
from stagemesh.runtime.peers.grants import Terms
from stagemesh.runtime.peers.state import read_state
from stagemesh.runtime.peers.token import MeshSecret, Token
from stagemesh.runtime.plugins import Plugins

Switch = Annotated[bool, Parameter(show_default=False)]
Count = Annotated[int | None, Parameter(metavar="N")]


@configured("state_dir", "transport")
def invite(
    settings: NodeSettings,
    plugins: Plugins,
    *,
    role: Role = Role.OWNER,
    expires: Annotated[str | None, Parameter(metavar="TIME")] = None,
    uses: Count = None,
    parallel: Count = None,
    tokens_per_day: Count = None,
    models: Annotated[list[str] | None, Parameter(name="--model", metavar="ID")] = None,
    new: Switch = False,
    rotate: Switch = False,
) -> None:
    """Print the token that another machine gives to `--join`.

    Whoever holds it can join the mesh, so keep it as you would a password.

    Parameters
    ----------
    role
        An owner may do everything. A worker only computes, and a client only asks.
    expires
        How long the token admits new nodes, such as `30m` or `48h`. Those that have joined stay.
    uses
        How many nodes it admits.
    parallel
        The most requests that a client may have at once.
    tokens_per_day
        The most tokens that a client may use in a day.
    models
        A model that a client may use. Repeatable. Without it, any.
    new
        Make a token for a mesh that does not run yet. It names the `--transport`, and no address.
    rotate
        First make every older token void. The members stay.
    """
    for flag, count in ("uses", uses), ("parallel", parallel), ("tokens-per-day", tokens_per_day):
        if count is not None and not 1 <= count <= 2**53:
            raise UsageError(f"--{flag} is {count}. Give a whole number from 1 to {2**53}.")
    limits = Limits(parallel=parallel, tokens_per_day=tokens_per_day, models=tuple(models or ()))
    seconds = _lifetime(expires)
    if new and rotate:
        raise UsageError("--new makes a new mesh, and --rotate changes this one. Give only one.")
    if new and (seconds or Terms(role=role, uses=uses, limits=limits) != Terms()):
        raise UsageError(
            "--new makes the token of a mesh's first owners, which has no role, expiry, uses or "
            "limits. Once a node runs, `mesh invite` there makes one that has."
        )
    if new:
        print(Token(MeshSecret.new(), settings.transport).encode())
        err.print("Start each node with `--join TOKEN`, and `--auto` or `--peer HOST:PORT`.")
        return
    state = read_state(settings.state_dir)
    if not state.node.addresses:
        raise UsageError(
            f"The node of {settings.state_dir} is not listening yet. Try again once it has started."
        )
    if unused := set(settings.transport) - state.node.ports.keys():
        raise UsageError(
            f"The node of {settings.state_dir} does not listen on {', '.join(sorted(unused))}. "
            "Give that --transport to `mesh serve` first."
        )
    until = seconds and state.clock() + seconds
    terms = Terms(role=role, limits=limits, expires=until, uses=uses)
    token = inviting.invite(state, terms, settings.transport)  # a mistake changes nothing
    if rotate:
        state.hand(state.signed(state.roster.removal_of(None)))
        token = inviting.invite(state, terms, settings.transport)
        err.print("Older tokens admit nobody new. The members stay.")
    print(token)


def _lifetime(text: str | None) -> float | None:
    try:
        seconds = math.inf if text is None else parse_duration(text)
    except ValueError as error:
        raise UsageError(f"--expires is {text!r}. Give {error}.") from None
    if not seconds or (text or "").lstrip().startswith("-") or 1e10 < seconds < math.inf:
        raise UsageError(f"--expires is {text!r}. Give a time above 0 and under 300 years.")
    return seconds if seconds < math.inf else None
