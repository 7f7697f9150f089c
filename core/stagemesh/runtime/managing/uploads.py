"""Files that the operator sends over the API, for a preset to start from."""

import hashlib
import re
from collections.abc import AsyncIterable
from typing import BinaryIO

from stagemesh.errors import UsageError
from stagemesh.runtime import disk
from stagemesh.runtime.weights.store import ModelStore

WRITE_BYTES = 4 << 20


def find(store: ModelStore, sha256: str) -> str | None:
    """The REF of the file that has this hash. A blob of Ollama's is named for it. It blocks."""
    if path := store.find(_key(sha256)):
        return str(path)
    named = (each for each in store.records if each.ref.endswith(f"/sha256-{sha256}"))
    return next((each.ref for each in named if each.present and not each.changed()), None)


async def receive(store: ModelStore, sha256: str, data: AsyncIterable[bytes]) -> None:
    digest, held = hashlib.sha256(), bytearray()

    def write(file: BinaryIO) -> None:
        digest.update(held)
        file.write(held)
        held.clear()

    async with disk.within(store.make(_key(sha256))) as path:
        async with disk.within(await disk.run(path.open, "wb")) as file:
            async for chunk in data:
                held += chunk
                if len(held) >= WRITE_BYTES:
                    await disk.run(write, file)
            await disk.run(write, file)
        if digest.hexdigest() != sha256:
            raise UsageError(f"The file's SHA-256 is {digest.hexdigest()}, not {sha256}.")


def _key(sha256: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise UsageError(f"{sha256[:80]!r} is not a SHA-256, which has 64 hex digits.")
    return f"upload {sha256}.gguf"
