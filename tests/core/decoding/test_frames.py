import msgspec
import pytest

from stagemesh import (
    Close,
    Fork,
    Load,
    Move,
    Opening,
    Outcome,
    Pack,
    Pool,
    Sampling,
    Save,
    StageOptions,
    StageOutput,
    Tile,
    TileWindow,
    Window,
)
from stagemesh.decoding.frames import Frame, Image, Inbox, Inputs, Text, work_of
from stagemesh.errors import LinkError

OPTIONS = StageOptions(context=100, slots=2, width=8)
OPENING = Opening(Sampling(seed=0), b"", ())


def inbox(*frames, last=False):
    made = Inbox(OPTIONS, vocabulary=50, row_bytes=1, last=last)
    for given in frames:
        moves = [each for each in given if isinstance(each, Move)]
        windows = [each for each in given if each not in moves]
        rows = bytes(token for window in windows for token in window.tokens)
        made.put(Frame(0, work_of(windows), 1.0, rows, moves), 0.0)
    return made


def test_a_queued_window_is_skipped_once_a_newer_epoch_arrives():
    stale, other = Window(0, 1, 10, [1, 2]), Window(1, 1, 0, [3, 4, 5])
    frame, _ = inbox([stale, other], [Window(0, 2, 9, [6])]).take()
    assert (frame.windows, frame.activations) == ([other], bytes([3, 4, 5]))


def test_the_end_of_a_sequence_is_never_skipped():
    end = Close(0, 1)
    assert inbox([end], [Window(0, 2, 0, [6])]).take()[0].moves == [end]


def test_the_last_stage_takes_only_the_window_that_must_come_next():
    first = Window(0, 1, 0, [1, 2, 3], 2, OPENING)
    wrong_token, wrong_place, right = (
        Window(0, 1, *at, 1) for at in [(3, [9]), (4, [4]), (3, [4])]
    )
    frames = inbox([first], [wrong_token], [wrong_place], [right], last=True)
    frames.finish(frames.take()[0], StageOutput(outcomes=[Outcome(0, [3, 4])]))
    assert [frames.take()[0].windows for _ in range(3)] == [[], [], [right]]


@pytest.mark.parametrize(
    "move",
    [
        Fork(0, 0, 0, 0),
        Fork(0, 0, 0, 2),
        Fork(0, 0, -1, 1),
        Load(0, 0, 0, "../a/path"),
        Save(0, 0, 0, "/a/path"),
        Save(0, 0, 0, ""),
    ],
)
def test_a_move_names_another_slot_or_a_key_and_never_a_path(move):
    with pytest.raises(LinkError, match="malformed"):
        inbox([move])


@pytest.mark.parametrize("inputs", [[], [[1], []]])
def test_a_pack_holds_whole_inputs(inputs):
    assert len(inbox([Pack(0, 0, [[1], [2, 3]])])) == 1
    with pytest.raises(LinkError, match="empty"):
        inbox([Pack(0, 0, inputs)])


@pytest.mark.parametrize("other", [Pool(1, 0, 0, [1]), TileWindow(1, 0, 0, [1], Tile(1, 1))])
def test_a_frame_that_mixes_kinds_of_windows_cannot_be_read(other):
    for work in Text, Image, Inputs:
        mixed = msgspec.msgpack.encode(Frame(0, work([Window(0, 0, 0, [1]), other]), 1.0))
        with pytest.raises(msgspec.ValidationError):
            msgspec.msgpack.decode(mixed, type=Frame)


def test_the_windows_that_count_on_a_missed_move_are_dropped():
    move, others = Load(0, 1, 5, "0" * 32), Window(1, 1, 0, [3])
    waiting = inbox([move, Window(0, 1, 5, [1]), others], [Window(0, 1, 6, [2])])
    frame, _ = waiting.take()
    waiting.miss(frame, move)
    assert (frame.windows, frame.activations, frame.missed) == ([others], b"\3", [(0, 1)])
    assert not waiting.take()[0].windows
