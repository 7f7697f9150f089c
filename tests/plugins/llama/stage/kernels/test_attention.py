"""Attention: close to upstream's results, and the same bits whatever surrounds a row."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize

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


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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
    with capped(ISAS[0]):
        assert_same_bits(attend(*case), widest)
