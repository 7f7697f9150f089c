"""A plugin: the fake backend, whose answers never end, and which a test can hold up.

While the file `hold` holds a number, no window from that position on is computed. While the file
`hold-load` exists, a model's load stays a quarter done.
"""

from contextlib import suppress
from pathlib import Path

import anyio

from stagemesh.decoding import scheduler
from stagemesh.testing import FakeBackend
from stagemesh.testing.stage import FakeStage

FOLDER = Path(__file__).parent


def _is_held(windows):
    with suppress(FileNotFoundError):
        position = int((FOLDER / "hold").read_text() or 0)
        return any(window.tokens and window.position >= position for window in windows)


async def _run(stage, windows, activations, run=FakeStage.run):
    while _is_held(windows):  # noqa: ASYNC110
        await anyio.sleep(0.02)
    return await run(stage, windows, activations)


class Held(FakeBackend):
    async def resolve(self, ref, store, progress):
        while (FOLDER / "hold-load").exists():
            progress("Fetching <b>", 1 << 20, 4 << 20)
            await anyio.sleep(0.1)
        return await super().resolve(ref, store, progress)


FakeStage.run = _run
scheduler.LEAST_PATIENCE = 3600  # or a stage that is held would be taken for stuck
plugin = Held(FOLDER, mean_length=10**12, frame_seconds=0.0005, token_seconds=0.00005)
