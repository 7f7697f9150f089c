"""Content and schemas, which chat completions and responses write in nearly the same way."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from stagemesh import Image, Message, RequestError
from stagemesh_openai.errors import unsupported


class _Url(Struct):
    url: str | None = None


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: _Url | str | None = None


Content = str | list[Part | str] | None

_IMAGE_PARTS = {"image_url", "input_image"}
_TEXT_PARTS = {"text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"}


Verbosity = Literal["low", "medium", "high"] | None

_LENGTHS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def count_parts(*values: object) -> int:
    return sum(len(value) for value in values if isinstance(value, list))


def parts_of(
    content: Content, param: str, *, asked: bool = False, images: bool = True
) -> list[str | Image]:
    """A part that no model reads is refused in the message that is `asked`, and noted elsewhere.

    Its sender can still take that message back, but not what is already history.
    """
    if not isinstance(content, list):
        return [content or ""]
    parts: list[str | Image] = []
    for index, part in enumerate(content):
        place = f"{param}[{index}]"
        if isinstance(part, str):
            parts.append(part)
        elif images and part.type in _IMAGE_PARTS:
            url = part.image_url
            parts.append(Image((url.url if isinstance(url, _Url) else url) or "", place))
        elif part.type not in _TEXT_PARTS:
            if asked:
                read = "text and images are" if images else "text is"
                raise unsupported(place, f"it is {part.type}, and only {read} read")
            parts.append(left_out(part.type))
        elif (text := part.refusal if part.type == "refusal" else part.text) is not None:
            parts.append(text)
        else:
            raise RequestError(f"{place} has no text.", param=place)
    return parts


def text_of(content: Content, param: str, *, asked: bool = False, between: str = "\n") -> str:
    return between.join(map(str, parts_of(content, param, asked=asked, images=False)))


def left_out(kind: str) -> str:
    """What the model reads in place of something that it cannot."""
    noun = kind.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    return f"[The {noun} here was left out: this model reads only text.]"


def asked_at(roles: Sequence[str | None]) -> int | None:
    """The place of the newest user message, unless an answer to it is already history."""
    for index in reversed(range(len(roles))):
        if roles[index] == "user":
            return index
        if roles[index] == "assistant" and index + 1 < len(roles):
            break
    return None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None
    description: str | None = None


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


def schema_of(given: Format | None, param: str) -> dict[str, Any] | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return given.schema or {"type": "object"}
    schema = (given.json_schema or given).schema
    if schema is None:
        raise RequestError(f"{param} has the type json_schema, but no schema.", param=param)
    return schema


def with_style(
    messages: Sequence[Message], form: Format | None, verbosity: Verbosity
) -> tuple[Message, ...]:
    """Templates have no place for these fields, so they follow the opening instructions."""
    purpose = (form.json_schema or form).description if form else None
    hints = _LENGTHS.get(verbosity or ""), purpose and f"The answer's format: {purpose}"
    if not (messages and (text := "\n".join(filter(None, hints)))):
        return tuple(messages)
    count = next((n for n, each in enumerate(messages) if each.role != "system"), len(messages))
    return (*messages[:count], Message("system", text), *messages[count:])


def is_strict(given: Format | None) -> bool:
    return given is None or bool((given.json_schema or given).strict)
