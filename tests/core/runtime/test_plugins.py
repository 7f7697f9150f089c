import sys

import pytest

from harness.lab import install_plugin
from stagemesh import UsageError
from stagemesh.runtime.plugins import load_plugins

TOY = """
from msgspec import Struct
from stagemesh import ProposerSpec, hookimpl

class Settings(Struct):
    label: str = "toy"

@hookimpl
def stagemesh_settings():
    return Settings

@hookimpl
def stagemesh_proposers(settings):
    yield ProposerSpec(settings.label, None, aliases=("plaything",))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a real distribution with one entry point."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, source, name="toy"):
        install_plugin(tmp_path, package, source, f"{name} = {package}")

    yield install
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def test_a_plugin_is_found_by_entry_point_and_given_its_own_settings(install, mesh):
    install("toy_a", TOY)
    assert "toy" in load_plugins().proposers
    assert "renamed" in load_plugins({"toy": {"label": "renamed"}}).proposers
    row = next(line for line in mesh("plugins").out.splitlines() if "toy_a" in line)
    assert row.split() == ["toy", "toy_a", "1.0", "proposer", "toy", "label"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"toy": {"lable": "x"}}, "plugins.toy.lable is not a known key. Did you mean label?"),
        ({"toy": {"label": 3}}, "[plugins.toy] is not valid: Expected `str`, got `int`"),
        ({"toi": {}}, "[plugins.toi] names no installed plugin. Did you mean toy?"),
    ],
)
def test_a_plugins_table_is_checked(install, tables, message):
    install("toy_a", TOY)
    with pytest.raises(UsageError) as refusal:
        load_plugins(tables)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "not_installed"),
        ("def (", "SyntaxError"),
        ("import sys; sys.exit('no GPU')", "no GPU"),
        (TOY.replace("stagemesh_proposers", "stagemesh_proposer"), "unknown hook"),
        (TOY.replace("yield ", "yield 1 / 0 or "), "ZeroDivisionError"),
        (TOY.replace("yield ", "return "), "not iterable"),
        (TOY.replace("stagemesh_proposers", "stagemesh_transports"), "not a TransportSpec"),
        (TOY.replace("@hookimpl", ""), "@hookimpl"),
    ],
    ids=range(8),
)
def test_a_broken_plugin_is_named_and_skipped_unless_the_config_needs_it(install, source, cause):
    install("toy_a", source)
    plugins = load_plugins()
    (sentence,) = [each for each in plugins.skipped if "toy plugin" in each]
    assert cause in sentence
    assert "toy" not in plugins.proposers
    assert "tcp" in plugins.transports
    with pytest.raises(UsageError, match=f"plugins.toy.*{cause}"):
        load_plugins({"toy": {}})


@pytest.mark.parametrize(
    ("name", "message"),
    [("toy", r"Both toy_. 1.0 and toy_. 1.0 provide a plugin named toy"), ("b", "named plaything")],
)
def test_two_with_one_name_are_an_error(install, name, message):
    install("toy_a", TOY)
    install("toy_b", TOY.replace('"toy"', '"other"'), name)
    with pytest.raises(UsageError, match=message):
        load_plugins()
