from stagemesh import StageOptions, Traits
from stagemesh.decoding import packing
from stagemesh.decoding.controller import Bounds
from stagemesh.decoding.costs import Costs, Curve
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.steps import Job


def test_a_window_takes_inputs_in_order_until_it_has_too_many_or_too_much():
    inputs = [[0] * size for size in (1, 1, 1, 1, 500, 12, 900, 1)]
    packs = packing.windows(inputs, most=3, context=1024)
    assert [[*map(len, pack)] for pack in packs] == [[1, 1, 1], [1, 500], [12], [900], [1]]


def test_requests_share_a_frame_and_no_whole_input_is_cut_however_slow_the_stage():
    options = StageOptions(context=1024, slots=4, width=1024)
    traits = Traits(cache_bytes=(), work_bytes=(), scratch_bytes=0, rewind=1024, packs=8)
    scheduler = Scheduler(options, traits, Bounds(), parallel=4, reuse=True)
    scheduler.connect(Costs([Curve({1: 1.0, 128: 128.0})] * 3, Curve({1: 1.0})))
    for lengths in ([200, 100], [200], [900], [1]):
        scheduler.add(Job(prompt=[0] * sum(lengths), max_tokens=0, embed=True, lengths=lengths))
    frames = [scheduler.next_frame(0.0).windows for _ in range(3)]
    sizes = [[len(window.tokens) for window in windows] for windows in frames]
    assert sizes == [[300, 200], [900], [1]]
    assert [*map(len, frames[0][0].inputs)] == [200, 100]
