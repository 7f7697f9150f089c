"""A HEIC file, read a row of tiles at a time, as phones save their photos in a grid.

pi-heif brings libheif, but its own interface decodes only whole images.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

from cffi import FFI
from PIL import Image

from stagemesh import RequestError
from stagemesh_llama.binding import text

_DECLARATIONS = """
typedef struct { int code, subcode; const char * message; } error;
typedef struct {
    int version;
    uint32_t columns, rows, tile_width, tile_height, width, height, top, left;
    uint8_t dimensions;
    uint32_t sizes[8];
} tiling;
typedef struct { uint8_t version, untransformed; void * progress[4]; uint8_t eight_bits; } options;
void * heif_context_alloc(void);
void heif_context_free(void *);
error heif_context_read_from_memory_without_copy(void *, const void *, size_t, const void *);
error heif_context_get_primary_image_handle(void *, void **);
void heif_image_handle_release(void *);
uint32_t heif_image_handle_get_item_id(void *);
int heif_image_handle_get_width(void *);
int heif_image_handle_get_height(void *);
int heif_image_handle_get_ispe_width(void *);
int heif_image_handle_get_ispe_height(void *);
int heif_image_handle_has_alpha_channel(void *);
error heif_image_handle_get_image_tiling(void *, int, tiling *);
error heif_image_handle_decode_image_tile(void *, void **, int, int, options *, uint32_t, uint32_t);
error heif_decode_image(void *, void **, int, int, options *);
options * heif_decoding_options_alloc(void);
void heif_decoding_options_free(options *);
int heif_image_get_width(void *, int);
int heif_image_get_height(void *, int);
const uint8_t * heif_image_get_plane_readonly(void *, int, int *);
void heif_image_release(void *);
int heif_item_get_transformation_properties(void *, uint32_t, uint32_t *, int);
uint32_t heif_item_get_property_type(void *, uint32_t, uint32_t);
int heif_item_get_property_transform_mirror(void *, uint32_t, uint32_t);
int heif_item_get_property_transform_rotation_ccw(void *, uint32_t, uint32_t);
void heif_item_get_property_transform_crop_borders(
    void *, uint32_t, uint32_t, int, int, int *, int *, int *, int *);
"""
_RGB, _INTERLEAVED = 1, 10
_OUT_OF_MEMORY, _IMPLAUSIBLE = 6, 1000
_CHROMAS = {"RGB": 10, "RGBA": 11}
_MOST_TRANSFORMS = 16
_ORIENTATIONS = (0, 1), (2, 1), (2, 3), (0, 3), (1, 0), (3, 0), (3, 2), (1, 2)
"""EXIF's from 1, as the stored sides that are shown at the left (0) and on top (1)."""

_ffi: Any = FFI()


@cache
def _library() -> Any:
    if not ((spec := find_spec("_pi_heif")) and spec.origin):
        cause = "it is HEIC, which needs pi-heif, and so Python 3.14 or older. Send it as a JPEG"
        raise RequestError(cause, code="invalid_image")
    _ffi.cdef(_DECLARATIONS)
    return _ffi.dlopen(spec.origin)  # which finds the symbols of the libraries that it links


def _check(error: Any) -> None:
    if error.code == _OUT_OF_MEMORY and error.subcode != _IMPLAUSIBLE:
        raise MemoryError
    if error.code:
        raise ValueError(text(error.message).strip())


