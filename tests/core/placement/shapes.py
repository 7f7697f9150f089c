"""Models and meshes for the planner's tests."""

from stagemesh import Blob, Manifest, Traits
from stagemesh.placement.costs import Candidate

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
