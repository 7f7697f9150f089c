"""A request's own GBNF or schema, followed as the last stage would."""

import json
import random
from functools import reduce
from itertools import product
from operator import itemgetter

import msgspec
import pytest

from harness import upstream
from harness.grammar_walk import Walk, in_bytes
from harness.parrot import qwen
from stagemesh import Chat, Message, RequestError, Sampling, Tool
from stagemesh_llama.grammar.constraint import Constraint

HELLO = (Message("user", "Hello"),)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return in_bytes(tmp_path_factory.mktemp("given"), "Qwen-Qwen3-0.6B")


def allowed(text, answers, grammar="", schema=""):
    constraint = msgspec.json.encode(text.constrain(grammar, schema)).decode()
    return [answer for answer in answers if Walk(text, constraint).says(answer)]


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "ye", "yesno", " no"]),
        # A lexer that takes the longest match would lose these.
        ('root ::= word "ab"\nword ::= [a-z]+', ["aab", "ababab"], ["ab", "aba"]),
        ('root ::= .* "END" .*', ["END", "a\nENDé"], ["EN D"]),
        ('root ::= "a"{2} "b"{ 1, } "c"{0,2}', ["aab", "aabbbcc"], ["ab", "aa", "aabccc"]),
        (r"root ::= [-a-c+--\]#]+ [^\x00-y]", ["-b,]#z", "aé"], ["dz", "ay"]),
        (r'root ::= "\u00e9\t\"#\\" [\U0001F600-😎]', ['é\t"#\\😃'], ['é\t"#\\a']),
        ('root ::= "(" root ")" root | ""', ["", "(())()"], ["(()"]),
        ('root ::= trigger\ntrigger ::= "a" trigger "b" | "c"', ["aacbb"], ["aacb"]),
        ('root ::= <think> !</think>* </think> "a"', ["<think>hm</think>a"], ["<think>a", "a"]),
        ("root ::= <[97-98]>+", ["ba"], ["c"]),
        ("root ::= .*", ["<"], ["<s>"]),  # the text would not show a control token
        (
            '\ufeff# "\r\n\r\nroot ::= ( # x\r\n "a" |\r\n b-2 )\r\nb-2::="b"',
            ["a", "b"],
            ["ab"],
        ),
    ],
)
def test_a_grammar_allows_just_what_it_describes(text, grammar, good, bad):
    assert allowed(text, good + bad, grammar) == good


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= [^!] root | "!"',
        'root ::= [^!] rest\nrest ::= "!" | ([^!] root)?',
        'root ::= ("*" [^*]+ "*" | [^*!]+)+ "!"',
        'root ::= word* "!"\nword ::= [a-z]+ " "?',
    ],
)
def test_a_loop_may_run_for_longer_than_llguidance_has_items(text, grammar):
    """It gives up at 20,000 in a row, and must not need one for each character."""
    walk = Walk(text, msgspec.json.encode(text.constrain(grammar, "")).decode())
    assert walk.says("c" * 21_001 + "!")


