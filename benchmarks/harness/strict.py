"""The strict device: a GPU for tests, on Linux. It computes on the CPU, with the CPU's bits.

Its memory is its own, so a pointer into it faults, and so does an op on a tensor that is elsewhere.
Like CUDA, it takes over ops on weights in RAM from 32 tokens, refuses a buffer that does not fit,
and aborts if it must compute while it is over its capacity. All processes share that capacity.
"""

import ctypes
import fcntl
import hashlib
import mmap
import os
import struct
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from harness import programs, upstream
from stagemesh import Device
from stagemesh_llama import binding

_FAULTS = None, "wrong", "abort", "hang", "unlisted"
"""The last aborts every process that loads the backend."""
_LOCK = struct.Struct("hhqqi4x")


class _State(ctypes.Structure):
    """As in strict.c."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("capacity", "context", "fault", "faulty_type")),
        *((name, ctypes.c_int64) for name in ("fault_at", "graphs", "shrink_at", "shrink_to")),
        *((name, ctypes.c_int64) for name in ("peak", "metal", "buffers")),
        ("held", ctypes.c_int64 * 64),
    )


class Card:
    """Each process that touches it pays `context` bytes. It may be wrong for `only` one type.

    With `metal` it maps weights from their files, and its attention takes as much room as Metal's.
    """

    def __init__(self, path, capacity=64 << 20, context=0, fault=None, only=-1, metal=False):
        self.path = path
        path.write_bytes(_State(capacity, context, _FAULTS.index(fault), only, metal=metal))
        with path.open("r+b") as file:
            self._state = _State.from_buffer(mmap.mmap(file.fileno(), 0))

    capacity = property(lambda self: self._state.capacity)
    peak = property(lambda self: self._state.peak)
    buffers = property(lambda self: self._state.buffers)
    graphs = property(lambda self: self._state.graphs, doc="How many it has computed.")

    @property
    def used(self):
        return sum(self.holdings)

    @property
    def holdings(self):
        """The bytes of each live process that has touched it."""
        with self.path.open("rb") as file:

            def lives(place):
                asked = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, place, 1, 0)
                return _LOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK

            return [held for place, held in enumerate(self._state.held) if lives(place)]

    def reset_peak(self):
        self._state.peak = self.used

    def shrink(self, capacity, after=0):
        """Set its capacity, now or once it has been given so many more graphs. It may grow too."""
        self._state.shrink_to, self._state.shrink_at = capacity, self.graphs + after
        if not after:
            self._state.capacity = capacity

    def spoil(self, fault, after=0):
        self._state.fault_at, self._state.fault = self.graphs + after, _FAULTS.index(fault)


def environment(*cards):
    """For a process that is to have these cards, as Strict0, Strict1 and so on."""
    paths = ":".join(str(card.path) for card in cards)
    return {"GGML_BACKEND_PATH": str(_library()), "STRICT_CARDS": paths}


@contextmanager
def plugged(*cards):
    """This process and its children have the cards until the block ends. Gives their `Device`s."""
    binding.library()
    ggml = ctypes.CDLL(str(binding.FOLDER / "libggml.so"))
    ggml.ggml_backend_load.restype = ctypes.c_void_p
    with patch.dict(os.environ, environment(*cards)):
        loaded = ctypes.c_void_p(ggml.ggml_backend_load(os.fsencode(_library())))
        assert loaded
        try:
            yield [
                Device(f"Strict{n}", "Strict device", True, c.capacity - c.used, c.capacity)
                for n, c in enumerate(cards)
            ]
        finally:
            ggml.ggml_backend_unload(loaded)


@cache
def _library():
    programs.require("cc")
    source, ggml = Path(__file__).with_suffix(".c"), upstream.source() / "ggml"
    built = ggml / f"strict-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not built.exists():
        made = built.with_suffix(f".{os.getpid()}")
        # It is never unmapped, since a stage may outlive `plugged`.
        flags = "-O1", "-shared", "-fPIC", "-Wl,-z,nodelete", f"-I{ggml}/include", f"-I{ggml}/src"
        links = f"-L{binding.FOLDER}", "-lggml", "-lggml-base"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, *links, "-o", made], check=True)
        made.rename(built)
    return built
