"""What the installed plugins provide, as a value. `runtime/plugins.py` fills it in."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from stagemesh.backend import Backend
from stagemesh.errors import UsageError
from stagemesh.frontend import FrontendSpec, ServiceSpec
from stagemesh.listings import BoardSpec
from stagemesh.proposer import SourceSpec
from stagemesh.telemetry import SinkSpec
from stagemesh.transport import TransportSpec


class Installed(Struct, frozen=True):
    name: str
    package: str
    provides: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    problem: str = ""
    """Why it was skipped, if it was."""


class Plugins(Struct, frozen=True, kw_only=True):
    transports: Mapping[str, TransportSpec] = {}
    proposers: Mapping[str, SourceSpec] = {}
    backends: Sequence[Backend] = ()
    sinks: Sequence[SinkSpec] = ()
    frontends: Sequence[FrontendSpec] = ()
    services: Sequence[ServiceSpec] = ()
    boards: Sequence[BoardSpec] = ()
    installed: Sequence[Installed] = ()

    @property
    def skipped(self) -> list[str]:
        """A sentence for each plugin that could not be loaded."""
        return [
            f"The {p.name} plugin was skipped: {p.problem}." for p in self.installed if p.problem
        ]

    def backend_for(self, ref: str) -> Backend:
        if able := [backend for backend in self.backends if backend.identify(ref) is not None]:
            return min(able, key=lambda backend: backend.presumes(ref))
        advice = " ".join(self.skipped) or "Name a model's file, folder, repository or URL."
        if any(backend.presumes(tagged := f"{ref}:latest") for backend in self.backends):
            advice += f" One in Ollama's library needs its tag, as in {tagged}."
        raise UsageError(f"No installed backend can read the model {ref!r}. {advice}")

    def backend_named(self, name: str) -> Backend:
        for backend in self.backends:
            if backend.name == name:
                return backend
        raise UsageError(f"the {name} backend is not installed there")
