"""A conversation's images: into its prompt as tiles or, for a model that cannot see, as a note."""

import binascii
import hashlib
import re
from collections.abc import Iterable, Sequence
from io import BytesIO
from urllib.parse import unquote

from anyio import to_thread
from msgspec.structs import replace

from stagemesh.decoding.tiles import Picture, Placed
from stagemesh.errors import RequestError
from stagemesh.requests import Chat, Image, Message
from stagemesh.runtime.answering.limits import MAX_IMAGE_BYTES
from stagemesh.runtime.serving.projecting import Layout
from stagemesh.turns import take_turn
from stagemesh.windows import Tile

_LEFT_OUT = "[The image here was left out: this model reads only text.]"
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)
_PIECE = re.compile(r".{1,262144}(?<!%)(?<!%.)|.", re.DOTALL)
"""It does not end within a URL's escape."""
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def without_images(chat: Chat, model: str) -> Chat:
    """The sender of the newest message can still take it back, but not what is already history."""
    for index, message in reversed(list(enumerate(chat.messages))):
        if message.role == "user" and message.images:
            param = message.images[0].param
            raise RequestError(
                f"{param} is not supported: it is an image, and {model} reads only text. "
                "A model that can see needs its projector: see --mmproj.",
                code="unsupported_parameter",
                param=param,
            )
        answered = message.role == "assistant" and index + 1 < len(chat.messages)
        if answered or message.role == "user":
            break
    return replace(chat, messages=tuple(map(_noted, chat.messages)))


def _noted(message: Message) -> Message:
    return message.holding([_LEFT_OUT if isinstance(p, Image) else p for p in message.parts])


def spread(
    tokens: Sequence[int], images: Sequence[tuple[Picture, Layout]], stand_in: int
) -> tuple[list[int], list[Placed]]:
    """`Prompt.tokens` with each image's tokens and tiles in its place."""
    whole: list[int] = []
    placed: list[Placed] = []
    for token in tokens:
        if token >= 0:
            whole.append(token)
            continue
        (picture, layout), first = images[-1 - token], len(placed)
        for part in layout:
            if isinstance(part, Tile):
                placed.append(Placed(len(whole), part, picture, len(placed) - first))
            whole += [stand_in] * part.rows if isinstance(part, Tile) else [part]
    shown = {each.picture.param for each in placed if each.end < len(whole)}
    for param in (picture.param for picture, _ in images if picture.param not in shown):
        message = f"The model's chat template has no place for the image at {param}."
        raise RequestError(message, param=param)
    if placed[-1].end == len(whole):
        raise RequestError("The prompt ends in an image. Add text after it.", param="messages")
    return whole, placed


async def _from_base64(pieces: Iterable[str]) -> bytes:
    """In turns. On a thread it would hold the GIL, for which the loop waits after each syscall."""
    data, digits = BytesIO(), b""
    for piece in pieces:
        await take_turn()
        digits += piece.encode("ascii").translate(_URL_SAFE, b" \t\r\n=")
        whole = len(digits) - len(digits) % 4
        data.write(binascii.a2b_base64(digits[:whole], strict_mode=True))
        digits = digits[whole:]
    data.write(binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True))
    return data.getvalue()


async def picture(image: Image, caller: str) -> Picture:
    def refusal(why: str, code: str = "invalid_image") -> RequestError:
        return RequestError(f"The image at {image.param} {why}.", code=code, param=image.param)

    text, start = image.source, 0
    if scheme := _SCHEME.match(text):
        if scheme[1].lower() != "data":
            raise refusal("is a link, and this server fetches none. Send its bytes in base64")
        start = text.find(",") + 1 or len(text)
    try:
        pieces = (piece[0] for piece in _PIECE.finditer(text, start))
        data = await _from_base64(map(unquote, pieces) if scheme else pieces)
    except ValueError:
        raise refusal("is not valid base64") from None
    if not data:
        raise refusal("has no data. Send its bytes in base64")
    if len(data) > MAX_IMAGE_BYTES:
        why = f"has {len(data):,} bytes, and the limit is {MAX_IMAGE_BYTES >> 20} MiB"
        raise refusal(why, "limit_exceeded")
    hashed = await to_thread.run_sync(hashlib.sha256, data)
    return Picture(hashlib.sha256(hashed.digest() + caller.encode()).digest(), data, image.param)
