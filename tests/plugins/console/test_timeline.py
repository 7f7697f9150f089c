from stagemesh import FrameTraced
from stagemesh_console.timeline import KEPT, MODELS, Timeline


def frame(model):
    return FrameTraced(
        model=model, requests=(), tokens=1, committed=1, prompt=False, wasted=False, spans=()
    )


def test_models_that_have_gone_make_way_for_those_that_compute():
    timeline = Timeline()
    for number in range(2 * KEPT):
        timeline.record([frame("steady"), frame(f"guest {number}")])
    assert (len(timeline.frames), len(timeline.frames["steady"])) == (MODELS, KEPT)
