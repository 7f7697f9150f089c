"""Finds the models that other programs keep, and their names there. It only reads."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Found, Preset, UsageError
from stagemesh_llama.fetch import files, ollama
from stagemesh_llama.fetch.naming import OLLAMA_HOSTS, Registered

OLLAMA, LM_STUDIO, LLAMA_CPP, HUB, FOLDER = (
    "Ollama",
    "LM Studio",
    "llama.cpp",
    "hub cache",
    "folder",
)
OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
LEVELS = 8
"""Of folders within folders."""
_DRAFTERS = files.ATTACHED.split("|")


class Shelved(Found, frozen=True, kw_only=True):
    projector: str = ""
    """Its path, if only the other program knows that it is this model's."""


class _Named(Struct):
    rfilename: str


class _Chosen(Struct, rename="camel"):
    """What llama.cpp noted of `-hf REPO:TAG`, before it took to the hub's cache."""

    gguf_file: _Named
    mmproj_file: _Named | None = None


class _Studio(Struct, rename="camel"):
    downloads_folder: str = ""


def search(folder: Path | None, levels: int = LEVELS) -> list[Shelved]:
    """In that folder, or else in the usual ones. Each model precedes the presets made from it."""
    studios, seen = _studio_folders(), set[str]()
    roots = [folder] if folder else [*_usual_folders(), *studios]
    found = [each for root in roots for each in _walk(root, levels, studios, seen)]
    for depth in range(levels):  # alike names take those of their folders, until they differ
        counts = Counter(each.preset.name.casefold() for each in found)
        found = [_apart(e, depth) if counts[e.preset.name.casefold()] > 1 else e for e in found]
    return found


def _usual_folders() -> list[Path]:
    home, given = Path.home(), os.environ.get
    cache = Path(given("XDG_CACHE_HOME") or home / ".cache")
    hub = Path(given("HF_HOME") or cache / "huggingface", "hub")
    usual = (
        given("OLLAMA_MODELS"),
        home / ".ollama/models",
        OLLAMA_SERVICE,
        given("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp"),
        given("HF_HUB_CACHE") or given("HUGGINGFACE_HUB_CACHE") or hub,
    )
    return [Path(each).expanduser().absolute() for each in usual if each]


def _studio_folders() -> list[Path]:
    homes, moved = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"], []
    with suppress(OSError, ValueError, UsageError):
        pointer = files.read_small(Path.home() / ".lmstudio-home-pointer")
        homes.append(Path(pointer.decode("utf-8-sig").strip()))
    for home in homes:
        with suppress(OSError, ValueError, UsageError):
            settings = files.read_small(home / "settings.json").decode("utf-8-sig")
            moved.append(Path(msgspec.json.decode(settings, type=_Studio).downloads_folder))
    return [each for each in (*moved, *(home / "models" for home in homes)) if each.is_absolute()]


def _walk(folder: Path, levels: int, studios: Sequence[Path], seen: set[str]) -> Iterator[Shelved]:
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        names = files.visible(path.name for path in folder.iterdir())
        inner = [folder / name for name in names if os.path.isdir(folder / name)]  # noqa: PTH112
        if {folder / "manifests", folder / "blobs"} <= {*inner}:
            yield from _of_ollama(folder)
        elif folder.name.startswith("models--") and folder / "snapshots" in inner:
            yield from _of_the_hub(folder)
        else:
            yield from _of_a_folder(folder, names, studios)
            for each in inner if levels else ():
                if not (each.name.startswith(".") or files.side_kind(f"{each.name}/") in _DRAFTERS):
                    yield from _walk(each, levels - 1, studios, seen)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        problem = f"{error.filename} cannot be read: {error.strerror}."
        yield _shelved(str(folder), folder, FOLDER, problem=problem)


def _of_ollama(store: Path) -> Iterator[Shelved]:
    def blob(layer: ollama.Layer) -> Path:
        if not (path := store / "blobs" / f"sha256-{layer.sha256}").exists():
            raise UsageError(f"Its {layer.kind} is missing: {path}. Run `ollama pull` again.")
        return path

    usable = []
    next((store / "manifests").iterdir(), None)  # unlike `glob`, it raises if it may not
    for path in sorted((store / "manifests").glob("*/*/*/[!.]*")):
        host, namespace, model, tag = path.parts[-4:]
        name = Registered("" if host in OLLAMA_HOSTS else host, namespace, model, tag).id
        try:
            manifest = ollama.read_manifest(path, name)
            preset, notes = ollama.preset_of(name, manifest, blob)
            projector = "".join(str(blob(layer)) for layer in manifest.of("projector")[:1])
            found = _shelved(name, blob(manifest.model), OLLAMA, projector=projector)
        except (UsageError, OSError) as error:
            yield _shelved(name, path, OLLAMA, problem=str(error))
        else:
            derived = bool(preset.adapters), bool(manifest.model.parent), bool(preset.system)
            usable.append(((*derived, tag == "latest"), replace(found, preset=preset, notes=notes)))
    yield from (found for _, found in sorted(usable, key=lambda each: each[0]))


