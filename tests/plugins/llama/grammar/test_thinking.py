"""The budget for reasoning in each template's format, with a model that says what it is told to."""

import codecs
from functools import cache, partial

import numpy as np
import pytest

from harness import upstream
from harness.grammar_walk import END, Walk, in_bytes
from plugins.llama.chains import Chain, resolve
from stagemesh import Chat, Message, Opening, Sampling, Tool, Window
from stagemesh_llama.grammar import constraint
from stagemesh_llama.text.native import NativeText

HELLO = Message("user", "Hello")
THOUGHT = "abcdefghijklmnop".upper()
HARMONY = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"
FORMATS = {  # what a model writes before its reasoning, and between that and its answer
    "Qwen-Qwen3-0.6B": ("<think>", "\n\n"),
    "Qwen3.5-4B": ("", "\n\n"),
    "GLM-4.7-Flash": ("", ""),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", ""),
    "google-gemma-4-31B-it": ("<|channel>thought", ""),
    "openai-gpt-oss-120b": HARMONY,
    "thinkingmachines-Inkling-2-Small": (
        "<|message_model|><|content_thinking|>",
        "<|message_model|><|content_text|>",
    ),
    "muse-glimmer": (" to=self<|message|>", "<|start|>assistant to=user<|message|>"),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(partial(in_bytes, tmp_path_factory.mktemp("text")))


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(constraint, "COMPILE_SECONDS", 60)


class Answer:
    def __init__(self, text, budget, messages=(HELLO,), **fields):
        self._text, self._pieces = text, text.pieces()
        self._chat = text.prepare(Chat(messages=messages, **fields))
        self.walk = Walk(text, self._chat.rendered.constraint, budget)
        self.tokens = []

    def tries(self, words):
        """Says these words until one is not allowed, and then whatever is forced on it."""
        for token in self._text.encode(words, add_special=False, parse_special=True):
            if not self.walk.take(token):
                break
            self.tokens.append(token)
        else:
            return self
        forced = self.walk.forced()
        for token in forced:
            assert np.flatnonzero(self.walk.mask(banned=[token])).tolist() == [token]
            assert self.walk.take(token)
        self.tokens += forced
        return self

    def read(self):
        decode = codecs.getincrementaldecoder("utf-8")().decode
        pieces = [(token, decode(self._pieces[token])) for token in self.tokens]
        delta = self._chat.read(pieces, final=True)
        return delta.reasoning.strip(), delta.text.strip() or "".join(c.name for c in delta.calls)


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("fields", [{}, {"tools": (Tool("look", "", {}),)}], ids=["plain", "tools"])
@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_ends_at_the_budget_and_the_answer_follows(load, name, fields, budget):
    start, between = FORMATS[name]
    answer = Answer(load(name), budget, **fields).tries(start + THOUGHT)
    assert not answer.walk.take(END)
    assert not answer.walk.mask()[END]
    assert answer.tries(between + "Yes.").read() == (THOUGHT[:budget], "Yes.")
    assert answer.walk.take(END)


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"])
def test_a_schema_holds_after_the_budget(load, name):
    start, between = FORMATS[name]
    answer = Answer(load(name), 3, schema={"const": [7]}).tries(start + THOUGHT).tries(between)
    assert not answer.walk.take(ord("Y"))
    assert answer.tries("[7]").read() == ("ABC", "[7]")


def test_a_forced_call_follows_the_budget(load):
    fields = {"tools": (Tool("look", "", {}),), "tool_choice": "required"}
    answer = Answer(load("Qwen3.5-4B"), 3, **fields).tries(THOUGHT)
    assert not answer.walk.take(END)
    answer.tries("\n\n<tool_call>\n<function=look>\n</function>\n</tool_call>")
    assert answer.read() == ("ABC", "look")


@pytest.mark.parametrize(("budget", "kept"), [(1, "日"), (3, "日"), (4, "日😀"), (7, "日😀")])
def test_a_character_is_finished_first(load, budget, kept):
    answer = Answer(load("GLM-4.7-Flash"), budget).tries("日😀本").tries("Yes.")
    assert answer.read() == (kept, "Yes.")


def test_past_the_budget_a_token_may_only_finish_its_character(load):
    walk = Answer(load("GLM-4.7-Flash"), 1).walk
    assert walk.take("日".encode()[0])
    assert np.flatnonzero(walk.mask()).tolist() == [*range(0x80, 0xC0)]


def test_reasoning_that_ends_in_time_is_left_alone(load):
    said = "<think>AB</think>" + THOUGHT
    assert Answer(load("Qwen-Qwen3-0.6B"), 3).tries(said).read() == ("AB", THOUGHT)


@pytest.mark.parametrize("before", ["Write ", "<think></think>"])
def test_a_tag_in_the_answer_is_only_text(load, before):
    said = f"So <think>{THOUGHT}"
    assert Answer(load("Qwen-Qwen3-0.6B"), 0).tries(before + said).read()[1].endswith(said)


@pytest.mark.parametrize(
    "fields",
    [
        {"template_kwargs": {"enable_thinking": False}},
        {"messages": (HELLO, Message("assistant", "Well,"))},
    ],
    ids=["off", "continued"],
)
def test_an_answer_that_cannot_reason_has_no_constraint(load, fields):
    chat = Chat(**{"messages": (HELLO,)} | fields)
    assert not load("Qwen3.5-4B").prepare(chat).rendered.constraint


def test_a_second_block_has_what_the_first_has_left_and_leads_to_the_answer(load):
    again = f"<|start|>assistant{HARMONY[0]}"
    answer = Answer(load("openai-gpt-oss-120b"), 5).tries(f"{HARMONY[0]}XY<|end|>{again}{THOUGHT}")
    reasoning, text = answer.tries("Yes.").read()
    assert (reasoning.replace("\n", ""), text) == ("XYAB", "Yes.")


def test_a_tag_of_several_tokens_that_the_model_has_begun_is_not_written_twice(smol):
    text = NativeText(smol, upstream.template("GLM-4.7-Flash").read_text("utf-8"))
    assert Answer(text, 2).tries("So</b>").tries("Yes.").read() == ("So", "Yes.")


def test_a_sampler_that_is_built_again_goes_on_alike_with_or_without_drafts(smol, tmp_path):
    text = NativeText(smol, upstream.template("Qwen3.5-4B").read_text("utf-8"))
    chat, chain = (
        text.prepare(Chat(messages=(HELLO,))),
        Chain(resolve(smol, tmp_path), [15], width=128),
    )
    sampling = Sampling(seed=1, reasoning_budget=4, ignore_eos=True, logit_bias=((46, -np.inf),))

    def after(answer, draft=()):
        opening = Opening(sampling, chat.rendered.constraint.encode(), answer)
        said = [*chat.tokens, *answer]
        start = len(said) - 1 if answer else 0
        window = Window(0, 0, start, [*said[start:], *draft], 1 + len(draft), opening)
        return list(chain.run(window)[0].tokens)

    plain = []
    for _ in range(12):  # each by a new sampler, as after a failover
        plain += after(plain)
    pieces = [text.pieces()[token] for token in plain]
    assert b"".join(pieces[4:]).startswith(b"\n</think>")
    assert text.pieces()[46] == b">"  # which is banned
    assert after([], draft=plain[:-1]) == plain
    assert after(plain[:2], draft=[*plain[2:4], plain[2]]) == plain[2:5]
