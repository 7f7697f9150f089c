from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagemesh.decoding.answer import Answer
from stagemesh.decoding.steps import Step
from stagemesh.testing.language import END, FakePrompt, FakeTokenizer


class Reader(Answer):
    def add(self, step):
        """Nothing here waits, so no event loop is needed."""
        with pytest.raises(StopIteration) as ended:
            super().add(step).send(None)
        return ended.value.value


def answer(*stops):
    return Reader(FakeTokenizer(), FakePrompt([]), stops)


def step(text, **fields):
    return Step(tokens=list(text.encode() if isinstance(text, str) else text), **fields)


def test_no_part_of_a_stop_string_is_sent():
    reader = answer("END")
    assert [reader.add(step(text)).text for text in ("aE", "N", "D")] == ["a", "", ""]
    assert (reader.reason, reader.stop) == ("stop", "END")


def test_the_start_of_a_stop_string_is_sent_once_something_else_follows():
    reader = answer("END")
    assert [reader.add(step(text)).text for text in ("E", "E", "x")] == ["", "E", "Ex"]


def test_the_start_of_a_stop_string_is_sent_at_the_token_limit():
    reader = answer("END")
    assert reader.add(step("aEN", finish="length")).text == "aEN"
    assert (reader.reason, reader.stop) == ("length", None)


def test_a_stop_inside_an_accepted_draft_ends_text_and_counts_there():
    reader = answer("END")
    delta = reader.add(step("abENDcdef", accepted=8, drafted=12, finish="length"))
    assert (delta.text, delta.drafted) == ("ab", 2)
    assert (reader.tokens, reader.accepted, reader.drafted, reader.reason) == (5, 5, 12, "stop")


def test_a_templates_stop_and_a_callers_end_the_text_at_whichever_comes_first():
    prompt = SimpleNamespace(stops=["<e>"], piece=FakePrompt([]).piece, read=FakePrompt([]).read)
    for text, expected in (("a<b<e>END", ("a<b", "<e>")), ("a<END<e>", ("a<", "END"))):
        reader = Reader(FakeTokenizer(), prompt, ["END"])
        assert (reader.add(step(text)).text, reader.stop) == expected


def test_a_character_split_across_tokens_comes_whole():
    reader = answer()
    assert [reader.add(step([byte])).text for byte in "🙂".encode()] == ["", "", "", "🙂"]


def test_half_a_character_at_the_token_limit_is_left_out():
    assert answer().add(step("a日".encode()[:-1], finish="length")).text == "a"


def test_drafted_counts_characters():
    assert answer().add(step("日本x", accepted=6)).drafted == 2


@pytest.mark.parametrize(("tokens", "stops"), [([97, END], ()), ([97, 98], ("b",))])
def test_only_tokens_of_the_text_have_logprobs(tokens, stops):
    scores = [[(token, -1.0), (99, -2.0)] for token in tokens]
    (scored,) = answer(*stops).add(step(tokens, logprobs=scores, finish="stop")).logprobs
    assert (scored.piece, scored.logprob, scored.top[0].piece) == (b"a", -1.0, b"c")


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.text("ab日", max_size=20),
    st.lists(st.text("ab日", min_size=1, max_size=4), max_size=3),
    st.integers(1, 7),
)
def test_the_text_ends_before_the_first_stop_whatever_the_windows(text, stops, width):
    expected = text
    for end in range(len(text) + 1):
        if met := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, met))]
            break

    reader, tokens, sent = answer(*stops), [*text.encode(), END], ""
    while not reader.reason:
        window, tokens = tokens[:width], tokens[width:]
        sent += reader.add(step(window, finish=None if tokens else "stop")).text
    assert sent == expected
