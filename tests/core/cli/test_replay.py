import json
import re
from pathlib import Path

import pytest

from stagemesh import Chat, Draft, Message, ProposerSpec, Sampling
from stagemesh.runtime.plugins import Plugins, load_plugins
from stagemesh.testing import FakeBackend

SAMPLE = Path(__file__).parents[3] / "examples/proposer/trace.jsonl"
TEXT = "".join(chr(33 + n * 7 % 89) for n in range(89))


def conversation(*texts, **fields):
    roles = ("user", "assistant") * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return json.dumps({"messages": messages} | fields)


class Stubborn:
    def __init__(self, draft):
        self.draft = draft

    def open(self, caller):
        return self

    def extend(self, tokens):
        pass

    def propose(self, guessed, limit):
        return self.draft


@pytest.fixture
def replay(mesh, monkeypatch, tmp_path):
    drafts = {"silent": Draft(), "wrong": Draft([0] * 8), "wild": Draft([999])}
    proposers = {n: ProposerSpec(n, lambda _, d=d: Stubborn(d)) for n, d in drafts.items()}
    proposers["tokenizing"] = ProposerSpec("tokenizing", lambda c: Stubborn(Draft(c.encode("?"))))
    plugins = Plugins(
        proposers=load_plugins().proposers | proposers, backends=[FakeBackend(tmp_path)]
    )
    monkeypatch.setattr("stagemesh.cli.flags.load_plugins", lambda _: plugins)

    def run(text, *flags, proposer="suffix"):
        (tmp_path / "trace").write_bytes(text if isinstance(text, bytes) else text.encode())
        flags = ["--model", "fake", "--proposer", proposer, "--json", *flags]
        ended = mesh("replay", tmp_path / "trace", *flags)
        if ended.code:
            assert (ended.code, ended.out) == (2, "")
            return ended.err
        report = json.loads(ended.out)
        return report | report.pop("proposers")[0]

    return run


def counts(report):
    return [report[key] for key in ("answers", "tokens", "drafted", "accepted")]


def test_no_drafts_are_one_token_a_trip_at_plain_speed(replay):
    report = replay(conversation(TEXT, TEXT), "--rtt", 500, proposer="silent")
    assert counts(report) == [1, len(TEXT) + 1, 0, 0]
    assert report["tokens_per_round_trip"] == 1
    assert report["speedup"] == pytest.approx(1, abs=0.02)


def test_wrong_drafts_are_never_accepted(replay):
    report = replay(conversation(TEXT, TEXT), "--rtt", 50, proposer="wrong")
    assert report["accepted"] == 0 < report["drafted"]
    assert report["speedup"] < 1


def test_a_copy_gains_more_on_a_slower_link(replay):
    near, far = (
        replay(conversation(TEXT, TEXT), "--rtt", rtt, "--token-ms", 1000) for rtt in (1, 9000)
    )
    assert near["accepted"] >= len(TEXT) - 3
    assert 2 < near["speedup"] < far["speedup"]


def test_a_draft_model_is_scored_with_the_dice_that_the_trace_names(replay, tmp_path):
    sampling = {"temperature": 1, "seed": 3, "ignore_eos": True}
    chat = Chat(messages=(Message("user", "hi"),))
    answer = FakeBackend(tmp_path).plain_text(chat, Sampling(**sampling), 120)

    def acceptance(proposer, **changes):
        line = conversation("hi", answer, cut_short=True, sampling=sampling | changes)
        flags = "--speculative-draft-model", "fake", "--token-ms", 5000
        return replay(line, *flags, proposer=proposer)["acceptance"]

    assert acceptance("draft") == 1 > acceptance("draft", seed=4)
    assert acceptance("auto") > acceptance("suffix")


def test_a_proposer_sees_the_request_and_can_tokenize(replay, monkeypatch):
    seen = []
    monkeypatch.setattr(Stubborn, "begin", lambda _, brief: seen.append(brief), raising=False)
    tools = [{"type": "function", "function": {"name": "look"}}]
    line = conversation("a", TEXT, tools=tools, sampling={"top_k": 3}, prediction=TEXT)
    assert replay(line, proposer="tokenizing")["accepted"] > len(TEXT) - 10
    (brief,) = seen
    assert (brief.sampling.top_k, brief.tools[0].name) == (3, "look")
    assert brief.prediction == list(TEXT.encode())


def test_fields_of_those_names_that_mean_something_else_are_still_ignored(replay):
    assert replay(conversation("a", "bb", sampling="nucleus", prediction={"a": 1}))["tokens"] == 3


def test_the_window_flags_bound_it(replay):
    flags = ["--speculative-verify-window-max-tokens", 3]
    assert 3.5 < replay(conversation(TEXT, TEXT), *flags)["tokens_per_round_trip"] <= 4
    assert replay(conversation(TEXT[:20], TEXT), "--speculative-ngram-min", 30)["drafted"] == 0


def test_every_answer_is_scored_but_those_marked_as_history(replay):
    assert replay(conversation("a", "bb", "c", "ddd"))["tokens"] == 3 + 4
    assert replay(conversation("a", "bb", "c", "ddd", history=3, cut_short=True))["tokens"] == 3


def test_callers_are_kept_apart(replay):
    def accepted(second):
        lines = conversation("1", TEXT, caller="a"), conversation("2", TEXT, caller=second)
        return replay("\n".join(lines))["accepted"]

    assert accepted("b") == 0 < accepted("a")


def test_a_bom_crlf_and_empty_lines_change_nothing(replay):
    clean = SAMPLE.read_text("utf-8")
    assert counts(replay("\ufeff\r\n" + clean.replace("\n", "\r\n \r\n"))) == counts(replay(clean))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"messages": [', "line 3: .*truncated"),
        ('{"role": "user"}', "line 3: .*`messages`"),
        ('{"messages": [{"role": "robot"}]}', r"line 3: .*messages\[0\].role"),
        (conversation("unanswered"), "line 3 has no answer"),
        ('{"version": 2, "turns": []}', "line 3 is of trace version 2"),
        ('{"a":' * 100_000, "line 3: "),
    ],
    ids=["cut", "no messages", "role", "no answer", "newer", "deep"],
)
def test_a_broken_line_is_named_by_its_number(replay, line, problem):
    assert re.search(problem, replay(f"{conversation('a', 'b')}\n\n{line}"))


def test_other_mistakes_get_one_message(replay, mesh):
    good = conversation("a", "b")
    assert "is empty" in replay("\n")
    assert "not UTF-8" in replay(good.encode("utf-16"))
    assert "No such file" in mesh("replay", "missing.jsonl").err
    assert "suffix" in replay(good, proposer="sufix")
    assert "not a token's" in replay(good, proposer="wild")
    for name in ("mtp", "draft", "disabled", "native-mtp+suffix"):
        assert "tokenizer alone" in replay(good, proposer=name)
    assert "--rtt is nan" in replay(good, "--rtt", "nan")
    assert "no effect on one stage" in replay(good, "--rtt", 5, "--stages", 1)
