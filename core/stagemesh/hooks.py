"""The hooks that a plugin may implement. Each is called once, at start, and only registers.

A plugin is a module under the entry-point group `stagemesh`. Any hook but the first may take
`settings`: the plugin's `[plugins.NAME]` table, as an instance of its own settings type.
"""

from collections.abc import Iterable
from typing import Any, Protocol

import pluggy
from msgspec import Struct

from stagemesh.backend import Backend
from stagemesh.frontend import FrontendSpec, ServiceSpec
from stagemesh.listings import BoardSpec
from stagemesh.proposer import SourceSpec
from stagemesh.telemetry import SinkSpec
from stagemesh.transport import TransportSpec

hookimpl = pluggy.HookimplMarker("stagemesh")
hookspec = pluggy.HookspecMarker("stagemesh")


class Hooks(Protocol):
    @hookspec
    def stagemesh_settings(self) -> type[Struct]:
        """The type that this plugin's settings are checked against."""

    @hookspec
    def stagemesh_transports(self, settings: Any) -> Iterable[TransportSpec]:
        """Ways for nodes to reach each other."""

    @hookspec
    def stagemesh_proposers(self, settings: Any) -> Iterable[SourceSpec]:
        """Sources of drafts."""

    @hookspec
    def stagemesh_backends(self, settings: Any) -> Iterable[Backend]:
        """Model formats, and the code that computes them."""

    @hookspec
    def stagemesh_telemetry(self, settings: Any) -> Iterable[SinkSpec]:
        """Sinks for measurements."""

    @hookspec
    def stagemesh_frontends(self, settings: Any) -> Iterable[FrontendSpec]:
        """HTTP routes."""

    @hookspec
    def stagemesh_services(self, settings: Any) -> Iterable[ServiceSpec]:
        """Tasks that run beside the node."""

    @hookspec
    def stagemesh_boards(self, settings: Any) -> Iterable[BoardSpec]:
        """Places where meshes are listed for strangers."""
