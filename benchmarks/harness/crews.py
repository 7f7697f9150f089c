"""The nodes of a shared stage as threads of this process, joined by socket pairs."""

import os
import socket
import tempfile
import threading
from contextlib import ExitStack, suppress
from itertools import combinations
from pathlib import Path

from stagemesh import Crew, Extent, Hardware, LinkError, Model, Share, Wire
from stagemesh_llama.calls import Hands
from stagemesh_llama.stage.native import NativeStage


def wire_up(count):
    """For each rank, its wires by the others'."""
    wires = [{} for _ in range(count)]
    for low, high in combinations(range(count), 2):
        (near, far), up, down = socket.socketpair(), os.urandom(32), os.urandom(32)
        wires[low][high], wires[high][low] = Wire(near, up, down), Wire(far, down, up)
    return wires


def holdings(model, layers, division, share, folder):
    """A leader has its blobs whole, as a head does. The others have only what they need."""
    extents, slices, path = {}, {}, Path(folder, str(share.rank))
    with path.open("wb") as joined:
        for blob in model.manifest.needed(layers):
            extent = model.extents[blob.sha256]
            if share.rank == 0 or division.needs_whole(blob.name, share):
                extents[blob.sha256] = extent
            elif slicing := division.sliced.get(blob.name):
                slices[blob.name] = Extent(str(path), joined.seek(-joined.tell() % 32, os.SEEK_CUR))
                with Path(extent.path).open("rb") as file:
                    for run in slicing.ranges(share):
                        joined.write(os.pread(file.fileno(), len(run), extent.offset + run.start))
    return Model(model.manifest, extents, slices=slices)


class Team:
    """It is used as a `NativeStage` is. `devices` has each node's hardware and GPUs."""

    def __init__(
        self, model, layers, options, division, weights, devices=None, wires=None, on_disk=0
    ):
        self.wires = wires or wire_up(len(weights))
        self._stack = ExitStack()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        self.nodes = []
        for rank, own in enumerate(self.wires):
            share = Share(weights, rank, alike=not devices)
            held = holdings(model, layers, division, share, folder)
            hardware, gpus = (
                devices[rank] if devices else (Hardware(threads=1, on_disk=on_disk), ())
            )
            hands = Hands.of(Crew(share, own))
            self.nodes.append(NativeStage(held, layers, options, hardware, gpus, hands))
        self.run, self.logits = self.nodes[0].run, self.nodes[0].logits
        self.report = self.nodes[0].report
        self._followers = []

    def start(self):
        for node in self.nodes[1:]:
            self._followers.append(threading.Thread(target=_follow, args=[node], daemon=True))
            self._followers[-1].start()
        return self

    def move(self, move_of):
        return [node.move(move_of(rank)) for rank, node in enumerate(self.nodes)]

    def close(self):
        sockets = [wire.socket for own in self.wires for wire in own.values()]
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._followers:
            thread.join()
        for each in (*self.nodes, *sockets, self._stack):
            each.close()


def _follow(node):
    with suppress(LinkError):
        while True:
            node.follow()
