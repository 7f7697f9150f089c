"""From an adapter's REF to its blobs, or to what the thing is instead."""

import stat
from pathlib import Path

import structlog
from anyio import from_thread, to_thread

from stagemesh import Model, Progress, Store, UsageError
from stagemesh_llama.binding import NativeError
from stagemesh_llama.calls import ReadAdapter
from stagemesh_llama.fetch import files, refs
from stagemesh_llama.fetch.naming import Hub, Local, label, parse
from stagemesh_llama.process import open_child
from stagemesh_llama.stage.adapters import AdapterFile

_CONVERT = "Convert it with llama.cpp's convert_lora_to_gguf.py, and give the GGUF file."

log = structlog.get_logger()


async def read_adapter(model: Model, ref: str, store: Store, progress: Progress) -> Model:
    def watched(what: str, done: int, total: int) -> None:
        from_thread.check_cancelled()
        progress(what, done, total)

    path = await to_thread.run_sync(_file_of, ref, store, watched, abandon_on_cancel=True)
    async with open_child() as child:
        try:
            found = await child.call(ReadAdapter(model, str(path)), AdapterFile)
        except NativeError as error:
            cause = str(error).removesuffix(".")
            raise UsageError(f"Cannot use {label(ref)} as an adapter: {cause}.") from None
    if found.unused:
        unused = files.listing(found.unused, 4)
        log.warning("as in llama.cpp, a part of an adapter is unused", ref=label(ref), part=unused)
    return found.blobs


def _file_of(ref: str, store: Store, progress: Progress) -> Path:
    """A repository may hold a whole model, so only a file that is named is downloaded."""
    source = parse(ref)
    if isinstance(source, Local):
        try:
            return _local(source.path)
        except OSError as error:
            raise UsageError(f"The adapter {ref} cannot be read: {error.strerror}.") from error
    if source is None or (isinstance(source, Hub) and not source.file):
        raise UsageError(
            f"{label(ref)} is no adapter's file. Give a GGUF file, org/repo/file.gguf or a URL. "
            f"If it is a PEFT adapter, download it first. {_CONVERT}"
        )
    return refs.fetch(ref, store, progress)[0].absolute()


def _local(path: Path) -> Path:
    if not stat.S_ISDIR(path.stat().st_mode):
        suffix = path.suffix.lower()
        if suffix == ".safetensors" or (suffix in (".bin", ".json") and _is_peft(path.parent)):
            raise UsageError(f"{path} is not GGUF, but as PEFT saves an adapter. {_CONVERT}")
        files.check_start(path, str(path))
        return path
    names = files.visible(each.name for each in path.iterdir())
    if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
        raise UsageError(f"{path} is a folder. Name the adapter in it: {files.listing(ggufs)}.")
    if _is_peft(path):
        raise UsageError(f"{path} is a PEFT adapter's folder. {_CONVERT}")
    if "config.json" in names:
        raise UsageError(f"{path} is a whole model, and no adapter. Serve it with --model.")
    raise UsageError(f"{path} is a folder with no adapter in it. Give the adapter's GGUF file.")


def _is_peft(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()
