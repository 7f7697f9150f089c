"""Models and meshes for the planner's tests."""

from msgspec.structs import replace

from stagemesh import Blob, Manifest, Traits
from stagemesh.placement.costs import Candidate
from stagemesh.sharing import DividedLayer, Division, Slicing

MIB = 2**20


def model(layers=32, cuts=None):
    """Layers of 10 MiB with 1 MiB of cache, and tied embeddings of 40 MiB."""
    blobs = [Blob(f"layer.{n}", f"{n:064}", 10 * MIB, (n,)) for n in range(layers)]
    manifest = Manifest(
        backend="fake",
        architecture="fake",
        layers=layers,
        cuts=tuple(range(1, layers)) if cuts is None else cuts,
        context=8192,
        vocabulary=100,
        blobs=(*blobs, Blob("embeddings", "e" * 64, 40 * MIB, (0, layers - 1))),
    )
    work = (10 * MIB,) * (layers - 1) + (50 * MIB,)
    traits = Traits(cache_bytes=(MIB,) * layers, work_bytes=work, scratch_bytes=5 * MIB, rewind=0)
    return manifest, traits


def mesh(speeds=None, rtts=None, **memory):
    """Nodes by name and MiB. `rtts` is keyed by two names joined, and None is no link."""
    nodes = []
    for name, size in memory.items():
        links = {b: (rtts or {}).get("".join(sorted((name, b))), 0.001) for b in memory}
        speed = 1e10 * (speeds or {}).get(name, 1)
        links = {b: seconds for b, seconds in links.items() if seconds is not None}
        nodes.append(
            Candidate(id=name, name=name, ram=size * MIB, speed=speed, cpu_speed=speed, rtts=links)
        )
    return nodes


def divisible(layers=32):
    """Layers of 100 MiB, of which 20 divide by 8 heads and 79 by 64 panels, and tied embeddings."""
    parts = {"norms": (1, 0), "attention": (20, 8), "forward": (79, 64)}
    blobs = [Blob("embeddings", "e" * 64, 64 * MIB, (0, layers - 1))]
    sliced = {"embeddings": Slicing(64, (64 * MIB,))}
    for n in range(layers):
        for kind, (size, units) in parts.items():
            blobs.append(Blob(f"{kind}.{n}", f"{len(blobs):064}", size * MIB, (n,)))
            sliced |= {blobs[-1].name: Slicing(units, (size * MIB,))} if units else {}
    layer = DividedLayer({8: 20 * MIB, 64: 79 * MIB}, {8: 8 * MIB}, 4, 100_000)
    last = replace(layer, work_bytes={8: 20 * MIB, 64: (79 + 64) * MIB})
    division = Division(
        layers=(*[layer] * (layers - 1), last),
        sliced=sliced,
        led=frozenset(["embeddings"]),
        output_bytes=400_000,
        undivided=("norms",),
    )
    manifest, traits = model(layers)
    work = (100 * MIB,) * (layers - 1) + (164 * MIB,)
    traits = replace(traits, cache_bytes=(8 * MIB,) * layers, work_bytes=work, division=division)
    return replace(manifest, blobs=tuple(blobs)), traits


def wired(speeds=None, rtts=None, mbit=2500, wifi="", **memory):
    """Machines of one kind, 0.2 ms apart. Those named in `wifi` are on it."""
    rtts = {a + b: 0.0002 for a in memory for b in memory} | (rtts or {})
    return [
        replace(
            node,
            rates=dict.fromkeys(memory, mbit * 1e6 / 8) if mbit else {},
            wirables=frozenset(memory),
            wifis=frozenset(memory if node.id in wifi else ()),
            arithmetic="one kind",
        )
        for node in mesh(speeds, rtts, **memory)
    ]
