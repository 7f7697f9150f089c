"""An image's file as the pixels that a viewer would show. Only a child process imports it."""

import warnings
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stagemesh import RequestError

MAX_PIXELS = 64_000_000
MAX_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_MANY = f"the limit is {MAX_PIXELS:,} pixels"


def decode(data: bytes) -> Image.Image:
    """Upright, in RGB, and over white. Of an animation, the first frame."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of large images, and of odd EXIF
            image = Image.open(BytesIO(data), formats=_FORMATS)
            _check_size(*image.size)
            return _flat(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        cause = "it is not a PNG, JPEG, WebP or GIF file"
    except Image.DecompressionBombError:
        raise RequestError(f"it is too large: {_TOO_MANY}", code="limit_exceeded") from None
    except RequestError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        cause = f"it is damaged ({error})"
    raise RequestError(cause, code="invalid_image")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(f"it is {width} by {height}, and {_TOO_MANY}", code="limit_exceeded")
    if max(width, height) > MAX_ASPECT * min(width, height):
        cause = (
            f"it is {width} by {height}, and one side may be {MAX_ASPECT} times the other at most"
        )
        raise RequestError(cause, code="limit_exceeded")


def _flat(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
        grey = np.asarray(image)
        clear = grey == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
