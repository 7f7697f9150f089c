"""Photos of any size, as phones save them. HEIC is put together here, with no encoder."""

import math
import struct

import numpy as np
from PIL import Image

from harness.tiny_projectors import file_of

TILE = 512
RED, BLUE = (255, 0, 0), (0, 0, 255)

# What x265 makes of one tile in each of those colours.
_SETTINGS = bytes.fromhex(
    "0103700000009000000000005af000fcfdf8f800000f03600001001840010c01ffff037000000300900000030000"
    "03005aba0240610001002b42010103700000030090000003000003005aa004020080596ea4929ae6e021a0c08000"
    "000c80000003008462000100074401c172b06240"
)
_SLICE = (
    "000000e52801af04f106c1d697595520413269dbff{}93d1c60cec60ce4e29d08a10ea9400000030000030000030"
    "000030000030004a4006552f54a000003000003000003000003000003000003000003000005bc000003000003000"
    "0030000030000030000030000030000030001b700000300000300000300000300000300000300000300016700000"
    "3000003000003000003000003000003000003031a000003000003000003000003000003000003000079c00000030"
    "000030000030000030000030000030004ec000003000003000003000003000003000003001450"
)
_TILES = [
    bytes.fromhex(_SLICE.format(colour))
    for colour in ("c987fffffcaf5dd97f93134", "e3c8ffe47fb2331fffda52a")
]


def _box(kind, *parts, version=None):
    body = (b"" if version is None else bytes([version, 0, 0, 0])) + b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), kind) + body


def turned(quarters):
    """Anticlockwise."""
    return _box(b"irot", bytes([quarters]))


def mirrored(left_to_right):
    return _box(b"imir", bytes([left_to_right]))


def cropped(width, height, across, down):
    """To this size, with its centre moved by so much."""
    return _box(b"clap", struct.pack(">8i", width, 1, height, 1, across, 1, down, 1))


def heic(width, height, *transforms):
    """A grid whose first tile is red, and whose others are blue. One whole tile gets no grid."""
    columns, rows = math.ceil(width / TILE), math.ceil(height / TILE)
    sizes = (struct.pack(">II", *size) for size in ((TILE, TILE), (width, height)))
    properties = _box(b"hvcC", _SETTINGS), *(_box(b"ispe", size, version=0) for size in sizes)
    # Each item's type, data and properties. The first is the primary image.
    items = [(b"hvc1", _TILES[n > 0], [0x81, 2]) for n in range(columns * rows)]
    links = b""
    if (width, height) != (TILE, TILE):
        tiles = struct.pack(f">{2 + len(items)}H", 1, len(items), *range(2, 2 + len(items)))
        links = _box(b"iref", _box(b"dimg", tiles), version=0)
        grid = struct.pack(">4BHH", 0, 0, rows - 1, columns - 1, width, height)
        items.insert(0, (b"grid", grid, [3]))
    items[0][2].extend(range(0x84, 0x84 + len(transforms)))
    count, entries, places, uses, data = struct.pack(">H", len(items)), [], [], [], b""
    for number, (kind, own, used) in enumerate(items, 1):
        entries.append(_box(b"infe", struct.pack(">HH4sx", number, 0, kind), version=2))
        places.append(struct.pack(">4HII", number, 1, 0, 1, len(data), len(own)))
        uses.append(struct.pack(">HB", number, len(used)) + bytes(used))
        data += own
    return _box(b"ftyp", b"heic\0\0\0\0mif1heic") + _box(
        b"meta",
        _box(b"hdlr", bytes(4), b"pict", bytes(13), version=0),
        _box(b"pitm", b"\0\1", version=0),
        _box(b"iinf", count, *entries, version=0),
        links,
        _box(
            b"iprp",
            _box(b"ipco", *properties, *transforms),
            _box(b"ipma", b"\0\0", count, *uses, version=0),
        ),
        _box(b"iloc", b"\x44\0", count, *places, version=1),
        _box(b"idat", data),
        version=0,
    )


def jpeg(width, height, size):
    """With that many bytes, of which those after its end are random. No cache has seen it."""
    file = file_of(Image.new("L", (width, height), 128), "JPEG")
    return file + np.random.default_rng().bytes(size - len(file))
