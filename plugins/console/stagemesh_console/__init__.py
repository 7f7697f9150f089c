"""The console at `/`: the ring, live figures, a timeline, the models and a chat."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from stagemesh import FrontendSpec, Mesh, SinkSpec, hookimpl
from stagemesh_console.timeline import Timeline

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

_SCRIPTS = (
    *("app", "chat", "choice", "conversation", "figures", "images", "keys", "library"),
    *("literal", "managing", "markdown", "members", "notice", "page", "ring", "storage"),
    *("timeline", "transcript", "vendor/dompurify", "vendor/marked"),
)
FILES = {
    "/": "index.html",
    "/console/icon.svg": "icon.svg",
    "/console/style.css": "style.css",
    **{f"/console/{name}.js": f"{name}.js" for name in _SCRIPTS},
}


class Console(Struct, dict=True):
    """It has no keys. Both hooks get the same settings, so the sink and the routes meet here."""

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline()

    def routes(self, mesh: Mesh) -> Sequence["BaseRoute"]:
        from stagemesh_console.routes import routes

        return routes(mesh, self.timeline, FILES)


@hookimpl
def stagemesh_settings() -> type[Struct]:
    return Console


@hookimpl
def stagemesh_telemetry(settings: Console) -> list[SinkSpec]:
    return [SinkSpec("console", lambda: settings.timeline)]


@hookimpl
def stagemesh_frontends(settings: Console) -> list[FrontendSpec]:
    return [FrontendSpec("console", settings.routes, public=tuple(FILES))]
