"""Reads the pieces of a SentencePiece `tokenizer.model`, which is a protocol buffer."""

import io
import struct
from pathlib import Path

from gguf import TokenType
from msgspec import Struct

from stagemesh import UsageError
from stagemesh_llama.fetch.files import diagnose

# Field numbers and values of SentencePiece's ModelProto.
_PIECES, _TRAINER, _MODEL_TYPE, _BPE = 1, 2, 3, 2
_TEXT, _SCORE, _TYPE = 1, 2, 3


class Piece(Struct, frozen=True):
    text: str
    score: float = 0.0
    type: TokenType = TokenType.NORMAL


def read_pieces(path: Path) -> list[Piece]:
    content = path.read_bytes()
    try:
        model = _fields(content)
        pieces = [_piece(_fields(piece)) for piece in model[_PIECES]]
        kind = _fields(model[_TRAINER][0]).get(_MODEL_TYPE)
    except (ValueError, LookupError, struct.error) as error:
        cause = diagnose(content[:512]) or "it is damaged or cut short. Download it again."
        raise UsageError(f"{path} is not a SentencePiece model: {cause}") from error
    if kind != [bytes([_BPE])]:
        raise UsageError(f"{path} is not of SentencePiece's BPE kind, which Llama models need.")
    return pieces


def _piece(fields: dict[int, list[bytes]]) -> Piece:
    (score,) = struct.unpack("<f", fields.get(_SCORE, [bytes(4)])[0])
    return Piece(fields[_TEXT][0].decode(), score, TokenType(fields.get(_TYPE, [b"\1"])[0][0]))


def _fields(message: bytes) -> dict[int, list[bytes]]:
    """Each field's values. Of an integer only the low byte is kept: those we read are enums."""
    stream = io.BytesIO(message)
    fields: dict[int, list[bytes]] = {}
    while stream.tell() < len(message):
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type == 0:
            value = bytes([_varint(stream) & 0xFF])
        else:
            size = _varint(stream) if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            if size > len(message) - stream.tell():
                raise ValueError("a field runs past the end")
            value = stream.read(size)
        fields.setdefault(number, []).append(value)
    return fields


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("an integer is too long")
