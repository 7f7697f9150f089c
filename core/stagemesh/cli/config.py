"""`mesh config check`."""

from pathlib import Path

from cyclopts import App

from stagemesh.cli.flags import configure
from stagemesh.cli.output import Json, out, print_json
from stagemesh.config.settings import NodeSettings, Strategy
from stagemesh.config.values import read_template, read_text
from stagemesh.placement.lock import parse_lock
from stagemesh.runtime.http.access import check_access
from stagemesh.runtime.peers.switchboard import choose_transports
from stagemesh.runtime.peers.token import parse_token
from stagemesh.runtime.plugins import Plugins

config = App(name="config", help="Check a config file.")


@config.command
def check(file: Path, /, *, json: Json = False) -> None:
    """Say what is wrong with a config file, or else which strategy each model would use.

    It is read as `mesh serve --config FILE` would read it here, with any `MESH_*` variables.
    The key files, token, lock and templates that it names are read too. No model is opened.

    Parameters
    ----------
    file
        The TOML file.
    """
    settings, plugins = configure({}, file)
    _check_what_is_named(settings, plugins)
    strategies = {model.model: _summary(model.strategy) for model in settings.models}
    if json:
        models = [{"model": ref, "strategy": text} for ref, text in strategies.items()]
        print_json({"valid": True, "models": models})
        return
    out.print(f"{file} is valid.", soft_wrap=True)
    for ref, text in strategies.items():
        out.print(f"  {ref}: {text}", soft_wrap=True)


def _check_what_is_named(settings: NodeSettings, plugins: Plugins) -> None:
    check_access(settings)
    usual = parse_token(settings.join).transports if settings.join else ()
    choose_transports(settings, usual, plugins.transports)
    if lock := settings.split_topology_lock:
        parse_lock(read_text(lock, "topology lock"), str(lock))
    for model in (settings.defaults, *settings.models):
        read_template(model.chat_template_file)
        model.read()


def _summary(strategy: Strategy) -> str:
    if not (own := strategy.proposer or next(reversed(strategy.sources), None)):
        return "no drafts"
    text = f"{own.name} drafts"
    if strategy.proposer and strategy.proposer.ngram:
        text += f" from matches of {strategy.ngram_min} to {strategy.ngram_max} tokens"
    if strategy.sources[1:] and not strategy.auto:
        text += ", extending MTP's"
    return text