def _of_the_hub(folder: Path) -> Iterator[Shelved]:
    """Named as `llama-server -hf` names them. Of several commits, `main` or the latest counts."""
    repo, main = folder.name.removeprefix("models--").replace("--", "/"), folder / "refs/main"
    current = files.read_small(main).strip() if main.exists() else b""
    snapshots = sorted(
        (folder / "snapshots").iterdir(),
        key=lambda each: (os.fsencode(each.name) == current, each.stat().st_mtime_ns),
    )
    paths = {p.relative_to(each).as_posix(): p for each in snapshots for p in each.rglob("*.*")}
    names = files.visible(paths)
    models = files.variants(names)
    tags = Counter(map(files.tag, models))
    for model in models:
        tag = files.tag(model)
        name = files.model_name(model) if tags[tag] > 1 else f"{repo}:{tag}" if tag else repo
        projector = paths.get(files.side_files(names, model).get("mmproj", ""), "")
        yield _shelved(name, paths.get(model, folder / model), HUB, projector=str(projector))
    if not models:
        yield from _unconverted(repo, repo, names, HUB)


def _of_a_folder(folder: Path, names: list[str], studios: Sequence[Path]) -> Iterator[Shelved]:
    chosen = list(_of_llama_cpp(folder, names))
    yield from chosen
    models = [m for m in files.variants(names) if str(folder / m) not in {e.ref for e in chosen}]
    in_studio = folder.parent.parent in studios or bool(
        re.search(r"(?i)lm-?studio(/models)?$", str(folder.parent.parent))
    )
    stem = re.sub(r"[-_.]gguf$", "", folder.name.lower())
    source, tags = LM_STUDIO if in_studio else FOLDER, Counter(map(files.tag, models))
    for model in models:
        name, tag = files.model_name(model), files.tag(model)
        if in_studio and tags[tag] == 1:
            name = f"{stem}@{tag.lower()}" if tag and models[1:] else stem
        yield _shelved(name, folder / model, source)
    if not files.variants(names):
        yield from _unconverted(folder.name, str(folder), names, source)


def _of_llama_cpp(folder: Path, names: list[str]) -> Iterator[Shelved]:
    for noted in filter(None, (re.fullmatch(r"manifest=(.+)=(.+)=(.+)\.json", n) for n in names)):
        owner, repo, tag = noted.groups()
        with suppress(ValueError, UsageError):  # its file is then found like any other
            chosen = msgspec.json.decode(files.read_small(folder / noted[0]), type=_Chosen)
            model, *projector = (
                str(folder / f"{owner}/{repo}/{each.rfilename}".replace("/", "_"))
                for each in filter(None, (chosen.gguf_file, chosen.mmproj_file))
            )
            if Path(model).exists():
                name = f"{owner}/{repo}:{tag}".removesuffix(":latest")
                yield _shelved(name, model, LLAMA_CPP, projector="".join(projector))


def _unconverted(name: str, ref: str, names: Sequence[str], source: str) -> Iterator[Shelved]:
    if files.PEFT in names:
        yield _shelved(name, ref, source, problem=files.peft_advice("It"))
    elif "config.json" in names and any(each.endswith(".safetensors") for each in names):
        problem = f"It is safetensors, and so would be copied. `mesh pull {ref}` converts it."
        yield _shelved(name, ref, source, problem=problem)
    elif sides := [each for each in names if each.lower().endswith(".gguf")]:
        problem = f"It has only {files.listing(sides)}, and no model that they belong to."
        yield _shelved(name, ref, source, problem=problem)


def _apart(found: Shelved, depth: int) -> Shelved:
    folders = Path(found.ref).parent.parts[: -1 if found.source == LM_STUDIO else None][1:]
    if found.source not in (LM_STUDIO, FOLDER) or found.problem or depth >= len(folders):
        return found
    name = f"{folders[-1 - depth]}/{found.preset.name}"
    return replace(found, preset=replace(found.preset, name=name))


def _shelved(
    name: str, ref: Path | str, source: str, problem: str = "", projector: str = ""
) -> Shelved:
    preset = Preset(name=name, model="")
    return Shelved(ref=str(ref), preset=preset, source=source, problem=problem, projector=projector)
