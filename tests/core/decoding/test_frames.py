from stagemesh import Opening, Outcome, Sampling, StageOptions, StageOutput, Window
from stagemesh.decoding.frames import Frame, Inbox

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
