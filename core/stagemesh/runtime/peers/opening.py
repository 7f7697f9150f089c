"""A node's membership from start to end."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import anyio

from stagemesh.config.settings import NodeSettings
from stagemesh.runtime.peers.allowance import Allowance
from stagemesh.runtime.peers.grants import Terms
from stagemesh.runtime.peers.linker import Handler
from stagemesh.runtime.peers.membership import Membership
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.switchboard import Switchboard, choose_transports
from stagemesh.runtime.peers.token import Token
from stagemesh.transport import TransportSpec


@asynccontextmanager
async def open_membership(
    settings: NodeSettings,
    transports: Mapping[str, TransportSpec],
    state: State,
    token: Token | None,
    advert: Callable[[Terms], bytes],
    handlers: Mapping[str, Handler],
    idle: Callable[[], bool] = lambda: True,
) -> AsyncIterator[Membership]:
    """Listen, join and stay joined until the block ends. A wrong token raises `UsageError`."""
    named, addresses = (token.transports, token.addresses) if token else ((), ())
    with _ungrouped():
        usual = named or (tuple(state.node.ports) if state.node.members else ())
        specs, allowance = choose_transports(settings, usual, transports), Allowance(state)
        async with AsyncExitStack() as stack:
            board = await Switchboard.open(stack, specs, settings, state, allowance)
            tasks = await stack.enter_async_context(anyio.create_task_group())
            membership = Membership(
                settings.name, board, allowance, state, tasks, advert, handlers, idle
            )
            membership.joined = not membership.discovery.start(addresses, settings)
            with state.in_the_background():
                yield membership
            tasks.cancel_scope.cancel()


@contextmanager
def _ungrouped() -> Iterator[None]:
    """Let a lone error out of nested task groups as itself."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
