"""Runs single ops, with or without the window kernels."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from stagemesh_llama.binding import checked, ffi, library, text


@contextmanager
def capped(isa):
    """Gives the best instruction set up to that one."""
    try:
        with patch.dict(os.environ, STAGEMESH_ISA=isa):
            checked(library().sm_use_kernels(True))
            yield text(library().sm_isa())
    finally:
        library().sm_use_kernels(True)


def _runs(isa):
    with capped(isa) as used:
        return used == isa


_BEST = text(library().sm_isa())
_X86 = "avx2", "avx-vnni", "avx512", "avx512-vnni"
ISAS = [isa for isa in _X86 if _runs(isa)] if _BEST in _X86 else [_BEST]
needs_kernels = pytest.mark.skipif(_BEST == "none", reason="this CPU has no window kernels")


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


def assert_close(ours, theirs, tolerance):
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


def assert_same_bits(a, b):
    assert np.isfinite(a).all()
    assert a.tobytes() == b.tobytes()
