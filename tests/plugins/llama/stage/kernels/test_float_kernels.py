"""Recurrent ops and ops on rows: close to upstream's, and the same bits however they are run."""

import numpy as np
import pytest

from plugins.llama.probes import (
    ISAS,
    assert_close,
    assert_same_bits,
    capped,
    needs_kernels,
    normal,
    run,
    tensor,
)
from stagemesh_llama.binding import library

pytestmark = needs_kernels

SEQUENCES, TOKENS, HEADS = 2, 9, 4


def apply(name, sources, size, threads=1, kernels=True):
    arguments = name.encode(), [tensor(source) for source in sources]
    return run(library().sm_apply, arguments, size, threads, kernels)


def checked_against_upstream(name, sources, size):
    ours, theirs = apply(name, sources, size), apply(name, sources, size, kernels=False)
    assert_close(ours, theirs, 1e-5)
    assert_same_bits(apply(name, sources, size, threads=3), ours)
    with capped(ISAS[0]):
        assert_same_bits(apply(name, sources, size), ours)
    return ours, theirs


def check_recurrence(name, sources, inputs, state, outputs):
    """`sources(state, *inputs)` are the op's. It gives its outputs, and then the state."""
    size = outputs.size + state.size
    whole, theirs = checked_against_upstream(name, sources(state, *inputs), size)
    assert whole.tobytes() != theirs.tobytes(), "the kernel did not run"
    for token in range(TOKENS):
        own = [each[:, token : token + 1].copy() for each in inputs]
        result = apply(name, sources(state, *own), outputs[:, 0].size + state.size)
        outputs[:, token].flat, state.flat = result[: -state.size], result[-state.size :]
    assert_same_bits(np.concatenate([outputs.ravel(), state.ravel()]), whole)


@pytest.mark.parametrize(("size", "gates"), [(128, 1), (32, 32), (96, 1)])
def test_the_delta_net(size, gates):
    rng, shape = np.random.default_rng(0), (SEQUENCES, TOKENS, HEADS)
    q, k = normal(rng, 2, SEQUENCES, TOKENS, HEADS // 2, size) / size**0.5
    v, gate = normal(rng, *shape, size), -np.abs(normal(rng, *shape, gates))
    gate[0, 3, 0] = -200  # forgets everything
    inputs = q, k, v, gate, rng.random((*shape, 1), np.float32)
    state = normal(rng, SEQUENCES, HEADS, size, size)
    check_recurrence("GATED_DELTA_NET", lambda s, *rest: [*rest, s], inputs, state, v.copy())


@pytest.mark.parametrize(("size", "head"), [(128, 64), (16, 80)])
def test_the_scan(size, head):
    rng = np.random.default_rng(0)
    x, step = normal(rng, SEQUENCES, TOKENS, HEADS, head), normal(rng, SEQUENCES, TOKENS, HEADS)
    b, c = normal(rng, 2, SEQUENCES, TOKENS, 2, size)
    decay, rows = -rng.random((HEADS, 1), np.float32), np.arange(SEQUENCES, dtype=np.int32)

    def sources(state, x, step, b, c):
        return [state, x, step, decay, b, c, rows]

    state = normal(rng, SEQUENCES, HEADS, head, size)
    check_recurrence("SSM_SCAN", sources, (x, step, b, c), state, x.copy())


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_the_convolution(taps):
    rng, channels = np.random.default_rng(0), 144
    x, weights = normal(rng, SEQUENCES, channels, taps - 1 + TOKENS), normal(rng, channels, taps)
    whole, _ = checked_against_upstream("SSM_CONV", [x, weights], (SEQUENCES, TOKENS, channels))
    last = apply("SSM_CONV", [x[..., -taps:].copy(), weights], (SEQUENCES, channels))
    assert_same_bits(last, whole[:, -1])


def test_the_norm():
    x = normal(np.random.default_rng(0), 2, 5, 3, 80)
    checked_against_upstream("RMS_NORM", [x], x.shape)


def test_weighting_rows():
    rng = np.random.default_rng(0)
    x, weights = normal(rng, 5, 3, 48), normal(rng, 5, 3, 1)
    assert_same_bits(*checked_against_upstream("MUL", [x, weights], x.shape))


def test_the_clamped_gate():
    gates, values = normal(np.random.default_rng(0), 2, 5, 3, 48) * np.float32([[1], [5], [300]])
    ours, theirs = checked_against_upstream("GLU", [gates, values], gates.shape)
    assert ours == pytest.approx(theirs, rel=2e-5, abs=1e-20)


def test_gelu_is_nearer_its_formula_than_upstreams_table():
    x = normal(np.random.default_rng(0), 5, 4, 48) * np.float32([[0.01], [1], [5], [1e30]])
    wide = x.astype(np.float64)
    right = wide * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2
    ours, theirs = checked_against_upstream("UNARY", [x], x.shape)
    assert ours == pytest.approx(right, rel=2e-5, abs=1e-9)
    assert theirs == pytest.approx(right, rel=2e-3, abs=1e-3)
    assert theirs != pytest.approx(right, rel=2e-5, abs=1e-9)


@pytest.mark.parametrize("size", [64, 512])
def test_the_rotation(size):
    x, matrix = normal(np.random.default_rng(0), 7, size), np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.float32(2**0.5)
    ours, _ = checked_against_upstream("MUL_MAT", [matrix, x], x.shape)
    assert_close(ours, x @ matrix, 1e-5)


def test_the_top_scores_are_chosen_with_ties_to_the_earlier():
    scores = np.random.default_rng(0).integers(0, 9, (5, 200)).astype(np.float32)
    scores[0, 20:], scores[1, ::3] = -np.inf, np.nan
    chosen = apply("TOP_K", [scores], (5, 50), threads=2).view(np.int32)
    assert (chosen == np.sort(np.argsort(-scores, kind="stable")[:, :50])).all()


@pytest.mark.parametrize("experts", [16, 128, 512])
@pytest.mark.parametrize("ascending", [False, True])
def test_experts_are_ranked_with_ties_to_the_earlier(experts, ascending):
    rng = np.random.default_rng(0)
    scores = normal(rng, 5, experts)
    scores[1], scores[2, ::3], scores[3, ::2] = scores[1].round(), -np.inf, np.nan
    sources, ordered = [scores, scores if ascending else None], [0, 1, 2, 4]
    right = np.argsort(scores if ascending else -scores, kind="stable")
    for isa in ISAS:
        with capped(isa):
            order = apply("ARGSORT", sources, scores.shape, threads=2).view(np.int32)
        assert (order[ordered] == right[ordered]).all()
        assert sorted(order[3]) == list(range(experts))
