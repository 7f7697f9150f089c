import math
import random
from itertools import combinations, pairwise, permutations

import pytest
from msgspec.structs import replace

from core.placement.shapes import MIB, mesh, model
from stagemesh.placement.costs import HOP_SECONDS, Candidate
from stagemesh.placement.fit import choices
from stagemesh.placement.offload import Gpus
from stagemesh.placement.planner import plan
from stagemesh.placement.plans import NoPlanError, Seat


def planned(shape, nodes, split=False, max_rtt=0.25):
    return plan(*shape, nodes[0], nodes[1:], split=split, max_rtt=max_rtt)


def layout(chosen):
    return [(stage.name, stage.start, stage.end) for stage in chosen.stages]


def test_a_model_that_fits_stays_on_the_head_even_beside_a_faster_node():
    assert layout(planned(model(), mesh(a=1000, b=1000, speeds={"b": 9}))) == [("a", 0, 32)]


def test_a_split_on_equal_nodes_counts_the_output_layer():
    chosen = planned(model(), mesh(a=1000, b=1000), split=True)
    assert layout(chosen) == [("a", 0, 18), ("b", 18, 32)]


@pytest.mark.parametrize("speed", [0.8, 0.9, 1.1, 1.3])
def test_noise_in_measured_speeds_does_not_move_the_cut(speed):
    chosen = planned(model(), mesh(a=1000, b=1000, speeds={"b": speed}), split=True)
    assert layout(chosen) == [("a", 0, 18), ("b", 18, 32)]


def test_a_much_faster_node_takes_most_layers():
    chosen = planned(model(), mesh(a=1000, b=1000, speeds={"b": 4}), split=True)
    assert chosen.stages[0].end <= 3


def test_layers_fill_vram_before_ram():
    head, _ = mesh(a=1000, b=1)
    gpu = Candidate(
        id="b",
        name="b",
        ram=1000 * MIB,
        gpus=Gpus((200 * MIB,)),
        speed=1e11,
        cpu_speed=1e9,
        rtts={"a": 0},
    )
    assert 185 * MIB < planned(model(), [head, gpu], split=True).stages[1].memory <= 200 * MIB


def test_tied_embeddings_count_at_both_ends():
    first, last = planned(model(), mesh(a=1000, b=1000), split=True).stages
    assert (first.memory, last.memory) == ((40 + 18 * 11 + 5) * MIB, (40 + 14 * 11 + 5) * MIB)


def test_only_legal_cuts_are_used():
    chosen = planned(model(cuts=(4, 27)), mesh(a=1000, b=1000), split=True)
    assert layout(chosen) == [("a", 0, 27), ("b", 27, 32)]


def test_the_nearer_of_two_equal_peers_is_used_and_the_other_is_a_spare():
    chosen = planned(model(), mesh(a=300, b=300, c=300, rtts={"ab": 0.05, "bc": 0.05}))
    assert [stage.name for stage in chosen.stages] == ["a", "c"]
    assert "b is a spare." in chosen.reasons


@pytest.mark.parametrize("previous", ["abx", "axb"])
def test_survivors_keep_their_places_and_so_their_weights(previous):
    head, *others = mesh(a=180, b=180, c=180)
    layout = list(map(Seat, previous, (0, 11, 23)))
    chosen = plan(*model(cuts=(11, 23)), head, others, split=True, max_rtt=1, previous=layout)
    assert "".join(stage.name for stage in chosen.stages) == previous.replace("x", "c")


def test_workers_with_no_link_between_them_are_not_neighbours():
    nodes = mesh(a=160, b=160, c=160, d=160, rtts={"bc": None, "bd": None})
    assert {stage.name for stage in planned(model(), nodes).stages} == {"a", "c", "d"}


def test_a_peer_past_the_ceiling_is_named():
    with pytest.raises(NoPlanError, match="b is 300 ms away; --max-rtt-ms is 250") as caught:
        planned(model(), mesh(a=1000, b=1000, rtts={"ab": 0.3}), split=True)
    assert caught.value.missing == 0


