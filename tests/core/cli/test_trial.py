import math
import random
import signal
import subprocess
from contextlib import ExitStack
from itertools import islice

import anyio
import pytest
from anyio.streams.stapled import StapledObjectStream

from stagemesh import (
    Counters,
    MeshError,
    ModelStatus,
    PeerStatus,
    ShareStatus,
    StageStatus,
    Status,
    UsageError,
)
from stagemesh.cli.completion import Answer, Drafts
from stagemesh.cli.trial.link import delay
from stagemesh.cli.trial.node import LocalNode, free_port
from stagemesh.cli.trial.scores import Sample, score
from stagemesh.cli.trial.setups import Layers, Shares, check
from stagemesh.cli.trial.workloads import WORKLOADS, read_prompts


def test_no_two_nodes_are_given_one_port():
    assert len({free_port() for _ in range(1000)}) == 1000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_comes_as_a_node_starts_leaves_no_node(monkeypatch, tmp_path, number):
    node, start = LocalNode("a", tmp_path), subprocess.Popen

    def interrupted(*arguments, **options):
        process = start(*arguments, **options)
        signal.raise_signal(number)
        return process

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    with ExitStack() as stack:
        stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        with pytest.raises(KeyboardInterrupt):
            node.serve_within(stack, "--version")
    assert node.process.poll() == -signal.SIGKILL


@pytest.mark.anyio
@pytest.mark.virtual_clock
@pytest.mark.parametrize(("rate", "times"), [(math.inf, (10, 11, 12)), (0.5, (12, 14, 16))])
async def test_the_link_delays_each_message_and_queues_it_only_for_its_rate(rate, times):
    def pipe():
        return StapledObjectStream(*anyio.create_memory_object_stream(9))

    async with pipe() as source, pipe() as sink, anyio.create_task_group() as tasks:
        tasks.start_soon(delay, source, sink, 10, rate)
        for message in (b"a", b"b", b"c"):
            await source.send(message)
            await anyio.sleep(1)
        await source.send_eof()
        arrivals = [(message, anyio.current_time()) async for message in sink]
    assert arrivals == list(zip((b"a", b"b", b"c"), times, strict=True))


@pytest.mark.parametrize("workload", WORKLOADS.values())
def test_prompts_never_repeat_and_follow_the_seed(workload):
    def prompts(seed):
        return [str(each) for each in islice(workload(random.Random(seed)), 20)]

    first = prompts(1)
    assert len(set(first)) == 20
    assert first == prompts(1) != prompts(2)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("p.txt", ["one", "twö"]),
        (
            "p.JSONL",
            [f'{{"messages": [{{"role": "user", "content": "{w}"}}]}}' for w in ("one", "twö")],
        ),
    ],
)
def test_own_prompts_read_the_same_however_they_were_saved(tmp_path, name, lines):
    (tmp_path / name).write_bytes(("\r\n" + " \r\n\r\n".join(lines)).encode("utf-8-sig"))
    assert read_prompts(tmp_path / name) == [
        [{"role": "user", "content": w}] for w in ("one", "twö")
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "a\n\na", "Line 3 .* repeats line 1"),
        ("p.jsonl", "\n{}", "Line 2"),
        ("p", "\n", "empty"),
    ],
)
def test_a_bad_prompt_is_named_by_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / name)


def test_a_score_holds_medians_and_only_what_its_own_requests_added():
    def status(n):
        stage = StageStatus(node="a", node_id="0", layer_start=0, layer_end=1, busy_seconds=n)
        counters = Counters(windows=10 * n, windows_wasted=n, lookups=4 * n, lookup_seconds=n / 1e4)
        return ModelStatus(id="m", state="ready", head="a", stages=(stage,), counters=counters)

    samples = [
        Sample(Answer(text, 21, 1, seconds, Drafts(8, 6)), status(5 * n), status(5 * n + 2))
        for n, (text, seconds) in enumerate([("x", 2), ("y", 3), ("z", 19)])
    ]
    found = score("edit", "auto", samples, [samples[0], samples[1], samples[0]])
    assert (found.decode_tok_s, found.request_tok_s, found.first_token_ms) == (10, 7, 1000)
    assert (found.acceptance, found.lookup_us) == (0.75, pytest.approx(25))
    assert (found.windows, found.windows_wasted, found.stage_busy) == (60, 6, (0.25,))
    assert found.matched == 2
    hidden = StageStatus(node="", node_id="", layer_start=0, layer_end=1)
    redacted = ModelStatus(id="m", state="ready", head="", stages=(hidden,))
    assert score("edit", "", [Sample(samples[0].answer, redacted, redacted)], None).stage_busy == ()


def meshed(stages, rtt_ms=0, waited=0):
    def stage(names):
        shares = (
            ShareStatus(node=n, node_id=n, waiting_seconds=waited * i) for i, n in enumerate(names)
        )
        fields = {"nodes": tuple(names), "shares": tuple(shares)}
        return StageStatus(node="a", node_id="a", layer_start=0, layer_end=1, **fields)

    model = ModelStatus(id="m", state="ready", head="a", stages=tuple(map(stage, stages)))
    peer = PeerStatus(id="b", name="b", version="", transport="tcp", rtt_ms=rtt_ms)
    return Status(node=peer, peers=(peer,), models=(model,), ready=True)


def test_a_score_says_how_long_each_node_of_a_shared_stage_waited():
    before, after = (meshed(["ab", "c"], waited=n).models[0] for n in (5, 6))
    sample = Sample(Answer("", 21, 1, 4, Drafts()), before, after)
    assert score("edit", "auto", [sample, sample], None).node_waiting == (0, 0.25)


def test_a_trial_that_is_not_what_it_says_gives_no_figures():
    check(Layers(20), meshed(["a", "b"], 20.4))
    check(Shares(2), meshed(["ab"]))
    with pytest.raises(MeshError, match=r"round trip is 0\.3 ms, not 20"):
        check(Layers(20), meshed(["a", "b"], 0.3))
    for setup, stages in (Layers(20), ["ab"]), (Layers(), ["a"]), (Shares(2), ["a", "b"]):
        with pytest.raises(MeshError, match="needs stages of"):
            check(setup, meshed(stages, 20))


def test_a_draft_that_came_with_the_first_token_is_not_counted_as_decoded():
    assert Answer("", 20, 1, 2, Drafts(), first_share=0.25).decode_speed == 15
