"""Stages that several nodes compute."""

import json
import random
from itertools import combinations

import msgspec
import pytest
from msgspec.structs import replace

from core.placement.shapes import MIB, divisible, mesh, model, wired
from stagemesh import UsageError
from stagemesh.placement.lock import follow, lock_for, parse_lock
from stagemesh.placement.offload import Gpus
from stagemesh.placement.planner import lay_out, plan
from stagemesh.placement.plans import NoPlanError, Seat

SHAPE = divisible()
PLENTY = 9000


def planned(nodes, shape=SHAPE, split=False, **options):
    return plan(*shape, nodes[0], nodes[1:], split=split, max_rtt=0.25, **options)


def teams(chosen):
    return ["".join(member.name for member in stage.members) for stage in chosen.stages]


def weights(chosen):
    return [member.weight for member in chosen.members]


def pair(**options):
    return wired(a=PLENTY, b=PLENTY, **options)


def test_a_tokens_time_is_its_slowest_nodes_work_and_the_exchanges():
    seats = [Seat(name, 0) for name in "abc"]
    (stage,) = lay_out(*SHAPE, seats, wired(a=PLENTY, b=PLENTY, c=PLENTY)).stages
    # Thirds of 8 heads are 3, 2 and 3, and those of 64 panels are 21, 22 and 21.
    computing = (32 * (20 * 3 / 8 + 79 * 22 / 64 + 1) + 64 * 22 / 64) * MIB / 1e10
    waiting = (32 * 4 + 2) * (0.0001 + 2 * 25e-6)
    sending = (32 * 100_000 + 400_000) * 2 / 3 / (2500e6 / 8)
    assert stage.seconds == pytest.approx(computing + waiting + sending)
    assert stage.exchanging == pytest.approx(waiting + sending)


