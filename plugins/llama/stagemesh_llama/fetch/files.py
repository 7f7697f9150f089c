"""GGUF files by their names (shards and quant tags), and what a bad one most likely is."""

import difflib
import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

from stagemesh import UsageError

PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16")
"""What a repository of several GGUF files means when no quant is named."""
ENCODER_QUANTS = ("F16", "FP16", "BF16", "F32", "FP32", "Q8_0", "Q6_K", "Q5_K_M", *PREFERRED_QUANTS)
"""The same for an encoder: even eight bits change the order of documents."""

MOST_TEXT_BYTES = 1 << 20
"""Of a manifest, or another program's settings."""
PEFT = "adapter_config.json"

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|B?F\d\d|FP\d\d|[A-Z]{2}FP4)[A-Z0-9_]*)$")
ATTACHED = "mtp|eagle3|dflash|dspark"
_SIDE = (
    re.compile(r"(mmproj|imatrix)[^/]*$", re.IGNORECASE),
    re.compile(rf"(?:^|/)({ATTACHED})[-_.][^/]*$", re.IGNORECASE),
    re.compile(rf"(?:^|/)({ATTACHED})/", re.IGNORECASE),
)
_MARKED = re.compile(rf"[-_.]({ATTACHED})(?=[-_.][^/]*$)", re.IGNORECASE)
"""Such a file may be an attached drafter, or a whole model that has one built in."""


def visible(names: Iterable[str]) -> list[str]:
    """Sorted, and without the `._` twins in which macOS keeps attributes on foreign disks."""
    return sorted(name for name in names if "/._" not in f"/{name}")


def model_name(file: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", _SHARD.sub("", file.rpartition("/")[2]))


def tag(name: str) -> str | None:
    found = _QUANT.search(model_name(name).upper())
    return found[1] if found else None


def shards(name: str) -> list[str]:
    """Every file of the model that this one is a part of."""
    if not (shard := _SHARD.search(name)):
        return [name]
    numbers = range(1, int(shard[2]) + 1)
    return [_SHARD.sub(rf"-{n:05}-of-\2", name) for n in numbers] or [name]


def variants(names: Sequence[str]) -> list[str]:
    """The first file of each GGUF model among these names."""
    sides = _sides(names)
    return [name for name in _first_shards(names) if name not in sides]


def side_kind(name: str) -> str | None:
    """What a file is, if its name or folder says that it is no model but belongs to one."""
    return next((found[1].lower() for side in _SIDE if (found := side.search(name))), None)


def side_files(names: Sequence[str], model: str) -> dict[str, str]:
    """By kind, the file among `names` that belongs to `model` and is nearest to its quant."""
    families, own, sides = {_family(n) for n in variants(names)}, _family(model), _sides(names)
    folder = model.rpartition("/")[0]

    def distance(name: str) -> tuple[bool, bool, bool, int]:
        elsewhere = name.rpartition("/")[0] != folder
        other_quant = tag(name) != tag(model)
        return _family(name) != own, elsewhere, other_quant, abs(_bits(name) - _bits(model))

    fitting = [name for name in sides if len(families) == 1 or _family(name) == own]
    chosen: dict[str, str] = {}
    for name in sorted(fitting, key=distance):
        if sides[name] != "imatrix" and model not in sides:
            chosen.setdefault(sides[name], name)
    return chosen


def choose(
    names: Sequence[str],
    place: str,
    quant: str | None,
    file: str | None = None,
    preferred: Sequence[str] = PREFERRED_QUANTS,
) -> list[str]:
    """The shards of the model that a file name or a quant tag picks among `names`."""
    models = variants(names)
    if file:
        if file not in names:
            near = difflib.get_close_matches(file, models, len(models) or 1, 0)
            raise UsageError(f"{place} has no {file}. It has {listing(near) or 'no GGUF file'}.")
        picked = [file]
    elif quant:
        picked = _tagged(models, quant)
        if not picked:
            tags = listing(sorted({tag(name) or name for name in models}))
            raise UsageError(f"{place} has no {quant} file. It has {tags}.")
    else:
        picked = next(filter(None, (_tagged(models, each) for each in preferred)), models)
    if len(picked) > 1:
        raise UsageError(f"{place} has {listing(picked)}. Name one, as in {place}/{picked[0]}.")
    for name in shards(picked[0]):
        if name not in names:
            raise UsageError(f"{place} lacks {name}, one of that model's shards.")
    return shards(picked[0])


def checked(paths: list[Path]) -> list[Path]:
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} is missing. Put all {len(paths)} shards in one folder.")
        check_start(path, str(path))
    return paths


