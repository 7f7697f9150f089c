import math

import pytest
from msgspec.structs import replace

from stagemesh import (
    CallDelta,
    Chat,
    Delta,
    Finished,
    Generate,
    Message,
    Sampling,
    Tool,
    ToolCall,
    UsageError,
)
from stagemesh.runtime.replay.recording import Recorder
from stagemesh.runtime.replay.traces import Conversation, read_trace

pytestmark = pytest.mark.anyio

CHAT = Chat(
    messages=(Message("user", "one\ntwo\u2028🙂"),),
    tools=(Tool("look", "Looks.", {"type": "object"}),),
    template_kwargs={"enable_thinking": True},
)


async def record(recorder, *events, prompt=CHAT):
    async def source():
        for event in events:
            yield event

    watched = recorder.watch(Generate(prompt=prompt, caller="me"), source())
    assert [event async for event in watched] == list(events)


async def test_a_recorded_chat_reads_back_the_same(tmp_path):
    await record(
        Recorder(tmp_path / "trace"),
        Delta(reasoning="Hm.", text="Wa"),
        Delta(text="it.", calls=(CallDelta(0, '{"a"', "id0", "look"),)),
        Delta(calls=(CallDelta(0, ": 1}"),)),
        Finished(reason="tool_calls", timings=None),
    )
    answer = Message("assistant", "Wait.", "Hm.", (ToolCall("id0", "look", '{"a": 1}'),))
    chat = replace(CHAT, messages=(*CHAT.messages, answer))
    ((_, read),) = read_trace(tmp_path / "trace")
    assert read == Conversation(chat=chat, history=1, caller="me")
    assert (tmp_path / "trace").stat().st_mode & 0o077 == 0


async def test_the_sampling_is_recorded_with_the_seed_that_it_was_given(tmp_path):
    async def source():
        yield Finished(reason="stop", timings=None)

    recorder, sampling = Recorder(tmp_path / "trace"), Sampling(logit_bias=((1, -math.inf),))
    request = recorder.seeded(Generate(prompt=CHAT, sampling=sampling, prediction="so"))
    await anext(recorder.watch(request, source()))
    ((_, read),) = read_trace(tmp_path / "trace")
    assert read.sampling.seed == request.sampling.seed is not None
    assert (read.sampling.logit_bias[0][1] < -1e9, read.prediction) == (True, "so")
    assert (tmp_path / "trace").read_text().startswith('{"version":1,')


async def test_only_finished_chats_are_appended_each_on_a_line_of_its_own(tmp_path):
    recorder, ending = Recorder(tmp_path / "trace"), Finished(reason="length", timings=None)
    await record(recorder, Delta(text="first"), ending)
    (tmp_path / "trace").write_bytes((tmp_path / "trace").read_bytes().rstrip())
    await record(recorder, Delta(text="cancelled"))
    await record(recorder, Delta(text="no chat"), ending, prompt="text")
    await record(recorder, Delta(text="second"), ending)
    read = [(c.chat.messages[-1].content, c.cut_short) for _, c in read_trace(tmp_path / "trace")]
    assert read == [("first", True), ("second", True)]


async def test_a_bad_file_is_refused_at_the_start_and_fails_no_request_later(tmp_path):
    path = tmp_path / "folder/trace"
    with pytest.raises(UsageError, match=r"--record .* No such file"):
        Recorder(path)
    path.parent.mkdir()
    recorder = Recorder(path)
    path.parent.rename(tmp_path / "moved")
    await record(recorder, Finished(reason="stop", timings=None))
