"""Files of the pinned llama.cpp, read from the archive that the build fetched."""

import json
import os
import shutil
import tarfile
import tempfile
import zlib
from functools import cache
from pathlib import Path

import pytest

_PARTS = (
    *("ggml/include/", "ggml/src/ggml-backend-impl.h", "ggml/src/ggml-impl.h"),
    "grammars/",
    "models/templates/",
    *(f"models/ggml-vocab-{name}.gguf" for name in ("llama-bpe", "llama-spm", "phi-3")),
    "tools/server/tests/",
    "tools/server/server-schema.cpp",
)


@cache
def source():
    """A folder beside the archive that holds those parts of it."""
    pin = json.loads((Path(__file__).parents[2] / "pins.json").read_bytes())["llama.cpp"]
    downloads = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stagemesh-build")
    unpacked = downloads / f"tested-{pin['sha256'][:12]}-{zlib.crc32(str(_PARTS).encode()):x}"
    if not unpacked.exists():
        archive = Path(os.environ.get("STAGEMESH_LLAMA_ARCHIVE") or downloads / pin["archive"])
        if not archive.exists():
            pytest.skip(f"{archive} is missing. Build here, or set STAGEMESH_LLAMA_ARCHIVE.")
        downloads.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=downloads))
        wanted = tuple(f"{pin['folder']}/{part}" for part in _PARTS)
        with tarfile.open(archive, "r|gz") as members:
            for member in members:
                if member.name.startswith(wanted):
                    members.extract(member, scratch, filter="data")
        try:
            scratch.rename(unpacked)
        except OSError:
            shutil.rmtree(scratch)
            if not unpacked.exists():  # else another of pytest's processes was first
                raise
    return unpacked / pin["folder"]


def template(name):
    return source() / "models" / "templates" / f"{name}.jinja"


def vocabulary(name):
    return source() / "models" / f"ggml-vocab-{name}.gguf"
