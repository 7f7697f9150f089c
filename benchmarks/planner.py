"""Time the planner on simulated meshes: python benchmarks/planner.py [NODES]"""

import random
import sys
import time

import numpy as np
from msgspec.structs import replace

from stagemesh import Blob, Manifest, Traits
from stagemesh.placement.costs import Candidate
from stagemesh.placement.offload import Gpus
from stagemesh.placement.planner import plan
from stagemesh.placement.plans import NoPlanError
from stagemesh.sharing import DividedLayer, Division, Slicing

GIB = 2**30


def model(layers: int, gib: int) -> tuple[Manifest, Traits]:
    size = gib * GIB // layers
    blobs = [Blob(f"layer.{n}", f"{n:064}", size, (n,)) for n in range(layers)]
    manifest = Manifest(
        backend="simulated",
        architecture="simulated",
        layers=layers,
        cuts=tuple(range(1, layers)),
        context=8192,
        vocabulary=128_000,
        blobs=(*blobs, Blob("embeddings", "e" * 64, size, (0, layers - 1))),
    )
    work = (size,) * (layers - 1) + (2 * size,)
    division = Division(
        layers=tuple(DividedLayer({64: each}, {8: size // 10}, 4, 200_000) for each in work),
        sliced={blob.name: Slicing(64, (size,)) for blob in blobs},
    )
    return manifest, Traits(
        cache_bytes=(size // 10,) * layers,
        work_bytes=work,
        scratch_bytes=GIB // 4,
        rewind=0,
        division=division,
    )


def mesh(count: int) -> list[Candidate]:
    """Machines of mixed sizes, a third with a GPU, scattered over a plane 100 ms across."""
    rng = random.Random(0)
    ids = [f"n{i}" for i in range(count)]
    places = np.array([complex(rng.random(), rng.random()) for _ in ids]) * 0.1
    nodes = []
    for name, place in zip(ids, places, strict=True):
        vram, cpu_speed = rng.choice([0, 0, 0, 0, 8, 24]) * GIB, rng.uniform(2e10, 1e11)
        nodes.append(
            Candidate(
                id=name,
                name=name,
                ram=rng.choice([8, 16, 32]) * GIB,
                gpus=Gpus((vram,) if vram else ()),
                speed=rng.uniform(3e11, 1e12) if vram else cpu_speed,
                cpu_speed=cpu_speed,
                rtts=dict(zip(ids, abs(places - place).tolist(), strict=True)),
            )
        )
    return nodes


def on_one_switch(nodes: list[Candidate]) -> list[Candidate]:
    """The same machines, 0.2 ms apart at 2,500 Mbit."""
    ids = frozenset(node.id for node in nodes)
    rtts, rates = dict.fromkeys(ids, 0.0002), dict.fromkeys(ids, 2500e6 / 8)
    return [replace(node, rtts=rtts, rates=rates, wirables=ids) for node in nodes]


def main() -> None:
    nodes = mesh(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
    for links, (head, *others) in {"scattered": nodes, "wired": on_one_switch(nodes)}.items():
        for layers, gib in [(32, 8), (80, 70), (126, 400), (126, 4000)]:
            manifest, traits = model(layers, gib)
            began = time.process_time()
            try:
                chosen = plan(manifest, traits, head, others, split=True, max_rtt=0.25)
                result = f"{len(chosen.members)} nodes in {len(chosen.stages)} stages"
                result += f", {chosen.seconds * 1000:.0f} ms a token"
            except NoPlanError as error:
                result = f"{error.missing / GIB:.0f} GiB missing"
            seconds = time.process_time() - began
            print(f"{gib} GiB in {layers} layers, {links}: {seconds:.2f} s ({result})")


if __name__ == "__main__":
    main()
