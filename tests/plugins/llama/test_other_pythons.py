"""Python as conda builds it, for an old glibc, lacks some functions of `os`."""

import os

from harness import tiny_models
from plugins.llama.chains import Chain, resolve, window
from stagemesh.runtime.serving.prefix_store import _Entry


def test_a_model_runs_and_a_prefix_stays_in_memory_without_memfd_create(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    model = resolve(tiny_models.dense(tmp_path / "model.gguf"), tmp_path)
    assert len(Chain(model).run(window(0, 4))[0].tokens) == 1
    entry = _Entry(b"", 0, None)
    assert entry.path.readlink().name.startswith("memfd:")
