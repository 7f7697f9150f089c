"""The installed wheel holds all that the checkout does."""

import tomllib
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "core/stagemesh", *sorted(ROOT.glob("plugins/*/stagemesh_*"))]


@pytest.fixture(scope="module")
def installed():
    files = {str(file): file for file in metadata.distribution("stagemesh").files or ()}
    if "stagemesh/__init__.py" not in files:
        pytest.skip("stagemesh is not installed from a wheel: run ./test")
    return files


def test_every_source_file_is_in_the_wheel(installed):
    sources = {
        str(file.relative_to(package.parent))
        for package in PACKAGES
        for file in package.rglob("*")
        if file.is_file() and not {"__pycache__", "lib"} & set(file.relative_to(package).parts)
    }
    assert sources - installed.keys() == set()


def test_every_plugin_loads_from_the_wheel(installed):
    entry_points = metadata.distribution("stagemesh").entry_points.select(group="stagemesh")
    assert entry_points.names == {package.parent.name for package in PACKAGES[1:]}
    wheel_files = {Path(file.locate()).resolve() for file in installed.values()}
    for entry_point in entry_points:
        plugin = entry_point.load()
        assert Path(plugin.__file__).resolve() in wheel_files
        assert any(name.startswith("stagemesh_") for name in vars(plugin))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("licenses/LICENSE", "Apache License"),
        ("licenses/NOTICE", "llama.cpp"),
        ("lib/LICENSE-llama.cpp", "The ggml authors"),
        ("lib/LICENSE-jsonhpp", "Niels Lohmann"),
    ],
)
def test_the_licences_are_in_the_wheel(installed, name, words):
    [file] = [file for path, file in installed.items() if path.endswith(name)]
    assert words in file.read_text()


def test_the_version_is_the_same_in_the_code_and_the_metadata():
    import stagemesh

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert stagemesh.__version__ == project["version"]
