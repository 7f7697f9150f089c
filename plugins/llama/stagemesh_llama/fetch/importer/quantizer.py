"""The types that only llama.cpp's quantizer can write."""

import os
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread

import gguf

from stagemesh import Progress, UsageError
from stagemesh_llama.binding import library, text


def quantize(source: Path, quant: str, target: Path, progress: Progress) -> None:
    file_type = gguf.LlamaFileType[f"MOSTLY_{quant}"]
    native = library()
    failure: Future[str] = Future()

    def run() -> None:
        done = native.sm_quantize(os.fsencode(source), os.fsencode(target), file_type)
        failure.set_result("" if done else text(native.sm_error()))

    # The call cannot be interrupted, and shows its progress only by the file's growth.
    Thread(target=run, daemon=True).start()
    what = f"Quantizing to {quant}"
    while not wait([failure], timeout=0.2).done:
        progress(what, target.stat().st_size, 0)
    if failure.result():
        raise UsageError(
            f"{what} failed: {failure.result()}. Check the free space at {target.parent}."
        )
    progress(what, size := target.stat().st_size, size)
