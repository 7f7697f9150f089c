"""A projector in this process. It blocks, and llama.cpp may abort it: see `child.py`."""

import os

import msgspec
from msgspec import Struct

from stagemesh import Model, ProjectorNeeds, RequestError, Tile
from stagemesh_llama.binding import NativeError, checked, ffi, library, text
from stagemesh_llama.survey import header_file


class Unusable(Struct, frozen=True):
    cause: str
    code: str


class NativeProjector:
    def __init__(self, model: Model, path: str, gpu: str, threads: int) -> None:
        with header_file(model) as header:
            files = os.fsencode(path), os.fsencode(header)
            opened = checked(library().sm_projector_open(*files, gpu.encode(), threads))
        self._projector = ffi.gc(opened, library().sm_projector_close)

    def needs(self) -> ProjectorNeeds:
        found = checked(library().sm_projector_needs(self._projector))
        return msgspec.json.decode(text(found), type=ProjectorNeeds)

    def lay_out(self, image: bytes) -> list[int | Tile] | Unusable:
        """It keeps the image for `encode`."""
        from stagemesh_llama.pixels import decode  # the node itself never loads Pillow

        lay_out = library().sm_projector_lay_out
        try:
            pixels = decode(image)
            layout = checked(lay_out(self._projector, pixels.tobytes(), *pixels.size))
        except NativeError as error:
            return Unusable(str(error), "invalid_image")
        except RequestError as error:
            return Unusable(str(error), error.code)
        return msgspec.json.decode(text(layout), type=list[int | Tile])

    def encode(self, tile: int) -> bytes:
        size = ffi.new("size_t *")
        rows = checked(library().sm_projector_encode(self._projector, tile, size))
        return bytes(ffi.buffer(rows, size[0]))
