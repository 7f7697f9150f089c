"""Matrix products: right, no less accurate than upstream's, and with bits that depend on a row and
a token alone."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize, quantize
from gguf import GGMLQuantizationType as Type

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
from stagemesh_llama.binding import NativeError, checked, library

pytestmark = needs_kernels

STEPS = {  # where a block keeps its 16-bit floats; any bytes are valid elsewhere
    **dict.fromkeys([Type.Q8_0, Type.Q5_0, Type.Q4_0, Type.IQ4_NL, Type.IQ4_XS], (0,)),
    **dict.fromkeys([Type.IQ3_S, Type.IQ3_XXS, Type.IQ2_S, Type.IQ2_XS, Type.IQ2_XXS], (0,)),
    **dict.fromkeys([Type.Q5_1, Type.Q4_1, Type.Q5_K, Type.Q4_K], (0, 2)),
    **dict.fromkeys([Type.MXFP4, Type.NVFP4, Type.IQ1_M], ()),
    Type.IQ1_S: (0,),
    Type.Q6_K: (208,),
    Type.Q3_K: (108,),
    Type.Q2_K: (80, 82),
}
FORMATS = [*STEPS, Type.F32, Type.F16, Type.BF16]


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.name)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def matrix(rng, kind, *shape, fill=None):
    if kind not in STEPS:
        return quantize(normal(rng, *shape), kind)
    size, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // size, block_bytes), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in STEPS[kind]:
        blocks[..., at : at + 2] = normal(rng, *blocks.shape[:-1], 1).astype("f2").view("u1")
    if kind == Type.MXFP4:
        blocks[..., 0] = 124 + blocks[..., 0] % 4
    elif kind == Type.NVFP4:
        blocks[..., :4] &= 0x7F
    elif kind == Type.IQ1_M:  # the top of its step, which is spread over its scales
        blocks[..., -1] = blocks[..., -1] & 0x8F | 0x30
    return blocks.reshape(*shape[:-1], -1)


def multiply(kind, weights, x, experts=None, threads=1, kernels=True, packed=False):
    columns = x.shape[:-1] if experts is None else experts.shape
    arguments = tensor(weights, kind), tensor(x), tensor(experts), packed
    return run(library().sm_multiply, arguments, (*columns, weights.shape[-2]), threads, kernels)


def unrounded(kind, weights, x):
    return x.astype(float) @ dequantize(weights, kind).astype(float).swapaxes(-1, -2)


def whole_steps(rng, *shape):
    """Activations that rounding leaves as they are, with another step for each 32."""
    runs = rng.integers(-127, 128, size=(*shape[:-1], shape[-1] // 32, 32))
    runs[..., 5] = 127
    return np.float32(runs * 2.0 ** rng.integers(-1, 2, size=(*runs.shape[:-1], 1))).reshape(shape)


@each(FORMATS)
@pytest.mark.parametrize(
    ("rows", "length", "width"), [(1, 256, 1), (33, 768, 2), (64, 1280, 7), (99, 512, 131)]
)
def test_a_product_is_that_of_the_weights_values(rng, kind, rows, length, width):
    weights, x = matrix(rng, kind, rows, length), whole_steps(rng, width, length)
    x[0, :32] = 0
    assert_close(multiply(kind, weights, x, threads=2), unrounded(kind, weights, x), 1e-5)


@each(FORMATS)
@pytest.mark.parametrize("tails", [3, 100], ids=["with outliers", "normal"])
def test_rounding_costs_no_more_than_upstream_s(rng, kind, tails):
    weights, x = matrix(rng, kind, 64, 1024), np.float32(rng.standard_t(tails, (256, 1024)))
    exact = unrounded(kind, weights, x)
    ours, theirs = (
        np.mean((multiply(kind, weights, x, kernels=on) - exact) ** 2 / np.var(x, axis=1)[:, None])
        for on in (True, False)
    )
    assert ours <= max(1.05 * theirs, 1e-13 * np.var(exact))  # the second is a float's own rounding


@each(STEPS)
@pytest.mark.parametrize("isa", ISAS)
def test_the_largest_values_do_not_overflow(rng, kind, isa):
    weights = np.vstack([matrix(rng, kind, 1, 256, fill=fill) for fill in range(256)])
    signs = np.sign(dequantize(weights, kind))  # each row's worst token
    x = np.float32(127 * np.vstack([np.ones(256), -np.ones(256), signs, -signs]))
    with capped(isa):
        errors = np.abs(multiply(kind, weights, x) - unrounded(kind, weights, x))
    assert (errors <= 1e-4 * 127 * np.abs(dequantize(weights, kind)).sum(axis=1)).all()


def test_mxfp4_s_least_steps_are_subnormal(rng):
    weights, x = matrix(rng, Type.MXFP4, 3, 32), whole_steps(rng, 2, 32) * 2**60
    weights[:, 0] = 0, 1, 2
    assert_close(multiply(Type.MXFP4, weights, x), unrounded(Type.MXFP4, weights, x), 1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_token_alone(rng, value):
    weights, x = matrix(rng, Type.Q4_K, 32, 256), normal(rng, 3, 256)
    x[1, 77] = value
    finite = np.isfinite(multiply(Type.Q4_K, weights, x))
    assert finite.sum(axis=1).tolist() == [32, 0, 32]


@each([*FORMATS, Type.TQ1_0, Type.TQ2_0])
def test_a_product_has_the_same_bits_at_every_width_and_thread_count(rng, kind):
    weights, x = matrix(rng, kind, 37, 512), normal(rng, 512, 512)
    alone = np.concatenate([multiply(kind, weights, row[None]) for row in x])
    for width in range(1, 513) if kind == Type.Q4_K else [*range(1, 35), 128, 129, 511, 512]:
        assert_same_bits(multiply(kind, weights, x[-width:]), alone[-width:])
    assert_same_bits(multiply(kind, weights, x, threads=3), alone)
    assert_same_bits(multiply(kind, weights[5:], x), alone[:, 5:])


@each(FORMATS)
@pytest.mark.parametrize("width", [1, 14])
def test_instruction_sets_and_packing_change_no_bit(rng, kind, width):
    weights, x = matrix(rng, kind, 69, 2304), normal(rng, width, 2304)
    best = multiply(kind, weights, x)
    for isa in ISAS:
        with capped(isa):
            assert_same_bits(multiply(kind, weights, x), best)
            assert_same_bits(multiply(kind, weights, x, packed=True), best)


@pytest.mark.parametrize("packed", [False, True])
def test_long_rows_are_multiplied_in_slices_with_the_same_bits(rng, packed):
    weights, x = matrix(rng, Type.Q5_K, 1110, 6400), normal(rng, 100, 6400)
    narrow = np.vstack([multiply(Type.Q5_K, weights, part) for part in np.split(x, 10)])
    assert_same_bits(multiply(Type.Q5_K, weights, x, threads=2, packed=packed), narrow)


@pytest.mark.parametrize(
    ("kind", "length"), [(Type.TQ1_0, 512), (Type.TQ2_0, 256), (Type.F32, 43), (Type.F16, 4)]
)
def test_weights_with_no_format_take_upstream_s_dot_products(rng, kind, length):
    weights, x = matrix(rng, kind, 21, length), normal(rng, 40, length)
    ours = multiply(kind, weights, x, threads=2)
    assert_close(ours, multiply(kind, weights, x, kernels=False), 1e-3)
    assert_same_bits(ours, np.vstack([multiply(kind, weights, row[None]) for row in x]))


@pytest.mark.parametrize("packed", [False, True])
def test_a_stack_of_matrices_is_broadcast(rng, packed):
    weights, x = matrix(rng, Type.Q5_0, 2, 3, 20, 96), whole_steps(rng, 4, 6, 5, 96)
    expected = unrounded(Type.Q5_0, weights.repeat(2, axis=0).repeat(2, axis=1), x)
    assert_close(multiply(Type.Q5_0, weights, x, threads=2, packed=packed), expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "packed"), [(Type.Q4_K, False), (Type.MXFP4, True), (Type.TQ2_0, False)]
)
@pytest.mark.parametrize("inputs", [1, 3], ids=["shared input", "an input for each expert"])
@pytest.mark.parametrize("width", [1, 9, 300])
def test_experts_give_the_bits_of_their_own_matrices(rng, kind, packed, inputs, width):
    weights, x = matrix(rng, kind, 6, 70, 512), normal(rng, width, inputs, 512)
    experts = rng.integers(-1, 5, size=(width, 3), dtype=np.int32)
    routed = multiply(kind, weights, x, experts, threads=2, packed=packed)
    assert not routed[experts < 0].any()
    for expert in np.unique(experts[experts >= 0]):
        tokens, choices = np.nonzero(experts == expert)
        own = multiply(kind, weights[expert], x[tokens, choices % inputs])
        assert_same_bits(routed[tokens, choices], own)


def test_a_cap_of_none_leaves_products_to_upstream(rng):
    weights, x = matrix(rng, Type.Q4_K, 32, 256), normal(rng, 3, 256)
    theirs = multiply(Type.Q4_K, weights, x, kernels=False)
    assert multiply(Type.Q4_K, weights, x).tobytes() != theirs.tobytes()
    with capped("None"):
        assert_same_bits(multiply(Type.Q4_K, weights, x), theirs)


def test_an_unknown_cap_is_refused(monkeypatch):
    monkeypatch.setenv("STAGEMESH_ISA", "sse9")
    with pytest.raises(NativeError, match=r"STAGEMESH_ISA is 'sse9'.* one of none, "):
        checked(library().sm_use_kernels(True))
