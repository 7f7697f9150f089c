"""An image's file as the pixels that a viewer would show. Only a child process imports it."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from io import BytesIO

from PIL import AvifImagePlugin, ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from stagemesh import RequestError
from stagemesh_llama.vision.heif import Heif

KEPT_PIXELS = 4096 * 3072
"""A larger image is scaled down by a whole factor. Projectors go on to make it smaller still."""
MAX_PIXELS = 65_000_000
"""Pillow holds a PNG, GIF or BMP whole, at up to 4 bytes a pixel."""
MAX_WEBP_PIXELS = 16_000_000
"""Its decoder holds four copies, and so does AVIF's."""
MAX_JPEG_PIXELS = 800_000_000
"""Its decoder scales down as it goes, by up to 8 each way."""
MAX_HEIC_PIXELS = 256_000_000
"""It is scaled down tile by tile, so this is a matter of time."""
MAX_HEIC_ROW_PIXELS = 50_000_000
"""In one row of its tiles, which may be all of it."""
MAX_ASPECT = 200
MAX_SCANS = 100
SECONDS = 20.0
"""Of processor time."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")
_STRIP_PIXELS = 1 << 18
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF's orientation. Pillow's own function would turn the image at its full size."""

AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # each has a stack, and the stages need the cores


class _Source(BytesIO):
    """Decoders come back for more every few milliseconds, and so can be stopped here."""

    def __init__(self, data: bytes, abandoned: Callable[[], bool]) -> None:
        super().__init__(data)
        self._abandoned = abandoned
        self._deadline = time.process_time() + SECONDS

    def go_on(self) -> None:
        if self._abandoned():
            raise RequestError("it is no longer wanted")
        if time.process_time() > self._deadline:
            raise _past_limit(f"decoding it takes over {SECONDS:.0f} s of processor time")

    def read(self, size: int | None = -1, /) -> bytes:
        self.go_on()
        return super().read(size)


def measure(data: bytes, abandoned: Callable[[], bool] = lambda: False) -> tuple[int, int]:
    """The size that `decode` gives. It refuses the same files."""
    with _loaded(data, abandoned) as (image, orientation):
        if isinstance(image, Heif):
            image.read_through()
        width, height = _kept_size(image)
    return (height, width) if orientation in (5, 6, 7, 8) else (width, height)


def decode(data: bytes, abandoned: Callable[[], bool] = lambda: False) -> Image.Image:
    """Upright, in RGB, over white and within `KEPT_PIXELS`. Of an animation, the first frame."""
    with _loaded(data, abandoned) as (image, orientation):
        kept, factor = Image.new("RGB", _kept_size(image)), _factor(image)
        rows = factor * max(_STRIP_PIXELS // (factor * image.width), 1)
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            kept.paste(_flat(strip).reduce(factor), (0, top // factor))
    del image  # a WebP's decoder outlives its closing
    return kept.transpose(_TURNS[orientation]) if orientation in _TURNS else kept


@contextmanager
def _loaded(
    data: bytes, abandoned: Callable[[], bool]
) -> Iterator[tuple[Image.Image | Heif, object]]:
    source = _Source(data, abandoned)
    brands = data[8 : min(int.from_bytes(data[:4]), 256)] if data[4:8] == b"ftyp" else b""
    try:
        if b"heic" in brands or b"heix" in brands:
            with closing(Heif(data, source.go_on)) as tiled:
                _check_size(tiled, MAX_HEIC_PIXELS)
                if tiled.held > MAX_HEIC_ROW_PIXELS:
                    most = f"{MAX_HEIC_ROW_PIXELS:,} pixels for a HEIC file that has no small tiles"
                    raise _past_limit(f"it is {tiled.width} by {tiled.height}: the limit is {most}")
                yield tiled, tiled.orientation
        else:
            with _whole(data, source, bool(brands)) as image:
                yield image, image.getexif().get(ExifTags.Base.Orientation)
    except UnidentifiedImageError:
        cause = "it is not a PNG, JPEG, HEIC, WebP, AVIF, GIF or BMP file"
        raise RequestError(cause, code="invalid_image") from None
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise RequestError(f"it is damaged ({error})", code="invalid_image") from None


@contextmanager
def _whole(data: bytes, source: _Source, avif: bool) -> Iterator[Image.Image]:
    most = MAX_PIXELS
    if data.startswith(b"\xff\xd8"):
        most = MAX_JPEG_PIXELS
    elif avif or data.startswith(b"RIFF"):
        most = MAX_WEBP_PIXELS
    Image.MAX_IMAGE_PIXELS = most  # some decoders allocate as they open, and ask only this
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of large images, and of odd EXIF
            closing(Image.open(source, formats=_FORMATS)) as image,
        ):
            _check_size(image, most)
            if isinstance(image, JpegImageFile):
                _draft(image, data, source.tell())
            assert isinstance(image, ImageFile.ImageFile)
            image.decodermaxblock = 4096
            image.load()
            yield image
    except Image.DecompressionBombError:
        raise _past_limit(f"it is too large: the limit is {most:,} pixels for its format") from None


def _check_size(image: Image.Image | Heif, most: int, kind: str = "its format") -> None:
    width, height = image.width, image.height
    if width * height > most:
        raise _past_limit(f"it is {width} by {height}, and the limit is {most:,} pixels for {kind}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise _past_limit(
            f"it is {width} by {height}, and one side may be {MAX_ASPECT} times the other at most"
        )


def _draft(image: JpegImageFile, data: bytes, start: int) -> None:
    """Has the decoder scale it down. `start` is where the header of its first scan ends."""
    scale = next((s for s in (1, 2, 4) if image.width * image.height <= KEPT_PIXELS * s * s), 8)
    channels = len(image.layer)
    all_at_once = data.startswith(b"\xff\xda\0%c" % (6 + 2 * channels), start - 8 - 2 * channels)
    if image.info.get("progressive") or not all_at_once:
        if data.count(b"\xff\xda", start, data.find(b"\xff\xd9", start)) >= MAX_SCANS:
            raise _past_limit(f"it is a JPEG of over {MAX_SCANS} scans")
        # Until the last scan, the decoder keeps two bytes for each sample, at the full size.
        across, down = zip(*(layer[1:3] for layer in image.layer), strict=True)
        samples = sum(a * d for a, d in zip(across, down, strict=True)) / (max(across) * max(down))
        millions = int(4 * MAX_PIXELS / (2 * samples + 4 / max(scale, 2) ** 2) / 1e6)
        _check_size(image, millions * 1_000_000, "a progressive JPEG of its kind")
    image.draft(None, (image.width // scale, image.height // scale))


def _factor(image: Image.Image | Heif) -> int:
    return math.ceil(math.sqrt(image.width * image.height / KEPT_PIXELS))


def _kept_size(image: Image.Image | Heif) -> tuple[int, int]:
    factor = _factor(image)
    return math.ceil(image.width / factor), math.ceil(image.height / factor)


def _flat(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
        shades = bytearray(b"".join(bytes([shade]) * 256 for shade in range(256)))
        if (clear := image.info.pop("transparency", None)) is not None:
            shades[clear] = 255
        image = image.convert("I").point(shades, "L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _past_limit(cause: str) -> RequestError:
    return RequestError(cause, code="limit_exceeded")
