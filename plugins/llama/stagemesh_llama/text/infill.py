"""A prompt that asks for the middle of a file, token for token as llama.cpp's server writes it."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from stagemesh import Infill, RequestError


class Marks(Struct, frozen=True):
    """Token ids, or -1 for those that a vocabulary lacks."""

    start: int
    repository: int
    file: int
    prefix: int
    suffix: int
    middle: int

    @property
    def suffice(self) -> bool:
        return min(self.prefix, self.suffix, self.middle) >= 0


def infill_tokens(
    marks: Marks, encode: Callable[[str], Sequence[int]], prefix: str, infill: Infill
) -> list[int]:
    if not marks.suffice:
        raise RequestError(
            "This model has no fill-in-the-middle tokens, so it cannot be given a suffix. "
            "Serve a model that was trained for that, such as Qwen2.5-Coder.",
            code="unsupported_parameter",
            param="suffix",
        )

    def heading(name: str) -> list[int]:
        return [marks.file, *encode(f"{name}\n")]

    tokens = [marks.repository, *encode("myproject\n")] if marks.repository >= 0 else []
    for name, text in infill.files:
        tokens += heading(name) if marks.file >= 0 else encode("\n\n--- snippet ---\n\n")
        tokens += encode(text)
    if marks.file >= 0:
        tokens += heading("filename")
    if marks.start >= 0:
        tokens.append(marks.start)
    tokens += [marks.prefix, *encode(prefix), *encode(infill.line)]
    return [*tokens, marks.suffix, *encode(infill.suffix), marks.middle]
