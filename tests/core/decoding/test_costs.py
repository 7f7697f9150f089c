"""What the controller learns of a window's cost, where wider ones reach more experts."""

import pytest

from stagemesh.decoding.controller import Bounds, draft_length
from stagemesh.decoding.costs import Costs, Curve


def with_experts(width):
    """Four fifths of a token's bytes are those of 8 experts in 128."""
    return 0.02 + 0.08 * 16 * (1 - (15 / 16) ** width)


def as_if_dense():
    return Curve({width: 0.1 + 0.004 * (width - 1) for width in (1, 4, 16, 128)})


def test_a_dear_width_is_blamed_and_not_the_machine():
    curve = as_if_dense()
    for _ in range(6):
        curve.observe(8, with_experts(8))
    assert curve(8) > 0.6 * with_experts(8)
    assert curve(1) == pytest.approx(0.1)


def test_doubtful_drafts_soon_get_the_length_that_the_true_costs_give():
    def length(curve):
        return draft_length(Costs([curve], Curve({1: 0})), Bounds(), [0.6] * 16)

    curve, best = as_if_dense(), length(Curve({w: with_experts(w) for w in range(1, 17)}))
    assert length(curve) > best + 2
    for _ in range(20):
        width = 1 + length(curve)
        curve.observe(width, with_experts(width))
    assert length(curve) == best


def test_a_machine_that_slows_down_slows_every_width():
    curve = as_if_dense()
    for _ in range(30):
        curve.observe(1, 0.2)
        curve.observe(4, 0.224)
    assert curve(16) > 1.4 * 0.16


@pytest.mark.parametrize(("few_widths", "count"), [(False, 63), (True, 11)])
def test_drafts_keep_to_the_widths_whose_graphs_a_gpu_keeps(few_widths, count):
    costs = Costs([as_if_dense()], Curve({1: 0}))
    costs.few_widths = few_widths
    lengths = {draft_length(costs, Bounds(), [0.999] * offered) for offered in range(1, 64)}
    assert len(lengths) == count
    assert draft_length(costs, Bounds(least=4, most=4), [0.999] * 9) == 4
