"""An image's rows through stages. tests/e2e/test_images.py has the projectors."""

import gguf
import numpy as np
import pytest

from harness import tiny_models
from harness.architectures import HEADERS, write_model
from plugins.llama.chains import GREEDY, Chain, resolve
from plugins.llama.stage.test_attached import attach, files
from stagemesh import Tile, TileWindow, Window
from stagemesh_llama.binding import NativeError
from stagemesh_llama.vision.native import NativeProjector

ROWS = 20


def load(name, folder):
    path = write_model(HEADERS[name], folder / "model.gguf")
    width = gguf.GGUFReader(path).fields[f"{name}.embedding_length"].contents()
    return resolve(path, folder / "store"), width


def logits_after(chain, rows, two_way):
    chain.run(Window(0, 0, 0, [5, 6, 7]))
    for stage in chain.stages:
        tile = TileWindow(0, 0, 3, [0] * ROWS, tile=Tile(ROWS, ROWS, two_way=two_way))
        rows = stage.run([tile], rows).activations
    for stage in chain.stages:
        rows = stage.run([Window(0, 0, 3 + ROWS, [8, 9], 1)], rows).activations
    return bytes(chain.stages[-1].logits(1))


@pytest.mark.parametrize(
    ("name", "two_way"), [("gemma4", True), ("gpt-oss", False), ("kimi-k3", False)]
)
def test_every_cut_carries_a_tile(tmp_path, name, two_way):
    """Gemma 4 also makes an input for each layer of the rows."""
    model, width = load(name, tmp_path)
    one, other = (
        each.tobytes() for each in np.random.default_rng(0).random((2, ROWS, width), "f4")
    )
    whole = Chain(model)
    right = logits_after(whole, one, two_way)
    assert logits_after(Chain(model, model.manifest.cuts), one, two_way) == right
    assert logits_after(Chain(model, model.manifest.cuts[:1], shares=(2, 1)), one, two_way) == right
    assert logits_after(whole, other, two_way) != right


def test_a_tile_with_too_few_rows_is_refused(tmp_path):
    model, width = load("llama", tmp_path)
    with pytest.raises(NativeError, match="a row for each token"):
        logits_after(Chain(model), bytes(4 * width * (ROWS - 1)), False)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_an_attached_drafter_goes_on_after_a_tile(tmp_path, kind):
    chain = Chain(attach(*files(tmp_path, kind, hybrid=False)), [2], drafts=True, attached_tokens=3)
    logits_after(chain, np.ones((ROWS, tiny_models.WIDTH), "f4").tobytes(), False)
    (outcome,) = chain.run(Window(0, 0, 5 + ROWS, [10], 1, GREEDY))
    assert (outcome.error, len(outcome.draft)) == ("", 3)


def test_an_architecture_with_other_weights_for_images_is_refused(tmp_path):
    model, _ = load("cogvlm", tmp_path)
    with pytest.raises(NativeError, match="with a graph of their own"):
        NativeProjector(model, "unread.gguf", "", 1)
