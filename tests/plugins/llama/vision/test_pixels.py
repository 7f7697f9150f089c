"""Images as phones and screenshot tools save them."""

import io
import struct
import zlib

import numpy as np
import pi_heif
import pytest
from PIL import Image

from harness import photos
from harness.tiny_projectors import file_of, noise
from stagemesh import RequestError
from stagemesh_llama.vision import heif, pixels
from stagemesh_llama.vision.pixels import decode, measure

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def sides(file):
    image = decode(file)
    assert (image.mode, image.size) == ("RGB", (64, 32))
    assert measure(file) == image.size
    return [*image.getpixel((8, 16)), *image.getpixel((56, 16))]


def png(width, height, depth=8, colour=2, rows=b""):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    parts = header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def claiming(width, height, **options):
    """A small JPEG whose header gives this size."""
    file = file_of(Image.new("RGB", (64, 32)), "JPEG", **options)
    return file.replace(struct.pack(">BHH", 8, 32, 64), struct.pack(">BHH", 8, height, width), 1)


def by_channel(file):
    """A JPEG whose first scan has one channel of its three."""
    start = file.index(b"\xff\xda")
    return file[:start] + b"\xff\xda\0\x08\x01\x01\0\0\x3f\0" + file[start + 14 :]


def with_scans(count):
    file = claiming(64, 32, progressive=True)[:-2]
    return file + file[file.rindex(b"\xff\xda") :] * count + b"\xff\xd9"


def wide_webp(side):
    file = file_of(Image.new("RGB", (8, 8)), "WEBP", lossless=True)
    return file[:21] + struct.pack("<I", (side - 1) << 14 | side - 1) + file[25:]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGBA", "PNG"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGB", "JPEG"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("P", "BMP"),
    ],
)
def test_a_large_image_is_scaled_down_by_a_whole_factor(monkeypatch, mode, kind):
    monkeypatch.setattr(pixels, "KEPT_PIXELS", 64 * 32)
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 3000)
    large = halves("RGB", RED, BLUE).resize((256, 127), Image.Resampling.NEAREST).convert(mode)
    assert sides(file_of(large, kind)) == pytest.approx([*RED, *BLUE], abs=4)


def test_a_jpeg_of_640_million_pixels_is_scaled_down_as_it_is_decoded():
    assert measure(claiming(25_296, 25_296)) == (3162, 3162)


@pytest.mark.parametrize(
    "transforms",
    [
        *([photos.turned(quarters)] for quarters in range(4)),
        *([photos.turned(q), photos.mirrored(way)] for q in (0, 1) for way in (0, 1)),
        [photos.cropped(500, 400, 60, 80), photos.turned(3)],
        [photos.turned(1), photos.mirrored(0), photos.cropped(500, 400, 30, -70)],
    ],
)
def test_a_heic_grid_is_cropped_turned_and_scaled_as_if_it_were_read_whole(monkeypatch, transforms):
    file = photos.heic(700, 600, *transforms)
    whole = pi_heif.open_heif(io.BytesIO(file)).to_pillow()
    assert len(whole.getcolors()) > 1
    monkeypatch.setattr(pixels, "KEPT_PIXELS", whole.width * whole.height // 25)
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 20_000)
    kept = decode(file)
    assert kept.size == measure(file) == (whole.width // 5, whole.height // 5)
    assert kept.tobytes() == whole.reduce(5).tobytes()


@pytest.mark.parametrize("side", [500, photos.TILE], ids=["in a grid", "alone"])
def test_a_heic_file_of_one_tile_is_cropped_and_turned(side):
    file = photos.heic(side, side, photos.cropped(480, 496, 0, 0), photos.turned(1))
    assert measure(file) == (image := decode(file)).size == (496, 480)
    assert image.getpixel((495, 479)) == pytest.approx(RED, abs=4)


def test_a_heic_file_is_held_a_row_of_tiles_at_a_time(monkeypatch):
    asked = []
    tiled = heif.Heif(photos.heic(1100, 1100), lambda: asked.append(len(tiled._tiles)))
    for top in range(0, 1100, 100):
        tiled.crop((0, top, 1100, top + 100))
    tiled.close()
    assert asked == [0, 1, 2] * 3
    monkeypatch.setattr(pixels, "MAX_HEIC_ROW_PIXELS", 2 * photos.TILE**2)
    with pytest.raises(RequestError, match="has no small tiles"):
        measure(photos.heic(1100, 100))


@pytest.mark.parametrize("file", [noise(), photos.heic(64, 32)], ids=["PNG", "HEIC"])
def test_decoding_has_a_limit_on_time(monkeypatch, file):
    monkeypatch.setattr(pixels, "SECONDS", -1)
    with pytest.raises(RequestError, match="of processor time"):
        measure(file)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF"])
def test_a_photo_is_turned_upright(kind):
    (exif := Image.Exif())[0x0112] = 6
    lying = halves("RGB", RED, BLUE).transpose(Image.Transpose.ROTATE_90)
    assert sides(file_of(lying, kind, exif=exif)) == pytest.approx([*RED, *BLUE], abs=4)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "AVIF"])
