"""Rows may cross a link in fewer bits, at a small cost in the logits."""

import numpy as np
import pytest

from harness import tiny_models
from plugins.llama.chains import Chain, resolve, window


@pytest.mark.parametrize(("kind", "size", "error"), [("bf16", 2, 0.01), ("q8", 34 / 32, 0.03)])
def test_smaller_rows_give_nearly_the_same_logits(tmp_path, kind, size, error):
    model = resolve(tiny_models.sliding(tmp_path / "tiny.gguf"), tmp_path)
    frame = window(0, 9), window(0, 4, slot=1)
    whole, split = Chain(model), Chain(model, (1, 3), activation_type=kind)
    expected, found = (np.frombuffer(b"".join(each.logits(*frame)), "f") for each in (whole, split))
    assert 0 < np.std(found - expected) < error * np.std(expected)

    assert split.stages[1].row_bytes == size * tiny_models.WIDTH
    assert len(split.stages[0].run(frame, b"").activations) == 13 * split.stages[1].row_bytes
