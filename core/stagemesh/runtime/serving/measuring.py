"""Has a node size a stage on its own devices, before any head plans on it."""

from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import msgspec
from msgspec import Struct

import stagemesh
from stagemesh.backend import Backend, Extent, Footprint, Manifest, Model, StageOptions, Store
from stagemesh.decoding.prefixes import key_of
from stagemesh.errors import MeshError
from stagemesh.placement.offload import Offload
from stagemesh.runtime import disk
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.weights.hashing import pieces
from stagemesh.sharing import Share
from stagemesh.transport import Link

PURPOSE = "measure"
PATIENCE = 60.0
REMEMBERED = 256
_FILE = "1 footprints.json"
"""Its key in the store, which starts with its format's version."""


class Sizing(Struct, frozen=True):
    """All that one node's part of a stage takes memory by."""

    options: StageOptions
    start: int
    end: int
    share: Share
    offload: Offload


class _Ask(Struct, frozen=True):
    manifest: Manifest
    sizing: Sizing


class _Answer(Struct, frozen=True):
    footprint: Footprint | None = None
    failure: str = ""
    wants_header: bool = False
    """It remembers no such stage. The blobs that every stage needs follow, by their names."""


class Measurer:
    def __init__(
        self, mesh: MeshView, host: StageHost, backend_named: Callable[[str], Backend]
    ) -> None:
        self._mesh, self._host, self._backend_named = mesh, host, backend_named
        self._library = host.transfers.library

    async def measure(self, node: str, model: Model, sizing: Sizing) -> Footprint | None:
        """None if the backend cannot. A peer is sent the header, as the model may not be served."""
        with anyio.move_on_after(PATIENCE):
            if node == self._mesh.id:
                known = await self._recall(model.manifest, sizing)
                return known or await self._measure(model, sizing)
            async with aclosing(await self._mesh.connect(node, PURPOSE)) as link:
                channel = Channel[_Answer](link, _Answer)
                await channel.send(_Ask(model.manifest, sizing))
                if (answer := await channel.receive()).wants_header:
                    await channel.send(await disk.run(_read_header, model))
                    answer = await channel.receive()
            if answer.failure:
                raise MeshError(answer.failure)
            return answer.footprint
        raise MeshError(f"it gave no answer in {PATIENCE:.0f} s")

    async def answer(self, link: Link) -> None:
        ask = await Channel[_Ask](link, _Ask).receive()
        channel = Channel[dict[str, bytes]](link, dict[str, bytes])
        with anyio.move_on_after(PATIENCE):
            try:
                if not (found := await self._recall(ask.manifest, ask.sizing)):
                    await channel.send(_Answer(wants_header=True))
                    header = await channel.receive()
                    async with disk.within(await disk.run(TemporaryDirectory)) as folder:
                        model = await disk.run(_write_header, ask.manifest, header, folder)
                        found = await self._measure(model, ask.sizing)
                await channel.send(_Answer(found))
            except (MeshError, OSError) as error:
                await channel.send(_Answer(failure=str(error)))
            await link.receive()  # which raises once the head has it

    async def _recall(self, manifest: Manifest, sizing: Sizing) -> Footprint | None:
        key = await disk.run(self._key, manifest, sizing)
        return (await disk.run(_remembered, self._library.store)).get(key)

    async def _measure(self, model: Model, sizing: Sizing) -> Footprint | None:
        manifest, layers = model.manifest, range(sizing.start, sizing.end)
        projector = [blob for blob in manifest.blobs if blob.name == manifest.PROJECTOR]
        model = Model(
            manifest, {**await disk.run(self._library.located, projector), **model.extents}
        )
        hardware = self._host.hardware_for(sizing.offload)
        backend = self._backend_named(manifest.backend)
        if found := await backend.measure(model, layers, sizing.options, hardware, sizing.share):
            key = await disk.run(self._key, manifest, sizing)
            await disk.run(_remember, self._library.store, key, found)
        return found

    def _key(self, manifest: Manifest, sizing: Sizing) -> str:
        if not (machine := self._host.machine):
            raise MeshError("it computes nothing")
        cards = [(d.name, d.description, d.total, d.overhead) for d in machine.devices if d.gpu]
        build = stagemesh.__version__, self._backend_named(manifest.backend).version
        return key_of(build, cards, self._host.offer().gpus.cpu_moe, manifest, sizing)


def _remembered(store: Store) -> dict[str, Footprint]:
    with suppress(OSError, msgspec.DecodeError):
        if path := store.find(_FILE):
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Footprint])
    return {}


def _remember(store: Store, key: str, footprint: Footprint) -> None:
    with suppress(OSError, MeshError), store.make(_FILE) as path:  # or it is measured again
        latest = [*_remembered(store).items(), (key, footprint)][-REMEMBERED:]
        path.write_bytes(msgspec.json.encode(dict(latest)))


def _read_header(model: Model) -> dict[str, bytes]:
    return {
        blob.name: b"".join(pieces(model.extents[blob.sha256], [range(blob.size)], blob.size))
        for blob in model.manifest.needed(range(0))
    }


def _write_header(manifest: Manifest, header: Mapping[str, bytes], folder: str) -> Model:
    extents = {}
    for number, blob in enumerate(manifest.needed(range(0))):
        (path := Path(folder, str(number))).write_bytes(header.get(blob.name, b""))
        extents[blob.sha256] = Extent(str(path))
    return Model(manifest, extents)
