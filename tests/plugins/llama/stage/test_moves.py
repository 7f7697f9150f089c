"""A slot that was forked, or saved and loaded, gives the bits of one that computed its tokens."""

import os

import pytest

from harness import tiny_models
from harness.architectures import HEADERS, write_model
from plugins.llama.chains import GREEDY, Chain, resolve
from plugins.llama.stage.test_going_back import TEXTS
from stagemesh import Fork, Load, Save, StageOptions, Window
from stagemesh_llama.stage.survey import assess

OPTIONS = {"context": 1024, "slots": 3, "width": 128, "drafts": True, "exact": True}
MODELS = {
    "plain": lambda path: write_model(HEADERS["llama"], path),
    "latent": lambda path: write_model(HEADERS["deepseek2"], path),
    "sliding": tiny_models.sliding,
    "delta net": tiny_models.hybrid_with_mtp,
    "scan": lambda path: write_model(HEADERS["plamo2"], path),
}


def right(slot, start, end, **fields):
    return Window(slot, 0, start, TEXTS[0][start:end], 1, GREEDY, **fields)


def other(slot, start, end):
    return Window(slot, 0, start, TEXTS[1][start:end], 1, GREEDY)


@pytest.fixture(params=MODELS)
def chains(request, tmp_path):
    """Makes a split model whose slot 0 holds 600 tokens, with a checkpoint at 100."""
    model = resolve(MODELS[request.param](tmp_path / "tiny.gguf"), tmp_path)
    options = OPTIONS | {"attached_tokens": 3 * bool(model.manifest.attached)}
    assert assess(model, StageOptions(**options)).copies

    def chain(filled=True):
        made = Chain(model, model.manifest.cuts[:1], **options)
        for start in range(0, 600 * filled, 100):
            made.run(right(0, start, start + 100, checkpoint=None if start else 0))
        return made

    return chain


def move(chain, slot, position, source=None, save=None):
    """The errors. A path is given a suffix for each stage."""
    errors = []
    for number, stage in enumerate(chain.stages):
        if isinstance(source, int):
            errors.append(stage.move(Fork(slot, 0, position, source)))
        else:
            kind = Save if save else Load
            errors.append(stage.move(kind(slot, 0, position, f"{save or source}{number}")))
    return [error for error in errors if error]


def save(chain, slot, position, path, room=1 << 30):
    for number in range(len(chain.stages)):
        path.with_name(f"{path.name}{number}").touch()
        os.truncate(f"{path}{number}", room)
    return move(chain, slot, position, save=path)


def test_a_fork_and_its_source_go_on_as_if_each_were_alone(chains):
    chain, alone = chains(), chains(filled=False)
    for slot in (1, 2):
        alone.run(right(slot, 0, 100))
    chain.run(other(1, 0, 50))
    assert move(chain, 1, 100, source=0) == move(chain, 2, 100, source=1) == []
    for start in range(100, 700, 60):  # far enough for a window to slide past all that is shared
        windows = other(1, start, start + 60), right(2, start, start + 60)
        assert chain.logits(*windows) == alone.logits(*windows)
    assert chain.logits(right(0, 600, 610)) == chains().logits(right(0, 600, 610))


def test_a_saved_slot_goes_on_in_another_process_from_its_end_or_a_checkpoint(chains, tmp_path):
    chain, later = chains(), chains(filled=False)
    assert save(chain, 0, 590, tmp_path / "saved") == []
    later.run(other(0, 0, 77), other(2, 0, 30))
    for position in (590, 100):
        assert move(later, 2, position, source=tmp_path / "saved") == []
        assert later.logits(right(2, position, position + 9)) == chain.logits(
            right(0, position, position + 9)
        )


def test_a_move_that_cannot_be_made_leaves_the_stage_working(chains, tmp_path):
    chain, path = chains(), tmp_path / "saved"
    assert ["no room" in error for error in save(chain, 0, 600, path, room=3)] == [True, True]
    assert save(chain, 0, 600, path) == []
    for file in tmp_path.glob("saved?"):
        os.truncate(file, file.stat().st_size // 2)
    assert len(move(chain, 1, 600, source=path)) == 2
    assert len(move(chain, 1, 600, source=tmp_path / "missing")) == 2
    assert chain.logits(right(1, 0, 20)) == chain.logits(right(2, 0, 20))
