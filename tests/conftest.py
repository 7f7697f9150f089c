"""Fixtures for every test."""

import gc
import logging
import os
import signal
import ssl
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anyio
import certifi
import platformdirs
import pytest
import structlog
from trio.testing import MockClock

from harness.lab import Lab, install_plugin
from seeding import instant_disks, seed_tasks
from stagemesh.cli import output
from stagemesh.cli.main import main
from stagemesh.runtime.plugins import load_plugins
from stagemesh.runtime.weights.store import ModelStore, paths_of
from stand_in_registry import StandInRegistry

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def anyio_backend(request):
    """asyncio, or trio on a clock that jumps whenever every task waits (`virtual_clock`)."""
    if request.node.get_closest_marker("virtual_clock"):
        seed_tasks(0)
        with instant_disks():
            yield "trio", {"clock": MockClock(autojump_threshold=0)}
    else:
        yield "asyncio"


@pytest.fixture(scope="session", autouse=True)
def one_read_of_the_root_certificates():
    """Every HTTP client would read them anew, even for plain HTTP, which takes 30 ms."""
    create = ssl.create_default_context
    usual = cache(create)

    def shared(*arguments, **options):
        return (usual if options == {"cafile": certifi.where()} else create)(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl, "create_default_context", shared)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_real_registry():
    """Any `NAME:TAG` may be taken for a model of Ollama's, so its registry is an empty one here."""
    with StandInRegistry() as empty, pytest.MonkeyPatch.context() as patch:
        empty.redirect(patch)
        yield


@pytest.fixture(scope="session")
def model_cache():
    """A store that is kept between runs, so that a model is downloaded once."""
    kept = os.environ.get("STAGEMESH_TEST_CACHE")
    return Path(kept) if kept else platformdirs.user_cache_path("stagemesh-tests")


@pytest.fixture(scope="session")
def smol(model_cache, tmp_path_factory):
    """The path of SmolLM2-135M-Instruct, imported by the product. Its model id is `smol`."""
    (backend,) = [each for each in load_plugins().backends if each.name == "llama"]
    model = anyio.run(backend.resolve, SMOL, ModelStore(model_cache), lambda *_: None)
    weights = max(paths_of(model), key=lambda path: path.stat().st_size)
    path = tmp_path_factory.mktemp("models") / "smol.gguf"
    path.symlink_to(weights)
    return path


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path / "lab") as lab:
        yield lab


@pytest.fixture(scope="session")
def split(smol, tmp_path_factory):
    """The head of `smol` in two stages, with drafts on. It is shared, so leave it as found."""
    with Lab(tmp_path_factory.mktemp("split")) as lab:
        head, _ = lab.split(smol, "--ctx-size", 2048, "--parallel", 2)
        head.lab = lab
        yield head


@pytest.fixture(scope="session")
def fake(tmp_path_factory):
    """Variables under which a real process also has the fake backend, and so the REF `fake`."""
    folder = tmp_path_factory.mktemp("fake")
    source = "import os, pathlib, stagemesh.testing\n"
    source += "plugin = stagemesh.testing.FakeBackend(pathlib.Path(__file__).parent)\n"
    source += "plugin.divides = 'FAKE_DIVIDES' in os.environ"
    install_plugin(folder, "fake_backend", source, "fake = fake_backend:plugin")
    paths = [str(folder), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


class Ended(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def mesh(capsys, monkeypatch, tmp_path):
    """Runs a `mesh` command in this process, which is far quicker than `lab.run`."""
    for name in [name for name in os.environ if name.startswith("MESH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(output.out, "_width", 200)  # it may have read COLUMNS when it was made
    monkeypatch.setattr(logging.root, "handlers", [])

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main([str(word) for word in arguments])
        return Ended(exited.value.code or 0, *capsys.readouterr())

    yield run
    structlog.reset_defaults()
    logging.captureWarnings(False)


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and the nodes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "virtual_clock: run this anyio test on a virtual clock")
    gc.set_threshold(20_000)  # as in a node. At Python's own, collecting takes a tenth of the time.


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the nodes' logs beside a failure."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            lab = getattr(value, "__dict__", {}).get("lab", value)
            for node in lab.nodes if isinstance(lab, Lab) else ():
                report.sections.append((f"log of node {node.name}", node.log()[-8000:]))
    return report
