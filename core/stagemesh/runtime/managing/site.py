"""Where a command runs: a store, and the node that uses it if the command has come through one."""

from contextlib import suppress
from typing import ClassVar, Protocol

from msgspec import Struct

from stagemesh.backend import Progress
from stagemesh.callers import Role
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import UsageError
from stagemesh.runtime.peers.state import read_state
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.runtime.weights.transfer import Transfers
from stagemesh.status import Status


class Running(Protocol):
    transfers: Transfers

    def status(self) -> Status: ...

    def lacks_an_owner(self) -> bool:
        """Whether one is away."""

    def adapters(self) -> set[str]:
        """The REFs of those that its models and the mesh's presets have."""

    async def unload(self, model: str) -> None: ...

    async def refresh(self) -> None: ...

    async def spread(self) -> None:
        """`refresh`, and have the other owners copy the presets."""


class Site(Struct, frozen=True):
    settings: NodeSettings
    plugins: Plugins
    store: ModelStore
    node: Running | None = None
    lent_only: bool = False
    """An owner asks a worker, and so may see and delete only the weights that peers have sent."""

    def served(self) -> set[str]:
        """The ids of the models that the mesh serves, as far as is known here."""
        return {model.id for model in self.node.status().models} if self.node else set()

    def is_elsewhere(self, model: str) -> bool:
        """Whether another owner has that model, or cannot be asked."""
        if self.node:
            status = self.node.status()
            heads = {each.head_id for each in status.models if each.id == model}
            has = any(model in peer.stored or peer.id in heads for peer in status.peers)
            return has or self.node.lacks_an_owner()
        with suppress(UsageError):
            members = read_state(self.settings.state_dir).roster.members.values()
            return sum(grant.role is Role.OWNER for grant in members) > 1
        return False


class Errand(Struct, frozen=True, tag_field="command", tag=str.lower, forbid_unknown_fields=True):
    """What each command is. It raises `UsageError` or `RequestError` for a mistake."""

    FOR_WORKERS: ClassVar[bool] = False
    """Whether an owner may give it to a worker, and so whether it heeds `Site.lent_only`."""

    async def run(self, site: Site, progress: Progress) -> Struct:
        raise NotImplementedError
