"""Plans for a mixture of experts that is larger than its nodes' memory."""

import pytest
from msgspec.structs import replace

from core.placement.shapes import MIB, divisible, mesh, wired
from stagemesh import DiskNeeds
from stagemesh.placement.disks import Spiller
from stagemesh.placement.offload import Gpus
from stagemesh.placement.planner import plan
from stagemesh.placement.plans import NoPlanError


def sparse():
    """Of each layer's 100 MiB, 79 are experts, and a token reads a tenth of those."""
    manifest, traits = divisible()
    saved = 71 * MIB
    layers = [
        replace(layer, work_bytes=layer.work_bytes | {64: layer.work_bytes[64] - saved})
        for layer in traits.division.layers
    ]
    names = tuple(blob.name for blob in manifest.blobs if "forward" in blob.name)
    return manifest, replace(
        traits,
        work_bytes=tuple(work - saved for work in traits.work_bytes),
        division=replace(traits.division, layers=tuple(layers)),
        expert_blobs=names,
        disk=DiskNeeds(names, 79 * MIB),
    )


MANIFEST, TRAITS = sparse()
WHOLE = 32 * 108 + 64 + 5


def spill(nodes, *speeds):
    def place(nodes, mode):
        return plan(MANIFEST, TRAITS, nodes[0], nodes[1:], split=False, max_rtt=1, mode=mode)

    nodes = [replace(n, disk_speed=speed * 1e9) for n, speed in zip(nodes, speeds, strict=True)]
    found = Spiller(MANIFEST, TRAITS).plan(nodes, place, "auto")
    lent = {node.id: node.ram for node in nodes}
    assert all(member.ram <= lent[member.node] for member in found.members)
    return found


def test_what_is_missing_stays_on_disk_and_a_token_reads_its_part_of_that():
    found = spill(mesh(a=2000), 1)
    assert found.on_disk == (WHOLE - 2000) * MIB
    assert found.stages[0].reading == pytest.approx(found.on_disk * 8 / 79 / 1e9)
    assert "1.5 GiB of its experts stay on disk" in found.reasons[0]


def test_every_nodes_memory_is_used_before_a_disk():
    found = spill(mesh(a=900, b=900, c=900), 1, 1, 1)
    assert len(found.members) == 3
    assert found.on_disk < (WHOLE - 2700 + 200) * MIB


@pytest.mark.parametrize("small", [20, 100, 130, 200])
def test_a_small_peer_never_makes_it_worse(small):
    assert spill(mesh(a=1200, b=small), 1, 1).seconds <= spill(mesh(a=1200), 1).seconds


def test_by_layers_the_fastest_disk_takes_most():
    slow, fast = spill(mesh(a=1300, b=1300), 0.5, 3).members
    assert fast.on_disk > 5 * slow.on_disk


def test_wired_nodes_share_a_stage_and_read_at_once_by_their_disks_speeds():
    apart, together = (spill(wired(a=1000, b=1000, wifi=wifi), 0.5, 0.5) for wifi in ("a", ""))
    assert together.shares
    assert not apart.shares
    assert together.stages[0].reading < 0.6 * sum(stage.reading for stage in apart.stages)
    slow, fast = spill(wired(a=1300, b=1300), 0.1, 0.2).members
    assert fast.on_disk > 1.4 * slow.on_disk


@pytest.mark.parametrize("shared", [False, True])
def test_a_gpu_keeps_all_but_the_experts(shared):
    (node,) = mesh(a=2000 if shared else 800)
    (member,) = spill([replace(node, gpus=Gpus((1500 * MIB,), shared))], 1).members
    assert member.offload.layers == (32,)
    assert 0 < member.on_disk < member.offload.cpu_expert_layers * 79 * MIB


def test_all_but_the_experts_must_fit():
    assert spill(mesh(a=1080), 1).on_disk
    with pytest.raises(NoPlanError, match=r"Even with its experts on disk it needs 1\.1 GiB"):
        spill(mesh(a=1070), 1)
