"""What images cost a projector's process."""

import pickle
import subprocess
import sys
from pathlib import Path

import anyio
import psutil
import pytest
from PIL import Image

from harness import tiny_projectors
from harness.lab import until
from harness.tiny_projectors import file_of, noise
from plugins.llama.chains import resolve
from stagemesh import RequestError, StageError, Tile
from stagemesh.runtime.answering.limits import MAX_IMAGE_BYTES
from stagemesh_llama.calls import OpenProjector
from stagemesh_llama.vision import native
from stagemesh_llama.vision.process import open_projector

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def opening(tmp_path_factory):
    folder = tmp_path_factory.mktemp("projector")
    model, projector = tiny_projectors.tiled(folder)
    return OpenProjector(resolve(model, folder), str(projector), "", 1)


@pytest.fixture(scope="module")
def large():
    return file_of(Image.new("RGBA", (8000, 8000), (255, 0, 0, 128)), compress_level=1)


def resident(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) << 10


def stop_at(process, size):
    while resident(process, "VmHWM") < size:
        pass
    psutil.Process(process.pid).suspend()


async def test_the_largest_images_stay_within_what_is_planned_and_give_it_back(opening, large):
    planned = native.NativeProjector(opening.model, opening.path, "", 1).needs().memory
    webp = file_of(Image.new("RGBA", (4000, 4000), (9, 9, 9, 9)), "WEBP", lossless=True, method=0)
    jpeg = file_of(Image.new("RGB", (9248, 6936)), "JPEG", progressive=True)
    async with open_projector(opening) as projector:
        await projector.lay_out(noise())
        process = (await projector.start()).process
        idle = resident(process, "VmRSS")
        for image in (large.ljust(MAX_IMAGE_BYTES), webp, jpeg):
            tiles = [part for part in await projector.lay_out(image) if isinstance(part, Tile)]
            for number in range(len(tiles)):
                assert await projector.encode(image, number)
            assert resident(process, "VmHWM") - idle <= planned
            assert resident(process, "VmRSS") - idle < 16 << 20


LAY_OUT_WITHIN = """
import pickle, sys
from stagemesh_llama.vision import native
native.DECODING_BYTES, opening, image = pickle.load(sys.stdin.buffer)
projector = native.NativeProjector(opening.model, opening.path, "", 1)
pickle.dump(projector.lay_out(image), sys.stdout.buffer)
"""


def test_a_decoder_that_wants_more_than_is_planned_is_stopped(opening, large):
    # In a new process, as in a node: this one's heap may have that much room left by other tests.
    given = pickle.dumps((64 << 20, opening, large))
    refusal = pickle.loads(
        subprocess.check_output([sys.executable, "-c", LAY_OUT_WITHIN], input=given)
    )
    assert refusal == native.Unusable("decoding it takes over 64 MiB of memory", "limit_exceeded")


def test_a_layout_scales_nothing(opening):
    projector = native.NativeProjector(opening.model, opening.path, "", 1)
    layout = projector.lay_out(noise())
    with pytest.raises(native.NativeError):
        projector.encode(None, 0)
    tiles = sum(isinstance(part, Tile) for part in layout)
    lasts = [projector.encode(None if n else noise(), n).last for n in range(tiles)]
    assert lasts == [False] * (tiles - 1) + [True]


async def test_a_layout_that_is_cancelled_stops_decoding(opening, large):
    async with open_projector(opening) as projector:
        rows = await projector.encode(noise(), 0)
        process = (await projector.start()).process
        idle = resident(process, "VmHWM")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(projector.lay_out, large)
            await anyio.to_thread.run_sync(stop_at, process, idle + (8 << 20))
            reached = resident(process, "VmHWM")
            tasks.cancel_scope.cancel()
        psutil.Process(process.pid).resume()
        assert await projector.encode(noise(), 0) == rows
        assert resident(process, "VmHWM") < reached + (32 << 20)
        with pytest.raises(RequestError, match="damaged"):
            await projector.lay_out(noise()[:-80])


async def test_a_projector_is_not_started_again_from_a_file_that_has_changed(opening):
    async with open_projector(opening) as projector:
        process = (await projector.start()).process
        process.kill()
        until(lambda: process.poll() is not None)
        async with await anyio.open_file(opening.path, "ab") as file:
            await file.write(bytes(32))
        with pytest.raises(StageError, match="has changed since it was loaded"):
            await projector.lay_out(noise())
