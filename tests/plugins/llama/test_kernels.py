"""Single ops: close to upstream's results, and the same bits whatever surrounds a row."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize, quantize
from gguf import GGMLQuantizationType as Type

from stagemesh_llama.binding import checked, ffi, library

CPU = Path("/proc/cpuinfo")
FLAGS = CPU.read_text().split() if CPU.exists() else []
pytestmark = pytest.mark.skipif("avx2" not in FLAGS, reason="the kernels need AVX2")

STEPS = {  # where a block keeps its 16-bit floats; any bytes are valid elsewhere
    Type.Q8_0: [0],
    Type.Q5_0: [0],
    Type.Q4_0: [0],
    Type.Q6_K: [208],
    Type.Q5_K: [0, 2],
    Type.Q4_K: [0, 2],
}
every_type = pytest.mark.parametrize(
    "kind", [*STEPS, Type.F32, Type.F16, Type.BF16], ids=lambda kind: kind.name
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def tensor(array, kind=None):
    if array is None:
        return 0, [0] * 4, ffi.NULL
    kind = {"f": Type.F32, "e": Type.F16, "i": Type.I32}[array.dtype.char] if kind is None else kind
    size, block_bytes = GGML_QUANT_SIZES[kind]
    length = array.shape[-1] * array.itemsize // block_bytes * size
    return kind, [length, *array.shape[-2::-1], 1, 1, 1][:4], ffi.from_buffer(array)


def run(function, arguments, shape, threads, kernels):
    result = np.full(shape, np.nan, np.float32)
    library().sm_use_kernels(kernels)
    try:
        checked(function(*arguments, threads, ffi.from_buffer("float[]", result)))
    finally:
        library().sm_use_kernels(True)
    return result


@contextmanager
def only_avx2():
    library().sm_allow_vnni(False)
    try:
        yield
    finally:
        library().sm_allow_vnni(True)


def assert_close(ours, theirs, tolerance):
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


def assert_same_bits(a, b):
    assert np.isfinite(a).all()
    assert a.tobytes() == b.tobytes()


def matrix(rng, kind, *shape, fill=None):
    if kind not in STEPS:
        return quantize(normal(rng, *shape), kind)
    size, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // size, block_bytes), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in STEPS[kind]:
        blocks[..., at : at + 2] = normal(rng, *blocks.shape[:-1], 1).astype("f2").view("u1")
    return blocks.reshape(*shape[:-1], -1)


def multiply(kind, weights, x, experts=None, threads=1, kernels=True):
    columns = x.shape[:-1] if experts is None else experts.shape
    arguments = tensor(weights, kind), tensor(x), tensor(experts)
    return run(library().sm_multiply, arguments, (*columns, weights.shape[-2]), threads, kernels)


def tolerance(kind):
    """Upstream rounds activations to the type of float weights, and differently for Q8_0."""
    return {Type.F16: 1e-3, Type.BF16: 1e-2, Type.Q8_0: 2e-2}.get(kind, 2e-5)


@every_type
@pytest.mark.parametrize(
    ("rows", "length", "width"), [(16, 256, 1), (17, 768, 2), (47, 1280, 7), (199, 512, 131)]
)
def test_products_agree_with_upstream(rng, kind, rows, length, width):
    weights, x = matrix(rng, kind, rows, length), normal(rng, width, length)
    x[0, :32] = 0
    ours, theirs = multiply(kind, weights, x, threads=2), multiply(kind, weights, x, kernels=False)
    assert_close(ours, theirs, tolerance(kind))
    assert ours.tobytes() != theirs.tobytes(), "the kernel did not run"


def test_q8_0_rounds_as_upstream_where_a_block_has_an_outlier(rng):
    weights, x = matrix(rng, Type.Q8_0, 21, 96), normal(rng, 5, 96)
    x[:, 6::32], x[:, 7::32] = 20, 0
    theirs = multiply(Type.Q8_0, weights, x, kernels=False)
    assert_close(multiply(Type.Q8_0, weights, x), theirs, 2e-5)


@pytest.mark.parametrize("fill", [0x7F, 0x80, None])
def test_q8_0_is_within_half_a_step_whatever_the_activations(rng, fill):
    weights = matrix(rng, Type.Q8_0, 16, 32, fill=fill)
    sparse = rng.random((5000, 32)) < rng.random((5000, 1))
    x = np.float32(sparse * (rng.choice([-1, 1], (5000, 1)) + normal(rng, 5000, 1) * sparse[::-1]))
    exact = dequantize(weights, Type.Q8_0)
    steps = np.abs(x).max(axis=1, keepdims=True) / 31
    errors = np.abs(multiply(Type.Q8_0, weights, x) - x @ exact.T)
    assert (errors <= 0.51 * steps * ((x != 0) @ np.abs(exact.T))).all()


@pytest.mark.parametrize(
    "kind", [kind for kind in STEPS if kind != Type.Q8_0], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_values_do_not_overflow(rng, kind, fill):
    weights = matrix(rng, kind, 16, 256, fill=fill)
    x = np.float32([[127] * 256, [-127] * 256, [0] * 256])
    assert_close(multiply(kind, weights, x), x @ dequantize(weights, kind).T, 1e-5)


@every_type
def test_a_product_has_the_same_bits_at_every_width_and_thread_count(rng, kind):
    weights, x = matrix(rng, kind, 37, 512), normal(rng, 512, 512)
    alone = np.concatenate([multiply(kind, weights, row[None]) for row in x])
    for width in range(1, 513):
        assert_same_bits(multiply(kind, weights, x[-width:]), alone[-width:])
    for threads in 2, 3, 5:
        assert_same_bits(multiply(kind, weights, x, threads=threads), alone)
    assert_same_bits(multiply(kind, weights[5:], x), alone[:, 5:])


if "avx512_vnni" in FLAGS:

    @pytest.mark.parametrize("kind", STEPS, ids=lambda kind: kind.name)
    def test_vnni_gives_the_bits_of_avx2(rng, kind):
        weights, x = matrix(rng, kind, 37, 768), normal(rng, 31, 768)
        assert library().sm_allow_vnni(False)
        try:
            avx2 = multiply(kind, weights, x)
        finally:
            library().sm_allow_vnni(True)
        assert_same_bits(multiply(kind, weights, x), avx2)


def test_a_stack_of_matrices_is_broadcast(rng):
    weights, x = matrix(rng, Type.Q5_0, 2, 3, 20, 96), normal(rng, 4, 6, 5, 96)
    theirs = multiply(Type.Q5_0, weights, x, kernels=False)
    assert_close(multiply(Type.Q5_0, weights, x, threads=2), theirs, 2e-5)


@pytest.mark.parametrize("inputs", [1, 3], ids=["shared input", "an input for each expert"])
def test_experts_give_the_bits_of_their_own_matrices(rng, inputs):
    weights, x = matrix(rng, Type.Q4_K, 5, 33, 256), normal(rng, 9, inputs, 256)
    experts = rng.integers(-1, 5, size=(9, 3), dtype=np.int32)
    routed = multiply(Type.Q4_K, weights, x, experts, threads=2)
    assert_close(routed, multiply(Type.Q4_K, weights, x, experts, kernels=False), 2e-5)
    for token, choice in np.argwhere(experts >= 0):
        own = multiply(Type.Q4_K, weights[experts[token, choice]], x[token, choice % inputs][None])
        assert_same_bits(routed[token, choice], own)


@pytest.mark.parametrize(
    ("kind", "rows", "length"), [(Type.Q8_0, 15, 64), (Type.F32, 16, 40), (Type.Q4_1, 16, 64)]
)
def test_other_products_are_left_to_upstream(rng, kind, rows, length):
    weights, x = matrix(rng, kind, rows, length), normal(rng, 3, length)
    assert_same_bits(multiply(kind, weights, x), multiply(kind, weights, x, kernels=False))


def attend(
    q, k, v, mask, cells=None, sinks=None, bias=0, cap=0, kind=None, threads=1, kernels=True
):
    """`q`, `k` and `v` are indexed by slice, token or cell, and head."""
    arguments = tensor(q), tensor(k, kind), tensor(v, kind), *map(tensor, (mask, cells, sinks))
    shape = *q.shape[:-1], arguments[2][1][0]
    return run(library().sm_attend, (*arguments, 0.2, bias, cap), shape, threads, kernels)


def cache(rng, *shape):
    return normal(rng, *shape).astype("f2")


def hiding(visible):
    return np.where(visible, 0, -np.inf).astype("f2")


def causal(width, cells):
    return hiding(np.tri(width, cells, cells - width))


@pytest.mark.parametrize(
    ("key", "value", "heads", "kv_heads", "width", "cells"),
    [
        (64, 64, 15, 5, 1, 1),
        (64, 64, 4, 4, 1, 531),
        (80, 80, 4, 2, 5, 33),
        (96, 96, 7, 1, 17, 100),
        (128, 128, 8, 2, 70, 77),
        (256, 256, 2, 1, 2, 9),
        (16, 16, 5, 1, 40, 40_001),
        (576, 512, 3, 1, 3, 40),
    ],
)
def test_attention_agrees_with_upstream(rng, key, value, heads, kv_heads, width, cells):
    k, v = cache(rng, 1, cells, kv_heads, key), cache(rng, 1, cells, kv_heads, value)
    q = cache(rng, 1, width, heads, key).astype("f4")  # upstream rounds it to 16 bits
    case = q, k, v, causal(width, cells)
    assert_close(attend(*case, threads=3), attend(*case, kernels=False), 2e-5)


@pytest.mark.parametrize(
    "feature", ["no mask", "sinks", "softcap", "alibi", "holes", "lists", "blind token"]
)
def test_attention_features_agree_with_upstream(rng, feature):
    streams = 1 if feature == "lists" else 2
    q = cache(rng, 2, 5, 6, 64).astype("f4")
    k, v = cache(rng, 2, streams, 75, 2, 64)
    mask = hiding(rng.random((2, 1, 5, 75)) < 0.7)
    options = {
        "no mask": {"mask": None},
        "sinks": {"sinks": 3 * normal(rng, 6)},
        "softcap": {"cap": 2},
        "alibi": {"bias": 8, "mask": mask - np.arange(75, dtype="f2")},
        "lists": {"cells": rng.integers(-20, 75, size=(2, 75), dtype=np.int32).clip(-1)},
        "blind token": {"mask": mask + hiding(np.arange(5)[:, None] != 2)},
    }.get(feature, {})
    options = {"mask": mask, **options}
    ours, theirs = attend(q, k, v, **options, threads=3), attend(q, k, v, **options, kernels=False)
    assert_close(ours, theirs, 2e-5)
    assert ours.tobytes() != theirs.tobytes(), "the kernel did not run"


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.BF16], ids=lambda kind: kind.name)
def test_a_quantized_cache_gives_the_bits_of_its_values(rng, kind):
    q, stored = normal(rng, 1, 4, 4, 64), quantize(normal(rng, 2, 1, 50, 2, 64), kind)
    plain = attend(q, *dequantize(stored, kind), causal(4, 50))
    assert_same_bits(attend(q, *stored, causal(4, 50), kind=kind), plain)


def test_attention_has_the_same_bits_at_every_width_and_thread_count(rng):
    q, (k, v) = normal(rng, 1, 512, 4, 64), cache(rng, 2, 1, 512, 2, 64)
    alone = np.hstack(
        [attend(q[:, n : n + 1], k[:, : n + 1], v[:, : n + 1], None) for n in range(512)]
    )
    for width in [*range(1, 66), 127, 256, 511, 512]:
        assert_same_bits(attend(q[:, -width:], k, v, causal(width, 512)), alone[:, -width:])
    for threads in 2, 3, 5:
        assert_same_bits(attend(q, k, v, causal(512, 512), threads=threads), alone)


@pytest.mark.parametrize("stale", [np.nan, np.inf, 1.0])
def test_attention_ignores_where_its_cells_lie_and_what_lies_between(rng, stale):
    q, own = normal(rng, 1, 3, 6, 64), cache(rng, 2, 1, 45, 2, 64)
    expected = attend(q, *own, causal(3, 45))
    for _ in range(20):
        cells = rng.permutation(200).astype(np.int32)
        columns = np.sort(rng.choice(rng.integers(45, 100), 45, replace=False)) + rng.integers(100)
        shared = np.full((2, 1, 200, 2, 64), stale, "f2")
        shared[:, :, cells[columns]] = own
        mask = hiding(rng.random((5, 200)) < 0.5)  # the first and last are another sequence's
        mask[1:4] = -np.inf
        mask[1:4, columns] = causal(3, 45)
        batch = np.hstack([q[:, :1], q, q[:, :1]])
        assert_same_bits(attend(batch, *shared, mask, cells)[:, 1:4], expected)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(("heads", "kv_heads", "size", "width"), [(15, 5, 64, 2), (8, 1, 256, 3)])
def test_threads_that_share_a_long_context_change_no_bit(rng, kind, heads, kv_heads, size, width):
    q, sinks = normal(rng, 2, width, heads, size), normal(rng, heads)
    k, v = quantize(normal(rng, 2, 2, 1000, kv_heads, size), kind)
    case = q, k, v, hiding(rng.random((2, 1, width, 1000)) < 0.7)
    alone = attend(*case, sinks=sinks, kind=kind)
    for threads in 2, 3, 4:
        assert_same_bits(attend(*case, sinks=sinks, kind=kind, threads=threads), alone)


@pytest.mark.parametrize(("size", "cap", "bias"), [(64, 0, 0), (80, 2, 0), (256, 0, 8)])
def test_attention_has_the_same_bits_on_avx2(rng, size, cap, bias):
    q, (k, v) = normal(rng, 1, 9, 6, size), cache(rng, 2, 1, 333, 2, size)
    case = q, k, v, causal(9, 333) - cache(rng, 333) * (bias > 0), None, normal(rng, 6), bias, cap
    widest = attend(*case)
    with only_avx2():
        assert_same_bits(attend(*case), widest)
