"""`mesh config check`."""

from pathlib import Path

from cyclopts import App

from stagemesh.cli.flags import configure
from stagemesh.cli.output import Json, out, print_json
from stagemesh.config.settings import Strategy

config = App(name="config", help="Check a config file.")


@config.command
def check(file: Path, /, *, json: Json = False) -> None:
    """Say what is wrong with a config file, or else which strategy each model would use.

    It is read as `mesh serve --config FILE` would read it here, with any `MESH_*` variables.

    Parameters
    ----------
    file
        The TOML file.
    """
    settings, _ = configure({}, file)
    strategies = {model.model: _summary(model.strategy) for model in settings.models}
    if json:
        models = [{"model": ref, "strategy": text} for ref, text in strategies.items()]
        print_json({"valid": True, "models": models})
        return
    out.print(f"{file} is valid.", soft_wrap=True)
    for ref, text in strategies.items():
        out.print(f"  {ref}: {text}", soft_wrap=True)


def _summary(strategy: Strategy) -> str:
    if not strategy.proposer:
        return "no drafts"
    text = f"{strategy.proposer.name} drafts"
    if strategy.proposer.ngram:
        text += f" from matches of {strategy.ngram_min} to {strategy.ngram_max} tokens"
    if strategy.native and not strategy.proposer.native:
        text += ", extending MTP's"
    return text
