"""Photos may be many times the size of the longest text, at any node."""

import base64
import json
import random
import tracemalloc
from urllib.parse import quote

import pytest

from stagemesh import Exchange, Image, RequestError
from stagemesh.runtime.answering import images, shape

pytestmark = pytest.mark.anyio

FILE = random.Random(0).randbytes(600_000)
DIGITS = base64.b64encode(FILE).decode()


@pytest.mark.parametrize(
    ("string", "is_file"),
    [
        (f"data:image/jpeg;base64,{DIGITS}", True),
        (DIGITS.replace("/", "\\/").replace("+", "\\u002B"), True),
        (json.dumps(base64.encodebytes(FILE).decode())[1:-1], True),
        ('","'.join([DIGITS[:8000]] * 100), True),
        ("word " * 160_000, False),
        (f"{DIGITS}🙂", False),
        (f"\\ud83d{DIGITS}", False),
    ],
    ids=["URL", "escaped", "in lines", "many", "words", "an emoji", "an escaped one"],
)
async def test_only_what_may_be_a_file_is_spared_the_limit_on_text(string, is_file):
    await (counted := shape.Shape()).read(body := f'["🙂", "{string}"]'.encode(), "It")
    assert counted.encoded / len(body) == pytest.approx(int(is_file), abs=0.001)


def test_an_emoji_does_not_multiply_the_memory_of_the_photos_beside_it():
    body = f'\ufeff["🙂", "{DIGITS}"]'.encode()
    tracemalloc.start()
    try:
        parsed = Exchange({"state": {"caller": "", "request_id": ""}}, body, None).parse(list[str])
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(body)
    finally:
        tracemalloc.stop()
    assert parsed == ["🙂", DIGITS]


@pytest.mark.parametrize("spaces", range(4))
async def test_a_file_is_whole_wherever_its_pieces_end(spaces):
    escaped = "".join(f"%{ord(digit):x}" for digit in DIGITS[:90_000]) + quote(DIGITS[90_000:])
    for start, digits in (("", DIGITS), ("data:;base64,", escaped)):
        assert (await images.picture(Image(start + " " * spaces + digits, "it"), "")).data == FILE
    with pytest.raises(RequestError, match="not valid base64"):
        await images.picture(Image(f"data:;base64,{DIGITS}%", "it"), "")


async def test_a_file_has_a_limit(monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", len(FILE) - 1)
    with pytest.raises(RequestError, match="has 600,000 bytes, and the limit is"):
        await images.picture(Image(DIGITS, "it"), "")
