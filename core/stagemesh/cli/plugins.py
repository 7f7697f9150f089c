"""`mesh plugins`."""

from stagemesh.cli.output import Json, out, print_json, table
from stagemesh.runtime.plugins import load_plugins


def plugins(*, json: Json = False) -> None:
    """List the installed plugins, what each provides, and why any cannot be loaded."""
    installed = load_plugins().installed
    if json:
        print_json(installed)
        return
    rows = table("plugin", "package", "provides", "settings")
    for plugin in installed:
        provides = ", ".join(plugin.provides) or "nothing, as configured"
        rows.add_row(
            plugin.name,
            plugin.package,
            f"skipped: {plugin.problem}" if plugin.problem else provides,
            ", ".join(plugin.settings),
            style="red" if plugin.problem else None,
        )
    out.print(rows)