def test_what_is_transparent_is_white(kind):
    file = file_of(halves("RGBA", (*RED, 255), (0, 0, 0, 0)), kind)
    assert sides(file) == pytest.approx([*RED, *WHITE], abs=4)


@pytest.mark.parametrize(
    ("file", "left", "right"),
    [
        (file_of(halves("L", 10, 200), "JPEG"), [10] * 3, [200] * 3),
        (file_of(halves("1", 0, 1)), [0] * 3, WHITE),
        (file_of(halves("LA", (10, 255), (0, 128))), [10] * 3, [127] * 3),
        (file_of(halves("I;16", 0x0A00, 0xC800)), [10] * 3, [200] * 3),
        (file_of(halves("I;16", 0x0A00, 7), transparency=7), [10] * 3, WHITE),
        (file_of(halves("CMYK", (0, 255, 255, 0), (255, 255, 0, 0)), "JPEG"), RED, BLUE),
        (
            png(64, 32, 16, 2, (b"\0" + np.full(64 * 3, 0xC800, ">u2").tobytes()) * 32),
            [200] * 3,
            [200] * 3,
        ),
    ],
    ids=["grey", "one bit", "grey and alpha", "16 bits", "16 bits, clear", "CMYK", "48 bits"],
)
def test_every_depth_keeps_its_shades(file, left, right):
    assert sides(file) == pytest.approx([*left, *right], abs=2)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_of_several_frames_the_first_counts(kind):
    later = [halves("RGB", BLUE, RED)]
    file = file_of(halves("RGB", RED, BLUE), kind, save_all=True, append_images=later)
    assert sides(file) == pytest.approx([*RED, *BLUE], abs=4)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"<svg/>", "not a PNG, JPEG, HEIC, WebP, AVIF, GIF or BMP"),
        (file_of(halves("RGB", RED, BLUE), "TIFF"), "not a PNG"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "not a PNG"),
        (photos.heic(700, 600)[:-80], "damaged"),
        (photos.heic(700, 600).replace(b"\0\0\0\xe5\x28", b"\0\0\0\xe5\x4e"), "damaged"),
        (photos.heic(700, 600).replace(b"\1\1\2\xbc", b"\1\1\7\xbc"), "damaged"),
        (photos.heic(16_384, 15_800), "the limit is 256,000,000 pixels"),
        (file_of(halves("RGB", RED, BLUE), "BMP")[:-40], "damaged"),
        (noise()[:-80], "damaged"),
        (file_of(halves("RGB", RED, BLUE), "JPEG")[:-40], "damaged"),
        (png(10_000, 10_000), "10000 by 10000, and the limit is 65,000,000 pixels"),
        (png(100_000, 100_000), "the limit is 65,000,000 pixels"),
        (png(1, 201), "200 times the other"),
        (wide_webp(4001), "4001 by 4001, and the limit is 16,000,000 pixels"),
        (claiming(30_000, 30_000), "the limit is 800,000,000 pixels"),
        (claiming(9000, 9000, progressive=True), "pixels for a progressive JPEG"),
        (claiming(7000, 7000, progressive=True, subsampling=0), "pixels for a progressive JPEG"),
        (by_channel(claiming(9000, 9000)), "pixels for a progressive JPEG"),
        (with_scans(100), "over 100 scans"),
    ],
    ids=lambda each: each if isinstance(each, str) else "file",
)
@pytest.mark.parametrize("read", [measure, decode])
def test_a_bad_file_is_refused_with_its_cause(file, cause, read):
    with pytest.raises(RequestError, match=cause):
        read(file)