@pytest.mark.parametrize("seed", range(12))
def test_no_node_is_given_more_than_it_lends_and_each_counts_what_it_would_fetch(seed):
    rng, (manifest, traits) = random.Random(seed), SHAPE
    names = "abcdefghijk"[: 3 + seed % 9]
    nodes = wired(
        **{name: rng.randint(4400, 8000) // len(names) for name in names},
        speeds={name: rng.choice([0.5, 1, 1, 2]) for name in names},
        rtts={a + b: rng.choice([1e-4, 1e-4, 2e-4, 0.02]) for a, b in combinations(names, 2)},
    )
    chosen, division = planned(nodes, mode=("auto", "tensor")[seed % 2]), traits.division
    assert chosen.shares
    assert chosen.members[0].node == "a"
    assert len({member.node for member in chosen.members}) == len(chosen.members)
    for stage in chosen.stages:
        for rank, member in enumerate(stage.members):
            share, layers = stage.share(rank), range(stage.start, stage.end)
            memory = traits.scratch_bytes + len(layers) * MIB * len(share.of(8))
            for blob in manifest.needed(layers):
                if division.needs_whole(blob.name, share):
                    memory += blob.size
                elif blob.name in division.sliced:
                    memory += division.sliced[blob.name].size(share)
            assert member.ram == memory <= nodes[names.index(member.node)].ram


@pytest.mark.parametrize(
    ("options", "without", "with_split"),
    [
        ({}, ["ab"], ["ab"]),
        ({"rtts": {"ab": 0.0015}}, ["a"], ["ab"]),
        ({"rtts": {"ab": 0.02}}, ["a"], ["a", "b"]),
        ({"mbit": 200}, ["a"], ["a", "b"]),
        ({"wifi": "b"}, ["a"], ["a", "b"]),
        ({"mbit": None}, ["a"], ["a", "b"]),
    ],
    ids=["cable", "slight gain", "far", "prompts crawl", "wifi", "unmeasured"],
)
def test_the_link_decides(options, without, with_split):
    assert teams(planned(pair(**options))) == without
    assert teams(planned(pair(**options), split=True)) == with_split


def test_the_reasons_say_what_stood_in_the_way():
    def said(nodes, **options):
        return " ".join(planned(nodes, **options).reasons)

    assert "their link is Wi-Fi" in said(pair(wifi="a"))
    assert "not a direct TCP link" in said(mesh(a=PLENTY, b=PLENTY))
    assert "hold a prompt to about 16 tokens a second" in said(pair(mbit=200), split=True)
    assert "computes these whole: norms" in said(pair())
    assert "cannot be divided" in said(pair(), shape=model())


@pytest.mark.parametrize("speed", [0.7, 0.85, 1.2, 1.45])
def test_machines_of_a_kind_get_equal_shares_though_their_probes_differ(speed):
    assert weights(planned(pair(speeds={"b": speed}))) == [1, 1]


def test_a_faster_node_gets_more_and_a_far_slower_one_nothing():
    chosen = planned(wired(a=PLENTY, b=PLENTY, c=PLENTY, speeds={"b": 3, "c": 0.05}))
    assert (teams(chosen), weights(chosen)) == (["ab"], [1, 3])


def test_a_small_node_gets_what_it_holds():
    first, second = planned(wired(a=PLENTY, b=1300)).members
    assert 1200 * MIB < second.ram <= 1300 * MIB < first.ram


def test_nodes_of_different_arithmetic_are_not_alike():
    a, b = pair()
    assert planned([a, b]).stages[0].alike
    assert not planned([a, replace(b, arithmetic="other")]).stages[0].alike


def test_two_wired_pairs_stand_in_a_ring_across_a_slow_link():
    far = dict.fromkeys(["ac", "ad", "bc", "bd"], 0.02)
    assert teams(planned(wired(a=1100, b=1100, c=1100, d=1100, rtts=far))) == ["ab", "cd"]
    assert teams(planned(wired(a=2100, b=2100, c=1100, d=1100, rtts=far))) == ["ab"]


def cards(*sizes):
    nodes = wired(**dict.fromkeys("abc"[: len(sizes)], PLENTY), rtts={"ab": 5e-5}, mbit=40000)
    return [
        replace(node, gpus=Gpus((size * MIB,)), speed=5e10, arithmetic="") if size else node
        for node, size in zip(nodes, sizes, strict=True)
    ]


def test_shares_follow_the_cards_memory():
    chosen = planned(cards(2600, 1300))
    assert (teams(chosen), chosen.on_gpus, chosen.stages[0].alike) == (["ab"], True, False)
    assert [
        m.offload.memory[0] <= n * MIB for m, n in zip(chosen.members, (2600, 1300), strict=True)
    ] == [True, True]


def test_a_card_gains_nothing_in_layers_that_its_partner_has_in_ram():
    seats = [Seat("a", 0), Seat("b", 0)]
    on_cpus, one, both = (
        lay_out(*SHAPE, seats, cards(*n)) for n in [(0, 0), (4000, 0), (4000,) * 2]
    )
    assert both.seconds * 3 < one.seconds == pytest.approx(on_cpus.seconds)


def test_layer_mode_never_shares():
    assert teams(planned(pair(), mode="layer")) == ["a"]
    assert teams(planned(pair(), mode="layer", split=True)) == ["a", "b"]


@pytest.mark.parametrize(("count", "sizes"), [(2, [2]), (5, [5]), (8, [8]), (9, 2), (17, 3)])
def test_tensor_mode_uses_every_node_whatever_the_links(count, sizes):
    nodes = wired(**dict.fromkeys("abcdefghijklmnopq"[:count], PLENTY), mbit=100, wifi="b")
    chosen = planned(nodes, mode="tensor", split=True)
    found = list(map(len, teams(chosen)))
    assert (chosen.sharers, found if count <= 8 else len(found)) == (count, sizes)
    assert max(found) <= 8


def test_tensor_mode_leaves_out_a_node_that_can_hold_no_share():
    assert teams(planned(wired(a=PLENTY, b=10, c=PLENTY), mode="tensor", split=True)) == ["ac"]


@pytest.mark.parametrize(
    ("nodes", "cause", "for_memory"),
    [
        (wired(a=PLENTY), "needs a peer", False),
        (mesh(a=PLENTY, b=PLENTY), "not a direct TCP link", False),
        (wired(a=1000, b=1000), "more memory", True),
    ],
)
def test_tensor_mode_says_what_it_waits_for(nodes, cause, for_memory):
    with pytest.raises(NoPlanError, match=cause) as caught:
        planned(nodes, mode="tensor", split=True)
    assert bool(caught.value.missing) == for_memory


def test_tensor_mode_is_a_mistake_for_a_model_that_does_not_divide():
    with pytest.raises(UsageError, match="fake model cannot be divided"):
        planned(pair()[:1], model(), mode="tensor", split=True)


def test_the_last_shares_stay_unless_they_are_clearly_worse():
    def after(*last, **options):
        return weights(planned(pair(**options), previous=list(map(Seat, "ab", (0, 0), last))))

    assert after(5, 4) == [5, 4]
    assert after(7, 1) == [1, 1]
    assert after(5, 4, rtts={"ab": 0.0015}) == [5, 4]
    assert after(5, 4, rtts={"ab": 0.004}) == after(5, 4, wifi="b") == [1]


def test_the_last_cuts_stay_if_shares_are_only_a_little_better():
    last = planned(pair(), split=True, mode="layer").layout
    assert planned(pair(rtts={"ab": 0.0015}), split=True, previous=last).layout == last
    assert teams(planned(pair(), split=True, previous=last)) == ["ab"]


def locked(nodes=None, shape=SHAPE, mode="auto", version=2, **fields):
    stage = {"node": "a", "layer_start": 0, "layer_end": 32, "shares": {"b": 1, "a": 3}} | fields
    lock = parse_lock(json.dumps({"version": version, "model": "m", "stages": [stage]}), "x.json")
    head, *others = nodes or pair(wifi="b", rtts={"ab": 0.3})
    return follow(lock, *shape, head, others, mode)


def test_a_lock_pins_shares_over_any_wire():
    assert locked().layout == (("a", 0, 3), ("b", 0, 1))


def test_a_mixture_survives_being_written_as_a_lock():
    nodes = wired(a=1400, b=900, c=1800, rtts={"ac": 0.02, "bc": 0.02})
    chosen = planned(nodes)
    lock = parse_lock(msgspec.json.encode(lock_for("m", SHAPE[0], chosen)).decode(), "x.json")
    assert teams(chosen) == ["ab", "c"]
    assert follow(lock, *SHAPE, nodes[0], nodes[1:]).stages == chosen.stages


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"version": 1}, UsageError, "needs version 2"),
        ({"shares": {}}, UsageError, "from 2 to 8"),
        ({"shares": dict.fromkeys("abcdefghi", 1)}, UsageError, "from 2 to 8"),
        ({"shares": {"a": 1, "b": 0}}, UsageError, ">= 1"),
        ({"shares": {"a": 1, "A": 1}}, UsageError, "already has a stage"),
        ({"shares": {"b": 1, "c": 1}}, UsageError, "lacks its leader"),
        ({"shape": model()}, UsageError, "cannot be divided"),
        ({"mode": "layer"}, UsageError, "--split-mode is layer"),
        ({"nodes": mesh(a=PLENTY, b=PLENTY)}, NoPlanError, "direct TCP link"),
        ({"nodes": wired(a=PLENTY, b=100)}, NoPlanError, "b needs .* a smaller share"),
    ],
)
def test_shares_that_cannot_be_followed_are_refused_with_the_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        locked(**options)
