"""A projector in this process. It blocks, and llama.cpp may abort it: see `child.py`."""

import os
import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec
import psutil
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Model, ProjectorNeeds, RequestError, Tile
from stagemesh_llama.binding import NativeError, checked, ffi, library, text
from stagemesh_llama.stage.survey import header_file

T = TypeVar("T")

DECODING_BYTES = 288 << 20
"""For the largest image that `pixels.py` reads, with its smaller copy. mtmd then scales that copy
in the same room."""
_FILE_BYTES = 64 << 20
"""The largest image's file that the core lets in."""
_THIN = 32
"""Past this ratio a side may scale to nothing, and mtmd finds that only when it has pixels."""


class Unusable(Struct, frozen=True, tag=True):
    cause: str
    code: str


class Encoded(Struct, frozen=True, tag=True):
    rows: bytes
    last: bool
    """If so, the image has been let go."""


class NativeProjector:
    def __init__(self, model: Model, path: str, gpu: str, threads: int) -> None:
        with header_file(model) as header:
            files = os.fsencode(path), os.fsencode(header)
            opened = checked(library().sm_projector_open(*files, gpu.encode(), threads))
        self._projector = ffi.gc(opened, library().sm_projector_close)
        self._tiles = 0
        self.abandoned = threading.Event()
        """Set it to stop the decoding that is under way."""

    def needs(self) -> ProjectorNeeds:
        found = checked(library().sm_projector_needs(self._projector))
        needs = msgspec.json.decode(text(found), type=ProjectorNeeds)
        ram = DECODING_BYTES + _FILE_BYTES
        return replace(needs, memory=needs.memory + ram, ram=ram)

    def lay_out(self, image: bytes) -> list[int | Tile] | Unusable:
        """That takes only its size. It is read through all the same, as it may be damaged."""
        from stagemesh_llama.vision.pixels import measure  # the node itself never loads Pillow

        try:
            size = self._decoded(measure, image)
            if max(size) > _THIN * min(size):
                self._scale(image)
            return self._lay_out(ffi.NULL, size)
        except RequestError as error:
            return Unusable(str(error), error.code)
        finally:
            self._forget()

    def encode(self, image: bytes | None, tile: int) -> Encoded | Unusable:
        """With no image, another tile of the one before."""
        if image is not None:
            try:
                self._scale(image)
            except RequestError as error:
                return Unusable(str(error), error.code)
        size = ffi.new("size_t *")
        rows = checked(library().sm_projector_encode(self._projector, tile, size))
        encoded = Encoded(bytes(ffi.buffer(rows, size[0])), last=tile + 1 == self._tiles)
        if encoded.last:
            self._forget()
        return encoded

    def _scale(self, image: bytes) -> None:
        from stagemesh_llama.vision.pixels import decode

        picture = self._decoded(decode, image)
        size, pixels = picture.size, picture.tobytes()
        picture.close()
        promised = self._lay_out(ffi.NULL, size)
        if self._lay_out(pixels, size) != promised:
            raise NativeError("the projector's tiles depend on more than an image's size")
        self._tiles = sum(isinstance(part, Tile) for part in promised)

    def _decoded(self, read: Callable[[bytes, Callable[[], bool]], T], image: bytes) -> T:
        self.abandoned.clear()
        self._forget()
        try:
            with _room_for(DECODING_BYTES):
                return read(image, self.abandoned.is_set)
        except MemoryError:
            cause = f"decoding it takes over {DECODING_BYTES >> 20} MiB of memory"
            raise RequestError(cause, code="limit_exceeded") from None

    def _lay_out(self, pixels: object, size: tuple[int, int]) -> list[int | Tile]:
        try:
            layout = checked(library().sm_projector_lay_out(self._projector, pixels, *size))
        except NativeError as error:
            raise RequestError(str(error), code="invalid_image") from None
        return msgspec.json.decode(text(layout), type=list[int | Tile])

    def _forget(self) -> None:
        library().sm_projector_forget(self._projector)


@contextmanager
def _room_for(size: int) -> Iterator[None]:
    """Linux holds a decoder to it, whatever a file's metadata asks for."""
    usual, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    room = psutil.Process().memory_info().vms + size
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (usual if 0 <= usual < room else room, ceiling))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (usual, ceiling))
