"""`mesh invite`."""

from typing import Annotated

from cyclopts import Parameter

from stagemesh.cli.flags import configured
from stagemesh.cli.output import err
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import UsageError
from stagemesh.runtime.peers.state import read_state
from stagemesh.runtime.peers.token import MeshSecret, Token
from stagemesh.runtime.plugins import Plugins

Switch = Annotated[bool, Parameter(show_default=False)]


@configured("state_dir", "transport")
def invite(
    settings: NodeSettings, plugins: Plugins, *, new: Switch = False, rotate: Switch = False
) -> None:
    """Print the token that another machine gives to `mesh serve --join`.

    Whoever holds it can join the mesh, so keep it as you would a password.

    Parameters
    ----------
    new
        Make a token for a mesh that does not run yet. It names the `--transport`, and no address.
    rotate
        Change the mesh's secret. Connected members follow, and older tokens are shut out.
    """
    if new and rotate:
        raise UsageError("--new makes a new mesh, and --rotate changes this one. Give only one.")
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
    if rotate:
        state.adopt(state.mesh.rotated())
        err.print("Older tokens are shut out. A member that is not connected now needs this one.")
    print(state.token(settings.transport))
