"""`mesh serve` and `mesh client`."""

from msgspec.structs import replace

from stagemesh.cli.flags import configured
from stagemesh.config.options import Topic
from stagemesh.config.settings import DEFAULT_MODEL, SETTINGS, NodeSettings
from stagemesh.errors import UsageError
from stagemesh.runtime.plugins import Plugins

CLIENT_SETTINGS = [
    name
    for name, setting in SETTINGS.items()
    if setting.option.topic in (Topic.HTTP, Topic.MESH, Topic.NODE)
    and name not in ("split_topology_lock", "max_rtt_ms")
    and not name.startswith("publish")
] + ["load_on_request"]


@configured(*(name for name in SETTINGS if name not in ("public", "listing")))
def serve(settings: NodeSettings, plugins: Plugins) -> None:
    """Run a node: serve models, and lend this machine to the mesh.

    Every flag is also a key in the `--config` file, and a variable: `--ctx-size` is
    `MESH_CTX_SIZE`. Flags beat the environment, which beats the file.
    """
    if settings.public:
        raise UsageError("Only `mesh client` joins a listed mesh. Remove the setting `public`.")
    if settings.publish:
        from stagemesh.runtime.listed.publishing import publishers

        plugins = replace(plugins, services=(*plugins.services, *publishers(settings, plugins)))
    if settings.default_model and not (settings.models or settings.join or _has_joined(settings)):
        settings = replace(settings, models=(replace(settings.defaults, model=DEFAULT_MODEL),))
    _run(settings, plugins)


@configured(*CLIENT_SETTINGS)
def client(settings: NodeSettings, plugins: Plugins) -> None:
    """Offer a mesh's models on this machine's API, and compute nothing."""
    if settings.publish:
        raise UsageError("Only `mesh serve` lists a mesh. Remove the setting `publish`.")
    if not (settings.join or settings.public or _has_joined(settings)):
        raise UsageError("A client needs --join TOKEN. Run `mesh invite` on an owner to get one.")
    if settings.models:
        raise UsageError(
            f"A client computes nothing, so it cannot serve {settings.models[0].model}. "
            "Use `mesh serve`, or remove the model from MESH_MODEL or the config file."
        )
    settings = replace(settings, computes=False)
    if settings.public:
        from stagemesh.cli.public import visit

        visit(settings, plugins, _run)
    else:
        _run(settings, plugins)


def _has_joined(settings: NodeSettings) -> bool:
    """Whether the state folder is that of a node which was once given a token."""
    from stagemesh.runtime.peers.state import read_state

    try:
        return read_state(settings.state_dir).node.invited
    except UsageError:  # there is none yet, or the node is about to say what is wrong with it
        return False


def _run(settings: NodeSettings, plugins: Plugins) -> None:
    # Imported late, so that `--help` and a mistake in a flag are answered at once.
    from stagemesh.runtime.serve import serve

    serve(settings, plugins)
