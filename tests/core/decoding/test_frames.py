import pytest

from stagemesh import Opening, Outcome, Sampling, StageOptions, StageOutput, Window
from stagemesh.decoding.frames import Frame, Inbox
from stagemesh.errors import LinkError

OPTIONS = StageOptions(context=100, slots=2, width=8)
OPENING = Opening(Sampling(seed=0), b"", ())


def inbox(*frames, last=False):
    made = Inbox(OPTIONS, vocabulary=50, row_bytes=1, last=last)
    for windows in frames:
        rows = bytes(token for window in windows for token in window.tokens)
        made.put(Frame(0, windows, 1.0, rows), 0.0)
    return made


def test_a_queued_window_is_skipped_once_a_newer_epoch_arrives():
    stale, other = Window(0, 1, 10, [1, 2]), Window(1, 1, 0, [3, 4, 5])
    frame, _ = inbox([stale, other], [Window(0, 2, 9, [6])]).take()
    assert (frame.windows, frame.activations) == ([other], bytes([3, 4, 5]))


def test_the_end_of_a_sequence_is_never_skipped():
    end = Window(0, 1, 0, [])
    assert inbox([end], [Window(0, 2, 0, [6])]).take()[0].windows == [end]


def test_the_last_stage_takes_only_the_window_that_must_come_next():
    first = Window(0, 1, 0, [1, 2, 3], 2, OPENING)
    wrong_token, wrong_place, right = (
        Window(0, 1, *at, 1) for at in [(3, [9]), (4, [4]), (3, [4])]
    )
    frames = inbox([first], [wrong_token], [wrong_place], [right], last=True)
    frames.finish(frames.take()[0], StageOutput(outcomes=[Outcome(0, [3, 4])]))
    assert [frames.take()[0].windows for _ in range(3)] == [[], [], [right]]


@pytest.mark.parametrize(
    "fields",
    [
        {"source": 0},
        {"source": 2},
        {"source": "../a/path"},
        {"save": "/a/path"},
        {"save": ""},
        {"source": 1, "save": "0" * 32},
    ],
)
def test_a_move_names_another_slot_or_a_key_and_never_a_path(fields):
    with pytest.raises(LinkError, match="malformed"):
        inbox([Window(0, 0, 0, (), **fields)])


@pytest.mark.parametrize(
    "fields", [{"lengths": [1, 1]}, {"lengths": [4, -1]}, {"position": 1}, {"embed": False}]
)
def test_lengths_are_those_of_whole_inputs_to_embed(fields):
    right = {"position": 0, "tokens": [1, 2, 3], "embed": True, "lengths": [1, 2]}
    assert len(inbox([Window(0, 0, **right)])) == 1
    with pytest.raises(LinkError, match="its lengths"):
        inbox([Window(0, 0, **right | fields)])


def test_the_windows_that_count_on_a_missed_move_are_dropped():
    move, others = Window(0, 1, 5, (), source="0" * 32), Window(1, 1, 0, [3])
    waiting = inbox([move, Window(0, 1, 5, [1]), others], [Window(0, 1, 6, [2])])
    frame, _ = waiting.take()
    waiting.miss(frame, move)
    assert (frame.windows, frame.activations, frame.missed) == ([others], b"\3", [(0, 1)])
    assert not waiting.take()[0].windows
