"""A stage whose experts are read from disk as tokens are routed to them."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness import real_shapes
from harness.architectures import HEADERS, write_model
from harness.architectures.compare import OPTIONS, run, script, window
from harness.crews import Team
from stagemesh import Hardware, MeshError
from stagemesh.runtime.weights.store import ModelStore
from stagemesh_llama.stage import disks
from stagemesh_llama.stage.manifest import describe, read_index
from stagemesh_llama.stage.native import NativeStage
from stagemesh_llama.stage.survey import assess

EXACT = replace(OPTIONS, context=256, exact=True)
QUANTISED = real_shapes.Shape(4, 256, 256, 4, 64, 512, "qwen3moe", 2, 24, 3)
ALL = 1 << 40


def opened(path):
    header = path.with_suffix(".header")
    return describe(read_index([str(path)], str(header), True), header)


@pytest.fixture
def path(tmp_path):
    return real_shapes.reciter(tmp_path / "model.gguf", QUANTISED)


def half(model):
    names = disks.disk_blobs(model.manifest)
    return sum(blob.size for blob in model.manifest.blobs if blob.name in names) // 2


def stage(model, on_disk, layers=None, options=EXACT, threads=1):
    layers = layers or range(model.manifest.layers)
    return NativeStage(model, layers, options, Hardware(threads=threads, on_disk=on_disk))


def bits(logits):
    return {key: values.tobytes() for key, values in logits.items()}


@pytest.mark.parametrize("name", ["quantised", "gpt-oss", "deepseek2"])
def test_its_logits_are_those_of_the_model_in_memory_alone_split_and_shared(name, path):
    model = opened(path if name == "quantised" else write_model(HEADERS[name], path))
    traits = assess(model, EXACT)
    frames = script(traits, 20)
    whole = bits(run(model, [], frames, EXACT)[0])

    def team(model, layers, options):
        return Team(model, layers, options, traits.division, (2, 1), on_disk=ALL).start()

    for cuts, opening in (
        ([], lambda *given: stage(given[0], half(model), *given[1:], threads=2)),
        ([], lambda *given: stage(given[0], ALL, *given[1:])),
        (model.manifest.cuts[-1:], lambda *given: stage(given[0], ALL, *given[1:])),
        ([], team),
    ):
        logits, reports = run(model, cuts, frames, EXACT, opening)
        assert bits(logits) == whole
        assert all(report.expert_bytes["missed"] for report in reports)


def missed(stage, *windows):
    before = stage.report().expert_bytes["missed"]
    stage.run(windows, b"")
    return stage.report().expert_bytes["missed"] - before


def test_it_holds_no_more_than_it_was_given_and_keeps_what_was_used_last(path):
    model = opened(path)
    streamed = stage(model, half(model))
    assert streamed.report().weight_bytes["cache of experts"] <= half(model)
    assert missed(streamed, window(0, 0, 1))
    assert not missed(streamed, window(0, 0, 1))


def test_a_prompt_reads_each_expert_once_at_most_and_leaves_the_cache_useful(path):
    model = opened(path)
    streamed, everything = stage(model, half(model) // 2), 2 * half(model)
    assert missed(streamed, window(0, 0, 64, 64)) <= everything
    # Plain eviction by age would have to read them all again.
    assert missed(streamed, window(0, 0, 64, 64)) < 0.7 * everything


def direct_descriptors(path):
    for link in Path("/proc/self/fd").iterdir():
        if link.resolve() == path.resolve():
            flags = Path("/proc/self/fdinfo", link.name).read_text().split("flags:")[1].split()[0]
            if int(flags, 8) & os.O_DIRECT:
                yield int(link.name)


def test_a_read_that_fails_ends_the_stage_with_its_cause(path):
    streamed = stage(opened(path), ALL)
    streamed.run([window(0, 0, 4)], b"")
    folder = os.open(path.parent, os.O_RDONLY)
    for descriptor in list(direct_descriptors(path)):
        os.dup2(folder, descriptor)
    os.close(folder)
    for _ in range(2):
        with pytest.raises(
            MeshError, match=r"expert could not be read.*model\.gguf: Is a directory"
        ):
            streamed.run([window(0, 4, 8)], b"")


@pytest.mark.parametrize("change", ["cut short", "written to"])
def test_no_token_comes_from_a_file_that_has_changed(path, change):
    streamed = stage(opened(path), ALL)
    streamed.run([window(0, 0, 4)], b"")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.truncate() if change == "cut short" else file.write(b"other")
    with pytest.raises(MeshError, match=r"model\.gguf"):
        streamed.run([window(0, 4, 8)], b"")


def test_a_disk_is_measured_once_and_the_trial_is_not_kept(tmp_path, path, monkeypatch):
    monkeypatch.setattr(disks, "_TRIAL_PIECES", 16)
    store = ModelStore(tmp_path / "store")
    sources = None, opened(path)
    speeds = [disks.disk_speed(store, each) for each in sources]
    assert min(speeds) > 0
    assert sum(each.stat().st_size for each in store.folder.rglob("*") if each.is_file()) < 10_000
    monkeypatch.setattr(disks, "read_speed", None)
    assert [disks.disk_speed(store, each) for each in sources] == speeds