def test_random_grammars_allow_the_texts_that_their_rules_make(text):
    dice = random.Random(0)
    words = ["".join(each) for length in range(5) for each in product("xy", repeat=length)]

    def joined(firsts, seconds):
        return {a + b for a in firsts for b in seconds if len(a + b) < 5}

    def part(depth):
        """Its GBNF, and what it makes of the texts that each rule is known to make."""
        if depth == 0:
            atom = dice.choice(["root", "more", "x", "y", "x", "y"])
            return (atom, itemgetter(atom)) if atom[1:] else (f'"{atom}"', lambda _: {atom})
        (one, f), (other, g) = part(depth - 1), part(dice.randrange(depth))
        count, times = dice.choice([("*", range(5)), ("+", range(1, 5)), ("?", (0, 1))])
        return dice.choice(
            [
                (f"{other} {one}", lambda known: joined(g(known), f(known))),
                (f"({one} | {other})", lambda known: f(known) | g(known)),
                (
                    f"({one}){count}",
                    lambda known: {w for n in times for w in reduce(joined, [f(known)] * n, {""})},
                ),
            ]
        )

    for _ in range(40):
        rules = {name: part(3) for name in ("root", "more")}
        known = {name: set() for name in rules}
        while known != (made := {name: makes(known) for name, (_, makes) in rules.items()}):
            known = made
        grammar = "\n".join(f"{name} ::= {body}" for name, (body, _) in rules.items())
        if known["root"]:
            assert set(allowed(text, words, grammar)) == known["root"], grammar


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("arithmetic", "x+(2*y)= 10\n", "x+=1\n"),
        ("c", "int f(int a){return a;}", "int f({}"),
        ("chess", "1. e4 e5\n2. Nf3 Nc6\n", "1. e9 e5\n"),
        ("english", "Hello, you.", "Héllo"),
        ("japanese", "こんにちは 世界", "hello"),
        ("json", '{"a": [1, -2.5e3, "\\u00e9"]}', '{"a": 01}'),
        ("json_arr", '[\n{"a": 1},\n2]', "[1, 2]"),
        ("list", "- a\n- b\n", "- a"),
    ],
)
def test_so_do_llama_cpps_examples(text, name, good, bad):
    grammar = (upstream.source() / "grammars" / f"{name}.gbnf").read_text("utf-8")
    assert allowed(text, [good, bad], grammar) == [good]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('answer ::= "a"', "no rule named root"),
        ('start: "a"', "line 1: a rule must begin with NAME ::="),
        ('root ::= a\n\na ::= "a" b', "line 3: no rule is named b"),
        ('root ::= "a', "'\"' is not closed"),
        ('root ::= ("a"\nb ::= "b")', "line 1: this bracket is never closed"),
        ('root ::= "a")', "closes nothing"),
        ('root ::= "a" | *', "follows nothing"),
        ('root ::= "a"{3,2}', "wrong order"),
        (r"root ::= [\d]", r"\d does not start with a valid escape"),
        (r'root ::= "\ud800"', "valid escape"),
        (r'root ::= "\U00110000"', "valid escape"),
        ("root ::= [z-a]", "its lowest"),
        ("root ::= 'a'", "is not GBNF"),
        ("root ::= <none>", "<none> is not one of this model's tokens"),
        ("root ::= <[1-999999999]>", "ids run from 0"),
        ("root ::= " + "(" * 2000 + '"a"' + ")" * 2000, "nested too deeply"),
        ('root ::= root "a"', "cannot be compiled"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(text, grammar, cause):
    with pytest.raises(RequestError) as refused:
        text.constrain(grammar, "")
    assert (cause in str(refused.value), refused.value.param) == (True, "grammar"), refused.value


def test_a_schema_needs_no_template(text):
    schema = json.dumps({"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 2})
    assert allowed(text, ['[1, "a"]', "[2]", "[1,1,1]"], schema=schema) == ['[1, "a"]']
    assert allowed(text, ['{"a": 1}', "1"], schema="{}") == ['{"a": 1}']
    for schema in '{"type": "array", "uniqueItems": true}', "[]", "{":
        with pytest.raises(RequestError, match="json_schema"):
            text.constrain("", schema)


@pytest.mark.anyio
@pytest.mark.parametrize("reasons", [False, True])
async def test_all_that_a_grammar_describes_is_text_unless_it_names_the_reasoning(smol, reasons):
    grammar = 'root ::= "<think>" .* "</think>" .*' if reasons else "root ::= .*"
    tokenizer = qwen(smol).tokenizer
    prompt = await tokenizer.prepare(Chat(messages=HELLO), Sampling(grammar=grammar))
    said = "<think>Hm.</think>Yes"
    read = await prompt.read(
        [(t, prompt.piece(t)) for t in await tokenizer.encode(said)], final=True
    )
    prompt.close()
    assert (read.reasoning, read.text) == (("Hm.", "Yes") if reasons else ("", said))
    assert bool(msgspec.json.decode(prompt.constraint, type=Constraint).thinking) == reasons


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("chat", "sampling", "cause"),
    [
        ({}, {"grammar": "root ::= .", "json_schema": "{}"}, "grammar and json_schema"),
        ({"tools": (Tool("a", "", {}),)}, {"grammar": "root ::= ."}, "grammar and tools"),
        ({"schema": {"type": "array"}}, {"json_schema": "{}"}, "and response_format"),
        ({}, {"grammar": "root ::= .", "ignore_eos": True}, "must be able to end"),
    ],
)
async def test_an_answer_has_one_form_and_can_end(smol, chat, sampling, cause):
    with pytest.raises(RequestError, match=cause):
        await qwen(smol).tokenizer.prepare(Chat(messages=HELLO, **chat), Sampling(**sampling))