def check_start(path: Path, label: str) -> None:
    if not path.is_file():
        raise UsageError(f"{label} is not a regular file, so it cannot be mapped into memory.")
    with path.open("rb") as file:
        start = file.read(512)
    if start[8:10] == b'{"' and not start.startswith(b"GGUF"):
        raise UsageError(f"{label} is a safetensors file, not GGUF. Name its folder to import it.")
    if not start.startswith(b"GGUF"):
        cause = diagnose(start) or "it does not start with GGUF's signature."
        raise UsageError(f"{label} is not a GGUF file: {cause}")


def check_model(path: Path, label: str) -> None:
    """Refuses a GGUF file that only belongs to a model. Writers put these keys first."""
    with path.open("rb") as file:
        start = file.read(4096)

    def says(key: bytes, text: bytes) -> bool:
        return key + struct.pack("<IQ", 8, len(text)) + text in start

    if says(b"general.type", b"adapter"):
        raise UsageError(
            f"{label} is a LoRA adapter, not a model. Give it as --lora, to `mesh serve` or "
            "`mesh models create`, with the model that it was trained on."
        )
    if says(b"general.architecture", b"clip"):
        raise UsageError(
            f"{label} is a projector, not a model. Put it beside its model, or give it as --mmproj."
        )


def peft_advice(label: str) -> str:
    return (
        f"{label} is a LoRA adapter in safetensors, not a model. Convert it with llama.cpp's "
        "convert_lora_to_gguf.py, and give that file as --lora."
    )


def read_small(path: Path) -> bytes:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        if len(content := file.read(MOST_TEXT_BYTES + 1)) > MOST_TEXT_BYTES:
            raise UsageError(f"{path} has more than {MOST_TEXT_BYTES:,} bytes: too many.")
    return content


def diagnose(start: bytes) -> str | None:
    """What a file that should hold weights is, from its first bytes."""
    text = start.decode("utf-8-sig", "replace").lstrip().lower()
    if not start:
        return "it is empty. Download it again."
    if start.startswith(b"\x00\x05\x16\x07"):
        return "it holds macOS's attributes of another file. Name the one without the `._`."
    if text.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` in its repository."
    if text.startswith(("<!doctype", "<html", "<head", "<?xml")):
        return "it is a web page, most likely an error or a sign-in page. Download the file itself."
    if '"schemaversion"' in text:
        return "it is one of Ollama's manifests. Run `mesh models import` on the store's folder."
    if re.search(r"(?m)^\s*from\s+\S+\s*$", text):
        return "it is a Modelfile. Give it to `mesh models create NAME --file`."
    return None


def listing(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _first_shards(names: Sequence[str]) -> list[str]:
    return sorted({shards(name)[0] for name in names if name.lower().endswith(".gguf")})


def _sides(names: Sequence[str]) -> dict[str, str]:
    """Each side file's kind. `tiny-mtp-Q8_0.gguf` is one only beside a plain `tiny`."""
    kinds = {name: side_kind(name) for name in _first_shards(names)}
    plain = {_family(name) for name, kind in kinds.items() if not (kind or _MARKED.search(name))}
    for name, kind in kinds.items():
        if not kind and (marked := _MARKED.search(name)) and _family(name) in plain:
            kinds[name] = marked[1].lower()
    return {name: kind for name, kind in kinds.items() if kind}


def _family(name: str) -> str:
    """A file's name without its quant and its kind."""
    stem = model_name(name).upper().removesuffix(tag(name) or "").lower()
    words = re.split(r"[-_.]+", stem)
    return "-".join(word for word in words if word and not re.fullmatch(f"{ATTACHED}|mmproj", word))


def _bits(name: str) -> int:
    found = re.search(r"\d+", tag(name) or "")
    return int(found[0]) if found else 16


def _tagged(models: Sequence[str], quant: str) -> list[str]:
    """The files with exactly this tag or, failing that, with it as a word of their path."""
    word = re.compile(rf"(?:^|[-._/]){re.escape(quant)}[-./]", re.IGNORECASE)
    return [n for n in models if tag(n) == quant] or [n for n in models if word.search(n)]
