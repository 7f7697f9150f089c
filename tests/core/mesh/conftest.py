"""An async test here runs on trio's virtual clock, inside the `cluster` that it asks for."""

import hashlib
import inspect
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace

from core.mesh.cluster import Cluster
from stagemesh import Model
from stagemesh.runtime.weights import resolving, spares, transfer
from stagemesh.runtime.weights.stamps import stamp
from stagemesh.testing import FakeBackend

RAM_DISK = Path("/dev/shm")


@pytest.fixture
def tmp_path(tmp_path):
    """In RAM, if that has room: on a disk, making and deleting stores is a third of the time."""
    if not (os.access(RAM_DISK, os.W_OK) and shutil.disk_usage(RAM_DISK).free > 2 * spares.RESERVE):
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(prefix="stagemesh-", dir=RAM_DISK) as folder:
        yield Path(folder)


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def stand_ins(monkeypatch):
    """The backend does not hash, and its models count as large."""
    resolve = FakeBackend.resolve

    async def unhashed(self, *arguments):
        found = await resolve(self, *arguments)
        names = {
            key: hashlib.sha256(repr((extent, stamp(extent.path))).encode()).hexdigest()
            for key, extent in found.extents.items()
        }
        blobs = tuple(replace(blob, sha256=names[blob.sha256]) for blob in found.manifest.blobs)
        manifest = replace(found.manifest, blobs=blobs, hashed=False)
        return Model(manifest, {names[key]: extent for key, extent in found.extents.items()})

    monkeypatch.setattr(FakeBackend, "resolve", unhashed)
    monkeypatch.setattr(resolving, "HASHED_AT_ONCE", 0)


@pytest.fixture
def pieces(monkeypatch):
    """The sizes of the pieces of weights that are sent. Each is small, and takes 0.1 s."""
    sizes, give = [], transfer.Transfers.give

    async def slowly(self, link):
        async def send(message):
            if answered:
                await anyio.sleep(0.1)
            await link.send(message)
            sizes.extend([len(message)] if answered else [])
            answered.append(True)

        answered = []
        await give(self, SimpleNamespace(peer=link.peer, receive=link.receive, send=send))

    monkeypatch.setattr(transfer, "PIECE", 128)
    monkeypatch.setattr(transfer.Transfers, "give", slowly)
    return sizes


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    fixtures["cluster"].run(lambda: test(**arguments))
    return True
