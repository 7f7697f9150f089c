import json

import msgspec
import pytest

from core.placement.shapes import MIB, mesh, model
from stagemesh import UsageError
from stagemesh.placement.lock import follow, lock_for, parse_lock
from stagemesh.placement.planner import plan
from stagemesh.placement.plans import NoPlanError


def text(*stages, **fields):
    stages = stages or [("a", 0, 10), ("b", 10, 32)]
    rows = [{"node": node, "layer_start": i, "layer_end": j} for node, i, j in stages]
    return json.dumps({"version": 1, "model": "m", "stages": rows} | fields, indent=1)


def followed(lock, nodes, shape=None):
    return follow(parse_lock(lock, "x.json"), *(shape or model()), nodes[0], nodes[1:])


@pytest.mark.parametrize(
    ("lock", "cause"),
    [
        ("", "line 1"),
        ('{"version": 1,\n "model": }', "line 2"),
        ("[]", "Expected `object`"),
        ("[" * 100_000, "recursion"),
        ('{"version": 1, "version": 1}', "'version' is given twice"),
        (text(version=3, future=True), "newer stagemesh"),
        (text(version=0), "version"),
        (text(stage=[]), "unknown field `stage`"),
        (text(manifest_sha256="abc"), "manifest_sha256"),
        (text(("a", 0, 32)), "at least two"),
        (text(("a", 1, 10), ("b", 10, 32)), r"stages\[0\].layer_start is 1"),
        (text(("a", 0, 10), ("b", 11, 32)), r"stages\[1\].layer_start is 11, but must be 10"),
        (text(("a", 0, 10), ("b", 9, 32)), "must be 10"),
        (text(("a", 0, 0), ("b", 0, 32)), r"stages\[0\].layer_end"),
        (text(("a", 0, 10), ("A", 10, 32)), "already has a stage"),
        (text(("a", 0, "10"), ("b", 10, 32)), r"stages\[0\].layer_end"),
    ],
    ids=range(16),
)
def test_a_bad_lock_is_refused_with_its_file_and_cause(lock, cause):
    with pytest.raises(UsageError, match=f"x.json.*{cause}"):
        parse_lock(lock, "x.json")


def test_a_lock_is_followed_whatever_the_planner_would_choose():
    chosen = followed(text(("a", 0, 1), ("C", 1, 32)), mesh(a=999, b=999, c=999, rtts={"ac": 9}))
    assert [(s.name, s.start, s.end) for s in chosen.stages] == [("a", 0, 1), ("c", 1, 32)]


def test_a_plan_survives_being_written_as_a_lock():
    nodes = [msgspec.structs.replace(node, name="twin") for node in mesh(a=300, b=300)]
    chosen = plan(*model(), nodes[0], nodes[1:], split=True, max_rtt=1)
    lock = msgspec.json.encode(lock_for("m", model()[0], chosen)).decode()
    assert followed(lock, nodes).stages == chosen.stages


@pytest.mark.parametrize(
    ("lock", "cause"),
    [
        (text(manifest_sha256="0" * 64), "manifest_sha256"),
        (text(("a", 0, 8), ("b", 8, 30)), "has 32 layers"),
        (text(), "legal cuts: 8, 16"),
    ],
    ids=["hash", "layers", "cut"],
)
def test_a_lock_that_can_never_fit_is_a_usage_error_even_with_nodes_absent(lock, cause):
    with pytest.raises(UsageError, match=cause):
        followed(lock, mesh(a=999), model(cuts=(8, 16)))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (mesh(a=999, c=999), "needs the node 'b'"),
        (mesh(a=999, b=999, B=999), "2 nodes have that name"),
        (mesh(b=999, a=999), "first stage to a"),
        (mesh(a=999, b=999, rtts={"ab": None}), "link from a to b"),
    ],
)
def test_no_other_node_stands_in(nodes, cause):
    with pytest.raises(NoPlanError, match=cause):
        followed(text(), nodes)


def test_a_locked_node_that_is_short_of_memory_is_named():
    with pytest.raises(NoPlanError, match=r"b needs 7\.0 MiB more") as caught:
        followed(text(), mesh(a=999, b=280))
    assert caught.value.missing == 7 * MIB