class Heif:
    """The primary image, yet to be turned by `orientation`. It calls `go_on` before each tile."""

    def __init__(self, data: bytes, go_on: Callable[[], None]) -> None:
        self._heif = heif = _library()
        self._data, self._go_on = data, go_on
        self._context = _ffi.gc(heif.heif_context_alloc(), heif.heif_context_free)
        read = heif.heif_context_read_from_memory_without_copy
        _check(read(self._context, data, len(data), _ffi.NULL))
        handle = _ffi.new("void **")
        _check(heif.heif_context_get_primary_image_handle(self._context, handle))
        self._handle = _ffi.gc(handle[0], heif.heif_image_handle_release)
        self._mode = "RGBA" if heif.heif_image_handle_has_alpha_channel(self._handle) else "RGB"
        self._options = _ffi.gc(heif.heif_decoding_options_alloc(), heif.heif_decoding_options_free)
        self._options.eight_bits = 1
        self._grid = grid = _ffi.new("tiling *")
        _check(heif.heif_image_handle_get_image_tiling(self._handle, 0, grid))
        across, down = grid.columns * grid.tile_width, grid.rows * grid.tile_height
        if not (0 < grid.width <= across and 0 < grid.height <= down):
            raise ValueError("its tiles do not cover it")
        self.held: int = across * grid.tile_height
        """How many pixels are decoded at once."""
        self._row, self._tiles = -1, list[Any]()
        # libheif 1.23 misplaces the tiles of a grid that it turns, and takes a lone tile's size
        # for the turned one. So it crops and turns only a lone tile, which it decodes as a whole.
        self._options.untransformed = self._tiled = grid.columns * grid.rows > 1
        if not self._tiled:
            stored = heif.heif_image_handle_get_ispe_width, heif.heif_image_handle_get_ispe_height
            self.held = max(self.held, math.prod(side(self._handle) for side in stored))
            grid.width = grid.tile_width = heif.heif_image_handle_get_width(self._handle)
            grid.height = grid.tile_height = heif.heif_image_handle_get_height(self._handle)
        borders, self.orientation = self._transforms() if self._tiled else ([0] * 4, 1)
        self._left, self._top, right, bottom = borders
        self.width: int = grid.width - self._left - right
        self.height: int = grid.height - self._top - bottom
        if min(self.width, self.height) < 1:
            raise ValueError("it is cropped to nothing")

    def _transforms(self) -> tuple[list[int], int]:
        """What is cropped from the left, top, right and bottom as stored, and the orientation."""
        heif, cropped, sides = self._heif, [0] * 4, [0, 1, 2, 3]
        item = self._context, heif.heif_image_handle_get_item_id(self._handle)
        found = _ffi.new("uint32_t[]", _MOST_TRANSFORMS)
        count = heif.heif_item_get_transformation_properties(*item, found, len(found))
        for each in found[0:count]:
            match heif.heif_item_get_property_type(*item, each).to_bytes(4):
                case b"irot":
                    turns = heif.heif_item_get_property_transform_rotation_ccw(*item, each) // 90
                    sides = sides[turns:] + sides[:turns]
                case b"imir":
                    side = 1 - heif.heif_item_get_property_transform_mirror(*item, each)
                    sides[side], sides[side + 2] = sides[side + 2], sides[side]
                case b"clap":
                    stored, borders = (self._grid.width, self._grid.height), _ffi.new("int[4]")
                    size = (stored[s % 2] - sum(cropped[s % 2 :: 2]) for s in sides[:2])
                    places = (borders + index for index in range(4))
                    heif.heif_item_get_property_transform_crop_borders(*item, each, *size, *places)
                    for side, border in zip(sides, borders, strict=True):
                        cropped[side] += max(border, 0)
        return cropped, 1 + _ORIENTATIONS.index((sides[0], sides[1]))

    def read_through(self) -> None:
        for row in self._rows(self._top, self._top + self.height):
            self._decode(row)

    def crop(self, box: tuple[int, int, int, int]) -> Image.Image:
        """Go from the top down, since only the last row of tiles is kept."""
        left, right = box[0] + self._left, box[2] + self._left
        top, bottom = box[1] + self._top, box[3] + self._top
        strip = Image.new(self._mode, (right - left, bottom - top))
        width, height, stride = self._grid.tile_width, self._grid.tile_height, _ffi.new("int *")
        for row in self._rows(top, bottom):
            self._decode(row)
            first, end = max(top - row * height, 0), min(bottom - row * height, height)
            for column, tile in enumerate(self._tiles):
                plane = self._heif.heif_image_get_plane_readonly(tile, _INTERLEAVED, stride)
                lines = _ffi.buffer(plane + first * stride[0], (end - first) * stride[0])
                size = width, end - first
                part = Image.frombytes(self._mode, size, lines, "raw", self._mode, stride[0])
                strip.paste(part, (column * width - left, row * height + first - top))
        return strip

    def close(self) -> None:
        self._forget()
        _ffi.release(self._handle)
        _ffi.release(self._context)

    def _rows(self, top: int, bottom: int) -> range:
        return range(top // self._grid.tile_height, (bottom - 1) // self._grid.tile_height + 1)

    def _forget(self) -> None:
        while self._tiles:
            self._heif.heif_image_release(self._tiles.pop())

    def _decode(self, row: int) -> None:
        if row == self._row:
            return
        self._forget()
        heif, grid, tile = self._heif, self._grid, _ffi.new("void **")
        wanted = self._handle, tile, _RGB, _CHROMAS[self._mode], self._options
        for column in range(grid.columns):
            self._go_on()
            if self._tiled:
                _check(heif.heif_image_handle_decode_image_tile(*wanted, column, row))
            else:
                _check(heif.heif_decode_image(*wanted))
            self._tiles.append(tile[0])
            width = heif.heif_image_get_width(tile[0], _INTERLEAVED)
            height = heif.heif_image_get_height(tile[0], _INTERLEAVED)
            if width < grid.tile_width or height < grid.tile_height:
                raise ValueError("a tile is smaller than the first")
        self._row = row