def test_a_model_with_no_cuts_cannot_be_split():
    with pytest.raises(NoPlanError, match="no layer at which it can be cut"):
        planned(model(cuts=()), mesh(a=1000, b=1000), split=True)


def test_the_missing_memory_is_exactly_what_would_make_it_fit():
    with pytest.raises(NoPlanError, match=r"needs 97\.0 MiB more memory"):
        planned(model(), mesh(a=300))
    with pytest.raises(NoPlanError) as caught:
        planned(model(), mesh(a=155, b=200))
    assert caught.value.missing == 87 * MIB
    assert planned(model(), mesh(a=155, b=287))
    with pytest.raises(NoPlanError):
        planned(model(), mesh(a=155, b=286))


def test_a_large_mesh_uses_as_many_nodes_as_the_model_needs():
    chosen = planned(model(), mesh(**{f"n{i}": 60 if i else 90 for i in range(40)}))
    assert len(chosen.stages) > 6
    assert all(stage.memory <= 60 * MIB for stage in chosen.stages[1:])
    assert [s.end for s in chosen.stages[:-1]] == [s.start for s in chosen.stages[1:]]


def every_plan(manifest, traits, nodes):
    """Each plan's time for a token and its slowest stage, with none of the planner's code."""
    for count in range(1, len(nodes)):
        for order in permutations(nodes[1:], count):
            route = [nodes[0], *order]
            links = sum(a.rtts[b.id] / 2 + HOP_SECONDS for a, b in pairwise([*route, nodes[0]]))
            for cuts in combinations(manifest.cuts, count):
                times = []
                for node, (i, j) in zip(route, pairwise([0, *cuts, manifest.layers]), strict=True):
                    memory = sum(blob.size for blob in manifest.needed(range(i, j)))
                    memory += sum(traits.cache_bytes[i:j]) + traits.scratch_bytes
                    work = sum(traits.work_bytes[i:j])
                    times.append(work / node.speed if memory <= node.ram else math.inf)
                if max(times) < math.inf:
                    yield sum(times) + links, max(times)


@pytest.mark.parametrize("seed", range(30))
def test_it_is_within_five_percent_of_exhaustive_search(seed):
    rng = random.Random(seed)
    names = "abcdef"[: 2 + seed % 5]
    shape = model(layers=8)
    nodes = mesh(
        **{name: rng.randint(70, 150) for name in names},
        speeds={name: rng.choice([0.5, 1, 1, 2, 5]) for name in names},
        rtts={a + b: rng.choice([0.0002, 0.002, 0.02]) for a, b in combinations(names, 2)},
    )
    plans = list(every_plan(*shape, nodes))
    if not plans:
        with pytest.raises(NoPlanError):
            planned(shape, nodes, split=True)
        return
    limit = 1.1 * min(plans)[0]
    chosen = planned(shape, nodes, split=True)
    assert chosen.seconds <= limit + 1e-9
    best = min(slowest for seconds, slowest in plans if seconds <= limit)
    assert max(stage.seconds for stage in chosen.stages) <= 1.05 * best


def test_unset_sizes_shrink_and_set_ones_are_kept():
    manifest, _ = model()
    fitted = choices(manifest, None, None)
    assert (fitted[0], fitted[-1]) == ((8192, 4, 6), (2048, 1, 1))
    sizes = [context * slots for context, _, slots in fitted]
    assert sizes == sorted(set(sizes), reverse=True)
    assert choices(manifest, 512, 8) == [(512, 8, 10), (512, 8, 9), (512, 8, 8)]


@pytest.mark.parametrize(("lean_speed", "speed"), [(0, 1e10), (4e10, 1e10), (2.5e9, 4e9)])
def test_weights_that_are_slow_to_unpack_slow_only_a_cpu_that_memory_does_not(lean_speed, speed):
    (node,), (_, traits) = mesh(a=1000), model()
    traits = replace(traits, lean_parts=((0.5, 1), (0.25, 0.2)))
    running = replace(node, lean_speed=lean_speed).running(traits)
    assert (running.speed, running.cpu_speed) == (speed, speed)
    assert replace(node, lean_speed=lean_speed, gpus=Gpus((1,))).running(traits).speed == 1e10
